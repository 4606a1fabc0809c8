//! The benchmark's calls through the Rust interface. This library implements `bench.h`, so that the
//! table in `cases.c` times and checks them as it does the others.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::hint::black_box;
use std::ptr::{self, NonNull};

use farput::Compare::{Eq, Ge, Lt};
use farput::Reduction::Sum;
use farput::{Condition, Context, ContextOptions, Element, Job, Result, SignalOp, Slice};

const FLAGS: usize = 16;

/// `struct loop` in `bench.h`.
#[repr(C)]
struct Loop {
    count: u64,
    dest: *mut u8,
    source: *mut u8,
    flags: *mut u8,
    local: *mut u8,
    bytes: usize,
    stride: usize,
    is_static: bool,
    on_set: bool,
    right: u64,
}

thread_local! {
    static JOB: RefCell<Option<Job>> = const { RefCell::new(None) };
}

fn with_job<T>(body: impl FnOnce(&Job) -> Result<T>) -> T {
    JOB.with_borrow(|job| body(job.as_ref().expect("the job has started")).unwrap())
}

/// The heap from `address` to its end. A null address gives the whole heap.
fn array<'a, T: Element>(pe: Context<'a>, address: *mut u8) -> Result<Slice<'a, T>> {
    let heap = pe.world().heap();
    let skipped = address.addr().saturating_sub(heap.region.host.unwrap().addr().get());
    // SAFETY: the heap lasts as long as the job.
    unsafe {
        pe.slice_at(heap.start + skipped as u64, (heap.region.len - skipped) / size_of::<T>())
    }
}

#[unsafe(no_mangle)]
extern "C" fn bench_start(me: &mut c_int, pes: &mut c_int) {
    let job = Job::start().unwrap();
    (*me, *pes) = (job.context().pe() as c_int, job.context().size() as c_int);
    JOB.set(Some(job));
}

#[unsafe(no_mangle)]
extern "C" fn bench_finish() {
    JOB.take().expect("the job has started").finish().unwrap();
}

#[unsafe(no_mangle)]
extern "C" fn bench_alloc(bytes: usize) -> Option<NonNull<u8>> {
    with_job(|job| {
        let pe = job.context();
        pe.address(&pe.alloc_aligned::<u8>(bytes, 4096)?, pe.pe())
    })
}

#[unsafe(no_mangle)]
extern "C" fn bench_mapped(address: *mut u8, pe: c_int) -> Option<NonNull<u8>> {
    with_job(|job| job.context().address(array::<u8>(job.context(), address)?, pe as usize))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bench_loop(call: *const c_char, run: &mut Loop) -> bool {
    // SAFETY: the name is a C string.
    let call = unsafe { CStr::from_ptr(call) }.to_str().unwrap();
    if run.is_static {
        return false;
    }
    let right = with_job(|job| match together(job.context(), call, run)? {
        None => one_sided(job, call, run).and_then(|right| job.context().quiet().map(|()| right)),
        known => Ok(known),
    });
    right.inspect(|&right| run.right = right).is_some()
}

/// Makes `count` calls, numbered from 1, and counts those that say they returned the right value.
#[inline(never)]
fn ask(count: u64, mut call: impl FnMut(u64) -> Result<bool>) -> Result<u64> {
    (1..count + 1).try_fold(0, |right, i| Ok(right + u64::from(call(i)?)))
}

/// The same for calls that return nothing.
fn repeat(count: u64, mut call: impl FnMut(u64) -> Result<()>) -> Result<u64> {
    ask(count, move |i| call(i).map(|()| true))
}

fn one_sided(job: &Job, call: &str, run: &Loop) -> Result<Option<u64>> {
    let (pe, &Loop { count: n, bytes, stride, .. }) = (job.context(), run);
    let (dest, source) = (array::<u8>(pe, run.dest)?, array::<u8>(pe, run.source)?);
    let (dest_words, source_words) = (array::<u64>(pe, run.dest)?, array::<u64>(pe, run.source)?);
    let flags = array::<u64>(pe, run.flags)?.slice(..FLAGS)?;
    let (me, flag, lock) = (pe.pe(), flags.at(0), flags.at(8));
    // SAFETY: the buffer has that many bytes, and nothing else uses it during the loop.
    let local = unsafe { &mut *ptr::slice_from_raw_parts_mut(run.local, bytes) };
    // The last of many stores to one word must also be the last to arrive.
    let fence_last = move |pe: Context<'_>, i| if i + 1 == n { pe.fence() } else { Ok(()) };
    match call {
        "p" => repeat(n, |i| pe.p(flag, i, 1).and_then(|()| fence_last(pe, i))),
        "p and quiet" => repeat(n, |i| pe.p(flag, i, 1).and_then(|()| pe.quiet())),
        "p and fence" => repeat(n, |i| pe.p(flag, i, 1).and_then(|()| pe.fence())),
        "p on a context" => {
            let owned = job.new_context(ContextOptions::default())?;
            let pe = owned.context();
            let right = repeat(n, |i| pe.p(flag, i, 1).and_then(|()| fence_last(pe, i)));
            pe.quiet().and(right)
        }
        "g" => ask(n, |_| Ok(pe.g(source_words.at(0), 1)? == 1)),
        "put" => repeat(n, |_| pe.put(dest, local, 1)),
        "put and quiet" => repeat(n, |_| pe.put(dest, local, 1).and_then(|()| pe.quiet())),
        "put_nbi" => pe.batch(|batch| repeat(n, |_| batch.put(dest, local, 1))),
        "get" => repeat(n, |_| pe.get(local, source, 1)),
        "put with signal" => repeat(n, |i| pe.put_signal(dest, local, flag, SignalOp::Set, i, 1)),
        "iput" => {
            let local = bytemuck::cast_slice(local);
            repeat(n, |_| pe.put_strided(dest_words, stride, local, 1, bytes / 8, 1))
        }
        "iget" => {
            let local = bytemuck::cast_slice_mut(local);
            repeat(n, |_| pe.get_strided(local, 1, source_words, stride, bytes / 8, 1))
        }
        "atomic add" => repeat(n, |_| pe.add(flag, 1, 1)),
        "atomic set" => repeat(n, |i| pe.set(flag, i, 1).and_then(|()| fence_last(pe, i))),
        "atomic fetch" => ask(n, |_| Ok(pe.fetch(source_words.at(0), 1)? == 1)),
        "fetch-add" => ask(n, |i| Ok(pe.fetch_add(flag, 1, 1)? == i - 1)),
        "swap" => ask(n, |i| Ok(pe.swap(flag, i, 1)? == i - 1)),
        "compare-swap" => ask(n, |i| Ok(pe.compare_swap(flag, i - 1, i, 1)? == i - 1)),
        "fetch-or" => ask(n, |_| Ok(pe.fetch_or(source_words.at(0), 1, 1)? == 1)),
        "test, true" => ask(n, |i| pe.test(flag, Lt, i)),
        "test, false" => ask(n, |i| Ok(!pe.test(flag, Eq, i)?)),
        "wait, satisfied" => ask(n, |i| Ok(pe.wait_until(flag, Lt, i)? == 0)),
        "wait for all of 16, satisfied" => {
            repeat(n, |i| pe.wait_until_all(Condition::new(flags, Lt, i)))
        }
        "test any of 16, false" => {
            ask(n, |i| Ok(pe.test_any(Condition::new(flags, Eq, i))?.is_none()))
        }
        "ping-pong" => ask(n, |i| {
            (me == 0).then(|| pe.p(flag, i, 1)).transpose()?;
            let seen = pe.wait_until(flag, Ge, i)?;
            (me == 1).then(|| pe.p(flag, i, 0)).transpose()?;
            Ok(seen == i)
        }),
        "lock, free" => repeat(n, |_| pe.lock(lock)?.unlock()),
        "try lock, free" => {
            ask(n, |_| pe.try_lock(lock)?.map_or(Ok(false), |held| held.unlock().map(|()| true)))
        }
        "lock, contended" => repeat(n, |_| {
            let held = pe.lock(lock)?;
            pe.p(flag, pe.g(flag, 1)? + 1, 1)?;
            held.unlock()
        }),
        "ptr" => ask(n, |_| Ok(pe.address(source, 0)? == NonNull::new(run.source))),
        "my PE" => ask(n, |_| Ok(black_box(&pe).pe() == 0)),
        "open and close a context" => {
            repeat(n, |_| job.new_context(ContextOptions::default()).map(drop))
        }
        _ => return Ok(None),
    }
    .map(Some)
}

fn together(pe: Context<'_>, call: &str, run: &Loop) -> Result<Option<u64>> {
    let (&Loop { count: n, bytes, stride, .. }, world) = (run, pe.team_world());
    let set = world.active_set(0, 0, pe.size())?;
    let (team, words, me) = (if run.on_set { &set } else { &world }, bytes / 8, pe.pe());
    let (dest, source) = (array::<u64>(pe, run.dest)?, array::<u64>(pe, run.source)?);
    let (block, blocks) = (source.slice(..words), source.slice(..words * pe.size()));
    match call {
        "barrier" => repeat(n, |_| pe.barrier(team)),
        "sync" => repeat(n, |_| pe.sync(team)),
        "broadcast" => repeat(n, |_| pe.broadcast(team, dest, block?, 0)),
        "fcollect" => repeat(n, |_| pe.fcollect(team, dest, block?)),
        "collect" => repeat(n, |_| pe.collect(team, dest, block?).map(drop)),
        "alltoall" => repeat(n, |_| pe.alltoall(team, dest, blocks?)),
        "alltoalls" => {
            repeat(n, |_| pe.alltoall_strided(team, dest, stride, source, stride, words))
        }
        "sum" => repeat(n, |_| pe.reduce(team, dest, block?, Sum)),
        "reduce-scatter" => repeat(n, |_| pe.reduce_scatter(team, dest, blocks?, Sum)),
        "malloc and free" => repeat(n, |_| pe.free(pe.alloc::<u64>(words)?)),
        "calloc and free" => ask(n, |_| {
            let object = pe.alloc_zeroed::<u64>(words)?;
            let was_zero = pe.g(object.at(words / 2), me)? == 0;
            pe.p(object.at(words / 2), 1, me)?;
            pe.free(object).map(|()| was_zero)
        }),
        "align and free" => ask(n, |_| {
            let object = pe.alloc_aligned::<u64>(words, bytes)?;
            let is_aligned = object.offset().is_multiple_of(bytes as u64);
            pe.free(object).map(|()| is_aligned)
        }),
        "malloc, realloc and free" => ask(n, |i| {
            let mut object = pe.alloc::<u64>(words)?;
            pe.p(object.at(0), i, me)?;
            pe.resize(&mut object, 2 * words)?;
            let is_kept = pe.g(object.at(0), me)? == i;
            pe.free(object).map(|()| is_kept)
        }),
        "split and free a team" => ask(n, |_| {
            Ok(pe.split_strided(&world, 0, 1, pe.size())?.is_some_and(|team| team.rank() == me))
        }),
        _ => return Ok(None),
    }
    .map(Some)
}
