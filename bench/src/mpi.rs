//! The MPI transport beside plain one-sided MPI calls on the same memory, from PE 0 to its partner.

use std::ffi::c_int;
use std::ptr::NonNull;

use anyhow::{Context as _, Result, ensure};
use farput::command::show_size;
use farput::{Backend, Context, Job, Slice};
use mpi::ffi;

use super::Bench;
use super::pair::{partner, pattern, verify};
use super::report::{Row, Target};

const LARGEST: usize = 16 << 20;
/// Small puts go round this many words.
const SLOTS: usize = 64;
/// Each round does this many times its count, so that the barrier which ends it weighs little.
const REPEAT: u64 = 4;
/// A stream of operations is this many times longer again, so that even the first round streams.
const STREAM: u64 = 256;
const PLAIN: &str = "plain MPI";

pub fn run(bench: &mut Bench, job: &Job) -> Result<()> {
    let context = job.context();
    let array =
        context.alloc_aligned::<u64>(if bench.quick { 1 << 20 } else { LARGEST } / 8, 4096)?;
    let pe = partner(context);
    let is_mapped = context.address(&array, pe)?.is_some();
    context.write(&array, &[is_mapped.into()])?;
    context.broadcast(&context.team_world(), &array, &array, 0)?;
    if job.backend() != Some(Backend::RoMpi) || context.g(array.at(0), context.pe())? == 1 {
        bench.skip(
            "it needs mpirun, --backend ro-mpi, and two machines or FARPUT_SHARED_MEMORY=off",
        );
        return Ok(context.free(array)?);
    }
    let own = context.address(&array, context.pe())?.context("the heap is not host memory")?;
    // SAFETY: the window is freed before the array is.
    let window = unsafe { Window::create(own, array.len(), pe) };
    let pair = Pair { context, pe, array: (&array).into(), window: &window };
    pair.latency(bench)?;
    pair.streams(bench)?;
    for bytes in [1 << 20, LARGEST].into_iter().filter(|&bytes| bytes <= 8 * array.len()) {
        pair.bandwidth(bench, bytes)?;
    }
    window.free();
    Ok(context.free(array)?)
}

#[derive(Clone, Copy)]
struct Pair<'a> {
    context: Context<'a>,
    pe: usize,
    array: Slice<'a, u64>,
    window: &'a Window,
}

impl Pair<'_> {
    /// The nanoseconds of one operation of each. The other PEs wait in the barrier of whichever
    /// library is being timed.
    fn time(
        self,
        bench: &Bench,
        mut ours: impl FnMut(u64) -> Result<()>,
        mut plain: impl FnMut(u64),
    ) -> Result<[f64; 2]> {
        let Self { context, window, .. } = self;
        let leads = context.pe() == 0;
        let mut ours = |count| {
            leads.then(|| ours(REPEAT * count)).transpose()?;
            Ok(context.barrier_all()?)
        };
        let mut plain = |count| {
            let _paused = farput::mpi::pause();
            leads.then(|| plain(REPEAT * count));
            window.barrier();
            Ok(())
        };
        let times = bench.best_together(context, [&mut ours, &mut plain])?;
        Ok(times.map(|time| time / REPEAT as f64))
    }

    /// Checks on PE 0 that `write` leaves `expected` in the partner's array.
    fn check(self, expected: &[u64], write: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.context.pe() == 0 {
            self.context.put(self.array, &vec![u64::MAX; expected.len()], self.pe)?;
            self.context.quiet()?;
            write()?;
            verify(self.context, self.array, self.pe, expected)?;
        }
        Ok(self.context.barrier_all()?)
    }

    /// Puts of one word, with a quiet after `EACH` or only after the last.
    fn small_puts<const EACH: bool>(self, count: u64) -> Result<()> {
        let Self { context, pe, array, .. } = self;
        for nth in 0..count {
            context.put(array.slice(nth as usize % SLOTS..)?, &[nth], pe)?;
            if EACH {
                context.quiet()?;
            }
        }
        Ok(context.quiet()?)
    }

    fn plain_small_puts(self, count: u64) {
        (0..count).for_each(|nth| self.window.put(nth as usize % SLOTS, &[nth]));
    }

    fn latency(self, bench: &mut Bench) -> Result<()> {
        let Self { context, pe, array, window } = self;
        let put = self.time(bench, |n| self.small_puts::<true>(n), |n| self.plain_small_puts(n))?;
        self.check(&Vec::from_iter(0..SLOTS as u64), || self.small_puts::<true>(SLOTS as u64))?;
        let fetch_adds = |count| {
            let first = context.fetch_add(array.at(0), 1, pe)?;
            for nth in 1..count {
                ensure!(context.fetch_add(array.at(0), 1, pe)? == first + nth, "a wrong fetch-add");
            }
            Ok(())
        };
        let add =
            self.time(bench, fetch_adds, |count| (0..count).for_each(|_| window.fetch_add()))?;
        for (name, [ours, plain]) in [("put and quiet, 8 bytes", put), ("fetch-add", add)] {
            bench.add(Row::new(name, ours, "ns").beside(PLAIN, plain).target(Target::AtMost(1.15)));
        }
        Ok(())
    }

    fn streams(self, bench: &mut Bench) -> Result<()> {
        let times = self.time(
            bench,
            |n| self.small_puts::<false>(STREAM * n),
            |n| self.plain_small_puts(n),
        )?;
        self.check(&Vec::from_iter(0..SLOTS as u64), || self.small_puts::<false>(SLOTS as u64))?;
        let [ours, plain] = [1e3 * STREAM as f64 / times[0], 1e3 / times[1]];
        // The target applies only across a network, where a flush is expensive.
        let target = (!self.window.is_one_machine).then_some(Target::AtLeast(20.0));
        let row = Row::new("stream of puts, 8 bytes", ours, "M/s").target(target);
        bench.add(row.beside("plain MPI, a flush after each", plain));
        Ok(())
    }

    fn bandwidth(self, bench: &mut Bench, bytes: usize) -> Result<()> {
        let Self { context, pe, array, window } = self;
        let data = pattern(3, bytes / 8);
        let puts = |count| {
            (0..count)
                .try_for_each(|_| context.put(array, &data, pe).and_then(|()| context.quiet()))?;
            Ok(())
        };
        let put = self.time(bench, puts, |count| (0..count).for_each(|_| window.put(0, &data)))?;
        self.check(&data, || puts(1))?;
        // Both get into the same place, since addresses decide cache conflicts.
        let into = std::cell::RefCell::new(vec![0; data.len()]);
        let gets = |count| {
            Ok((0..count).try_for_each(|_| context.get(&mut into.borrow_mut(), array, pe))?)
        };
        let get = self.time(bench, gets, |count| {
            (0..count).for_each(|_| window.get(&mut into.borrow_mut()))
        })?;
        self.check(&data, || puts(1))?;
        for (name, times) in [("put and quiet", put), ("get", get)] {
            let [ours, plain] = times.map(|time| bytes as f64 / time);
            let row = Row::new(format!("{name}, {}", show_size(bytes)), ours, "GB/s");
            bench.add(row.beside(PLAIN, plain).target(Target::AtLeast(0.95)));
        }
        Ok(())
    }
}

/// A window of words over all ranks, whose every operation is on `target` and is flushed. Its errors
/// are fatal, as is MPI's default. The caller of an operation has paused farput.
struct Window {
    handle: ffi::MPI_Win,
    target: c_int,
    is_one_machine: bool,
}

impl Window {
    /// # Safety
    ///
    /// The words stay valid until the window is freed.
    unsafe fn create(first: NonNull<u64>, words: usize, target: usize) -> Self {
        use mpi::traits::Communicator;
        let (_paused, world) = (farput::mpi::pause(), mpi::topology::SimpleCommunicator::world());
        let is_one_machine = world.split_shared(0).size() == world.size();
        // SAFETY: MPI is running, farput is paused, and the caller vouches for the memory.
        unsafe {
            let (mut handle, base, bytes) = (ffi::RSMPI_WIN_NULL, first.as_ptr().cast(), 8 * words);
            let (info, ranks) = (ffi::RSMPI_INFO_NULL, ffi::RSMPI_COMM_WORLD);
            ffi::MPI_Win_create(base, bytes as _, 8, info, ranks, &mut handle);
            ffi::MPI_Win_lock_all(ffi::MPI_MODE_NOCHECK as c_int, handle);
            Self { handle, target: target as c_int, is_one_machine }
        }
    }

    fn put(&self, at: usize, data: &[u64]) {
        let (&Self { handle, target, .. }, count) = (self, size_of_val(data) as c_int);
        // SAFETY: the range is within the window, and the flush ends MPI's use of `data`.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            ffi::MPI_Put(data.as_ptr().cast(), count, byte, target, at as _, count, byte, handle);
            ffi::MPI_Win_flush(target, handle);
        }
    }

    fn get(&self, into: &mut [u64]) {
        let (&Self { handle, target, .. }, count) = (self, size_of_val(into) as c_int);
        // SAFETY: the range is within the window, and the flush ends MPI's use of `into`.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            ffi::MPI_Get(into.as_mut_ptr().cast(), count, byte, target, 0, count, byte, handle);
            ffi::MPI_Win_flush(target, handle);
        }
    }

    fn fetch_add(&self) {
        let (&Self { handle, target, .. }, one, mut old) = (self, 1_u64, 0_u64);
        let (one, old) = ((&raw const one).cast(), (&raw mut old).cast());
        // SAFETY: the first word is within the window, and the flush ends MPI's use of the locals.
        unsafe {
            ffi::MPI_Fetch_and_op(one, old, ffi::RSMPI_UINT64_T, target, 0, ffi::RSMPI_SUM, handle);
            ffi::MPI_Win_flush(target, handle);
        }
    }

    fn barrier(&self) {
        // SAFETY: MPI is running, and farput is paused.
        unsafe { ffi::MPI_Barrier(ffi::RSMPI_COMM_WORLD) };
    }

    fn free(mut self) {
        let _paused = farput::mpi::pause();
        // SAFETY: the window is live and locked, and is not used again.
        unsafe {
            ffi::MPI_Win_unlock_all(self.handle);
            ffi::MPI_Win_free(&mut self.handle);
        }
    }
}
