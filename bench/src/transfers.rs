//! Puts, gets and atomics from PE 0 to its partner, which only waits.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use anyhow::{Result, ensure};
use farput::command::show_size;
use farput::{Context, Job, Slice};

use super::Bench;
use super::pair::{copy, first, partner, pattern, verify, words};
use super::report::{Row, Target};

const LARGEST: usize = 16 << 20;
/// Scalar operations go round this many words, so that no operation has the same address as the one
/// before.
const SLOTS: usize = 64;
const SCALAR_TARGET: Target = Target::Within(3.0);

/// Farput's nanoseconds for one operation, and the floor's if there is one.
type Times = (f64, Option<f64>);

pub fn latency(bench: &mut Bench, job: &Job) -> Result<()> {
    from_pe_0(bench, job, |bench, link| {
        for (name, floor, (ours, plain)) in [
            ("p, 8 bytes", "store", link.store::<false>(bench)?),
            ("p and quiet", "store and fence", link.store::<true>(bench)?),
            ("g, 8 bytes", "load", link.load(bench)?),
            ("fetch-add", "atomic add", link.fetch_add(bench)?),
        ] {
            bench.add(Row::new(name, ours, "ns").beside(floor, plain).target(SCALAR_TARGET));
        }
        for bytes in [8, 64, 512, 4 << 10, 64 << 10] {
            for (name, floor, (ours, plain)) in [
                ("put and quiet", "copy and fence", link.put::<true>(bench, bytes)?),
                ("get", "copy", link.get(bench, bytes)?),
            ] {
                let row = Row::new(format!("{name}, {}", show_size(bytes)), ours, "ns");
                bench.add(row.beside(floor, plain).target((bytes == 8).then_some(SCALAR_TARGET)));
            }
        }
        Ok(())
    })
}

pub fn rate(bench: &mut Bench, job: &Job) -> Result<()> {
    from_pe_0(bench, job, |bench, link| {
        let row = |name: String, floor: &str, (ours, plain): Times| {
            Row::new(name, 1e3 / ours, "M/s").beside(floor, plain.map(|plain| 1e3 / plain))
        };
        bench.add(row("p, 8 bytes".into(), "store", link.store::<false>(bench)?));
        for bytes in [8, 64, 256, 1024] {
            let name = format!("put, {}", show_size(bytes));
            bench.add(row(name, "copy", link.put::<false>(bench, bytes)?));
        }
        Ok(())
    })
}

pub fn bandwidth(bench: &mut Bench, job: &Job) -> Result<()> {
    from_pe_0(bench, job, |bench, link| {
        let sizes = [4 << 10, 16 << 10, 128 << 10, 1 << 20, 4 << 20, LARGEST];
        for bytes in sizes.into_iter().filter(|&bytes| bytes <= 8 * link.array.len()) {
            for (name, (ours, plain)) in
                [("put", link.put::<false>(bench, bytes)?), ("get", link.get(bench, bytes)?)]
            {
                let speed = |nanoseconds: f64| bytes as f64 / nanoseconds;
                let row = Row::new(format!("{name}, {}", show_size(bytes)), speed(ours), "GB/s");
                bench.add(row.beside("memcpy", plain.map(speed)).target(Target::AtLeast(0.95)));
            }
        }
        Ok(())
    })
}

/// Runs `body` on PE 0, while the others wait in a barrier, and so make progress.
fn from_pe_0(
    bench: &mut Bench,
    job: &Job,
    body: impl FnOnce(&mut Bench, Link<'_>) -> Result<()>,
) -> Result<()> {
    let context = job.context();
    let array = context.alloc_aligned(if bench.quick { 1 << 17 } else { LARGEST } / 8, 4096)?;
    if context.pe() == 0 {
        let pe = partner(context);
        body(
            bench,
            Link { context, pe, array: (&array).into(), plain: words(context, &array, pe)? },
        )?;
    }
    context.within(None).barrier_all()?;
    Ok(context.free(array)?)
}

/// An array on another PE, as farput reaches it and as plain memory.
#[derive(Clone, Copy)]
struct Link<'a> {
    context: Context<'a>,
    pe: usize,
    array: Slice<'a, u64>,
    plain: Option<&'a [AtomicU64]>,
}

impl Link<'_> {
    /// Times `ours`, in turn with `floor` where the array is mapped.
    fn time(
        self,
        bench: &Bench,
        mut ours: impl FnMut(u64) -> Result<()>,
        mut floor: impl FnMut(&[AtomicU64], u64),
    ) -> Result<Times> {
        let Some(plain) = self.plain else { return Ok((bench.best([&mut ours])?[0], None)) };
        let [ours, floor] = bench.best([&mut ours, &mut |count| {
            floor(plain, count);
            Ok(())
        }])?;
        Ok((ours, Some(floor)))
    }

    fn fill(self, data: &[u64]) -> Result<()> {
        self.context.put(self.array, data, self.pe)?;
        Ok(self.context.quiet()?)
    }

    fn store<const QUIET: bool>(self, bench: &Bench) -> Result<Times> {
        let ours = |count: u64| {
            let Self { context, pe, array, .. } = self;
            for nth in 0..count {
                context.p(array.at(nth as usize % SLOTS), nth, pe)?;
                if QUIET {
                    context.quiet()?;
                }
            }
            Ok(context.quiet()?)
        };
        let times = self.time(bench, ours, |plain, count| {
            for nth in 0..count {
                plain[..SLOTS][nth as usize % SLOTS].store(nth, Relaxed);
                QUIET.then(|| fence(SeqCst));
            }
        })?;
        self.fill(&[u64::MAX; SLOTS])?;
        ours(SLOTS as u64)?;
        verify(self.context, self.array, self.pe, &Vec::from_iter(0..SLOTS as u64))?;
        Ok(times)
    }

    fn load(self, bench: &Bench) -> Result<Times> {
        self.fill(&Vec::from_iter(0..SLOTS as u64))?;
        let ours = |count: u64| {
            let (Self { context, pe, array, .. }, mut wrong) = (self, 0);
            for slot in (0..count).map(|nth| nth as usize % SLOTS) {
                wrong |= context.g(array.at(slot), pe)? ^ slot as u64;
            }
            ensure!(wrong == 0, "a get gave a wrong value");
            Ok(())
        };
        self.time(bench, ours, |plain, count| {
            let slots = (0..count).map(|nth| nth as usize % SLOTS);
            black_box(
                slots.fold(0, |all, slot| all | plain[..SLOTS][slot].load(Relaxed) ^ slot as u64),
            );
        })
    }

    fn fetch_add(self, bench: &Bench) -> Result<Times> {
        let ours = |count: u64| {
            let (Self { context, pe, array, .. }, mut wrong) = (self, 0);
            let start = context.fetch_add(array.at(0), 1, pe)?;
            for nth in 1..count {
                wrong |= context.fetch_add(array.at(0), 1, pe)? ^ start.wrapping_add(nth);
            }
            ensure!(wrong == 0, "a fetch-add gave a wrong value");
            Ok(())
        };
        self.time(bench, ours, |plain, count| {
            black_box((0..count).fold(0, |all, nth| all | plain[0].fetch_add(1, SeqCst) ^ nth));
        })
    }

    fn put<const QUIET: bool>(self, bench: &Bench, bytes: usize) -> Result<Times> {
        let mut storage = Vec::new();
        let data = page_aligned(&mut storage, bytes / 8);
        data.copy_from_slice(&pattern(1, bytes / 8));
        let data = &*data;
        let ours = |count: u64| {
            let Self { context, pe, array, .. } = self;
            for _ in 0..count {
                context.put(array, data, pe)?;
                if QUIET {
                    context.quiet()?;
                }
            }
            Ok(context.quiet()?)
        };
        let times = self.time(bench, ours, |plain, count| {
            let (to, after) = (first(&plain[..data.len()]), || _ = QUIET.then(|| fence(SeqCst)));
            // SAFETY: both have that length, and only this PE uses the array.
            unsafe { copy(data.as_ptr(), to, data.len(), count, after) }
        })?;
        self.fill(&vec![0; data.len()])?;
        ours(1)?;
        verify(self.context, self.array, self.pe, data)?;
        Ok(times)
    }

    fn get(self, bench: &Bench, bytes: usize) -> Result<Times> {
        let (data, mut storage) = (pattern(2, bytes / 8), Vec::new());
        self.fill(&data)?;
        // The floor must copy to the very same place, since addresses decide cache conflicts.
        let into = std::cell::RefCell::new(page_aligned(&mut storage, data.len()));
        let ours = |count: u64| {
            let (Self { context, pe, array, .. }, into) = (self, &mut **into.borrow_mut());
            (0..count).try_for_each(|_| Ok(context.get(into, array, pe)?))
        };
        let times = self.time(bench, ours, |plain, count| {
            let (from, to) = (first(&plain[..data.len()]), into.borrow_mut().as_mut_ptr());
            // SAFETY: both have that length, and only this PE uses the array.
            unsafe { copy(from, to, data.len(), count, || ()) }
        })?;
        into.borrow_mut().fill(0);
        ours(1)?;
        ensure!(**into.borrow() == data, "a get of {bytes} bytes gave wrong data");
        Ok(times)
    }
}

/// `len` words at the start of a page of `storage`, so that every run sees the same alignment.
fn page_aligned(storage: &mut Vec<u64>, len: usize) -> &mut [u64] {
    storage.resize(len + 512, 0);
    let skip = storage.as_ptr().align_offset(4096);
    &mut storage[skip..][..len]
}
