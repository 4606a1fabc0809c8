//! The Rust side of `calls.py`, which runs it: the same calls, as lines of a name and nanoseconds.

use std::time::Instant;

use farput::{Compare, Job, Reduction, Result, SignalOp};

/// Prints the median time of a call. `after` follows each batch, outside the timing.
fn time(
    job: &Job,
    (name, repeats): (&str, u32),
    mut call: impl FnMut() -> Result<()>,
    after: impl Fn() -> Result<()>,
) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..9 {
        job.context().barrier_all()?;
        let began = Instant::now();
        (0..repeats).try_for_each(|_| call())?;
        times.push(began.elapsed() / repeats);
        after()?;
    }
    times.sort();
    if job.context().pe() == 0 {
        println!("{name}\t{}", times[4].as_nanos());
    }
    Ok(())
}

fn on_host(job: &Job) -> Result<()> {
    let (pe, world) = (job.context(), job.context().team_world());
    let (other, done) = (1 - pe.pe(), || Ok(()));
    for (size, len, repeats) in [("8 B", 2, 10_000), ("16 MiB", 4 << 20, 3)] {
        let (array, total) = (pe.alloc_zeroed::<f32>(len)?, pe.alloc_zeroed::<f32>(len)?);
        let mut local = vec![1.0; len];
        time(job, (&format!("put, {size}"), repeats), || pe.put(&array, &local, other), done)?;
        time(job, (&format!("get, {size}"), repeats), || pe.get(&mut local, &array, other), done)?;
        let sum = || pe.reduce(&world, &total, &array, Reduction::Sum);
        time(job, (&format!("all_reduce, {size}"), repeats), sum, done)?;
    }
    let (words, mut turn) = (pe.alloc_zeroed::<u64>(2)?, 0);
    time(job, ("fetch_atomic", 10_000), || pe.fetch_add(words.at(0), 1, other).map(drop), done)?;
    time(job, ("quiet", 10_000), || pe.quiet(), done)?;
    time(job, ("barrier", 10_000), || pe.barrier_all(), done)?;
    let exchange = || {
        turn += 1;
        pe.put_signal(words.slice(..0)?, &[], words.at(1), SignalOp::Set, turn, other)?;
        pe.wait_until(words.at(1), Compare::Ge, turn).map(drop)
    };
    time(job, ("signal and wait_until", 10_000), exchange, done)
}

fn on_stream(job: &Job) -> Result<()> {
    let (pe, device, stream) = (job.context(), job.device()?, job.cuda()?.stream()?);
    let (kernels, to, from) = (device.stream_kernels()?, pe.alloc::<f32>(2)?, pe.alloc::<f32>(2)?);
    // SAFETY: the stream is this GPU's, and is synchronised before anything is dropped.
    let on = unsafe { device.on_stream(&kernels, stream.as_raw()) };
    time(job, ("put on a stream, 8 B", 200), || on.put(&to, &from, 0), || stream.synchronize())
}

fn main() -> Result<()> {
    let job = Job::start()?;
    if job.context().size() == 2 { on_host(&job) } else { on_stream(&job) }?;
    job.finish()
}
