//! A proxy thread behind a ring context: what it costs when idle, and how soon it answers.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farput::{Backend, Builder, Context, ContextOptions, Slice};
use rustix::time::{ClockId, clock_gettime};

use super::pair::verify;
use super::report::{Row, Target};
use super::{Bench, cores};

/// Long enough for a proxy with the default settings to reach its longest sleep.
const FALLING_ASLEEP: Duration = Duration::from_millis(15);
const SLOTS: usize = 512;

pub fn run(bench: &mut Bench) -> Result<()> {
    let builder = Builder::new().backend(Backend::Ipc).proxy_cores([bench.core(1)]);
    let job = builder.start_in_seat(farput::ThreadSeat::group(1).remove(0))?;
    let _bound = cores::bind(bench.core(0))?;
    let array = job.context().alloc_zeroed(SLOTS)?;
    let sleeper = sleeper_share(bench)?;
    let ring = job.new_ring_context(ContextOptions::default())?;

    thread::sleep(FALLING_ASLEEP);
    let row = Row::new("idle", share_of_a_core(bench), "% of a core").target(Target::Under(2.0));
    bench.add(row.beside("a thread that sleeps 1 ms at a time", sleeper));
    waking(bench, ring.context(), (&array).into())?;
    busy(bench, ring.context(), job.context(), (&array).into())
}

/// The percentage of a core that this process uses while the caller sleeps.
fn share_of_a_core(bench: &Bench) -> f64 {
    let used = || {
        let time = clock_gettime(ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (before, start) = (used(), Instant::now());
    thread::sleep(Duration::from_millis(if bench.quick { 20 } else { 1000 }));
    100.0 * (used() - before) / start.elapsed().as_secs_f64()
}

/// The floor: the cost of any thread that polls once a millisecond. A proxy must poll, since a GPU
/// kernel cannot wake it.
fn sleeper_share(bench: &Bench) -> Result<f64> {
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| share_of_a_core(bench));
        let _bound = cores::bind(bench.core(1))?;
        while !sleeper.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(sleeper.join().expect("reading clocks does not panic"))
    })
}

/// A fetch-add after a time with no work, beside a round trip to a thread that blocks in the OS.
fn waking(bench: &mut Bench, ring: Context<'_>, array: Slice<'_, u64>) -> Result<()> {
    let ((ask, asked), (answer, answered)) = (mpsc::channel::<u64>(), mpsc::channel());
    let core = bench.core(1);
    let echo = thread::spawn(move || {
        let _bound = cores::bind(core)?;
        anyhow::Ok(asked.iter().try_for_each(|number| answer.send(number))?)
    });
    let (samples, mut number) = (if bench.quick { 3 } else { 61 }, 0);
    for idle in [Duration::from_millis(1), FALLING_ASLEEP] {
        let mut times = [Vec::new(), Vec::new()];
        for sample in 0..samples {
            // The added time varies, so that samples fall at different points of the proxy's sleep.
            thread::sleep(idle + idle / 15 * sample / samples);
            let start = Instant::now();
            ask.send(number)?;
            ensure!(answered.recv()? == number, "a channel gave a wrong value");
            let middle = Instant::now();
            ensure!(ring.fetch_add(array.at(0), 1, 0)? == number, "a fetch-add gave a wrong value");
            times[0].push(middle.elapsed());
            times[1].push(middle - start);
            number += 1;
        }
        times.iter_mut().for_each(|times| times.sort());
        for (name, percent) in [("median", 50), ("90th percentile", 90)] {
            let [ours, peer] = times
                .each_ref()
                .map(|times| times[times.len() * percent / 100].as_secs_f64() * 1e6);
            let row = Row::new(format!("fetch-add after {idle:?} idle, {name}"), ours, "µs");
            bench.add(row.beside("waking a blocked thread", peer));
        }
    }
    drop(ask);
    echo.join().expect("the echo does not panic")
}

/// Operations through the ring, beside the same without it.
fn busy(
    bench: &mut Bench,
    ring: Context<'_>,
    direct: Context<'_>,
    array: Slice<'_, u64>,
) -> Result<()> {
    let add = |context: Context<'_>, count: u64| {
        let start = direct.g(array.at(0), 0)?;
        for nth in 0..count {
            let old = context.fetch_add(array.at(0), 1, 0)?;
            ensure!(old == start + nth, "a fetch-add gave a wrong value");
        }
        Ok(())
    };
    let [ours, floor] =
        bench.best([&mut |count| add(ring, count), &mut |count| add(direct, count)])?;
    bench.add(Row::new("fetch-add, back to back", ours, "ns").beside("with no ring", floor));

    let stream = |context: Context<'_>, count: u64| {
        (0..count).try_for_each(|nth| context.p(array.at(nth as usize % SLOTS), nth, 0))?;
        Ok(context.quiet()?)
    };
    let [ours, floor] = bench.best([&mut |n| stream(ring, n), &mut |n| stream(direct, n)])?;
    direct.write(array, &[u64::MAX; SLOTS])?;
    stream(ring, SLOTS as u64)?;
    verify(direct, array, 0, &Vec::from_iter(0..SLOTS as u64))?;
    bench.add(Row::new("p, streamed", 1e3 / ours, "M/s").beside("with no ring", 1e3 / floor));
    Ok(())
}
