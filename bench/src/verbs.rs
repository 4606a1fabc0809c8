//! The InfiniBand and RoCE transport: beside `perftest` on a NIC, and its own cost on none.

mod cost;
mod perftest;

use std::time::Instant;

use anyhow::{Result, ensure};
use farput::{Backend, Builder, Compare, Context, Job};
use farput_backend_ibverbs::Port;

use super::Bench;
use super::pair::{pattern, verify};
use super::report::{Row, Target};
pub use cost::run as cost;
use perftest::Perftest;

/// The size of `ib_write_bw`'s messages, in words.
const MESSAGE: usize = (64 << 10) / 8;

/// How many round trips and how many messages a round has.
#[derive(Clone, Copy)]
struct Counts {
    trips: u64,
    messages: usize,
}

/// Two PEs of this machine talk through its NIC, and so do two `perftest` processes, in turns.
pub fn run(bench: &mut Bench) -> Result<()> {
    let port = match farput::command::verbs_port() {
        Ok(port) => port,
        Err(reason) => {
            bench.skip(reason.to_string());
            return Ok(());
        }
    };
    let (rounds, counts) = match bench.quick {
        true => (1, Counts { trips: 10, messages: 5 }),
        false => (5, Counts { trips: 1000, messages: 512 }),
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        ours.push(measure(&port, counts)?);
        let perftest = Perftest(&port);
        let latency = perftest.latency(counts.trips);
        theirs.push([latency, perftest.bandwidth(8 * MESSAGE, counts.messages)]);
    }
    let [latency, in_place, staged] = [0, 1, 2].map(|nth| ours.iter().map(move |round| round[nth]));
    let [their_latency, their_bandwidth] =
        [0, 1].map(|nth| theirs.iter().filter_map(move |round| round[nth].as_ref().ok().copied()));
    let (their_latency, their_bandwidth) =
        (their_latency.reduce(f64::min), their_bandwidth.reduce(f64::max));
    if let Some(error) = theirs.iter().flatten().find_map(|outcome| outcome.as_ref().err()) {
        bench.skip(format!("a round of perftest: {error:#}"));
    }
    let row = Row::new("8-byte put, half a round trip", latency.fold(f64::MAX, f64::min), "µs");
    bench.add(row.beside("ib_write_lat", their_latency).target(Target::AtMost(1.1)));
    for (source, rates, target) in
        [("the heap", in_place, Some(0.9)), ("other memory", staged, None)]
    {
        let row =
            Row::new(format!("64 KiB puts from {source}"), rates.fold(0.0, f64::max), "MiB/s");
        bench.add(row.beside("ib_write_bw", their_bandwidth).target(target.map(Target::AtLeast)));
    }
    Ok(())
}

/// The latency, and the bandwidths from the heap and from outside it.
fn measure(port: &Port, counts: Counts) -> Result<[f64; 3]> {
    let builder = Builder::new().backend(Backend::Ibverbs).shared_memory(false).heap_size(1 << 20);
    let builder = builder.nic(&format!("{}:{}", port.device, port.number));
    let figures = builder.spawn(2, |job: &Job| {
        let context = job.context();
        let latency = latency(context, counts.trips)?;
        let [in_place, staged] = bandwidths(context, counts.messages)?;
        anyhow::Ok([latency, in_place, staged])
    })?;
    Ok(figures[0])
}

/// The median in microseconds, which is what `ib_write_lat` calls typical.
fn latency(context: Context<'_>, trips: u64) -> Result<f64> {
    let (ball, me) = (context.alloc_zeroed::<u64>(1)?, context.pe());
    let mut times = Vec::with_capacity(trips as usize);
    for trip in 1..=trips {
        let start = Instant::now();
        if me == 0 {
            context.p(ball.at(0), trip, 1)?;
        }
        context.wait_until(ball.at(0), Compare::Eq, trip)?;
        if me == 1 {
            context.p(ball.at(0), trip, 0)?;
        }
        times.push(start.elapsed());
    }
    context.barrier_all()?;
    ensure!(context.g(ball.at(0), 1 - me)? == trips, "the last put of a ping-pong was lost");
    context.barrier_all()?;
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6 / 2.0)
}

/// MiB/s of a stream of puts from PE 0, and the quiet after them.
fn bandwidths(context: Context<'_>, messages: usize) -> Result<[f64; 2]> {
    let (target, source) = (context.alloc::<u64>(MESSAGE)?, context.alloc::<u64>(MESSAGE)?);
    let (own, outside, mut rates) = (pattern(1, MESSAGE), pattern(2, MESSAGE), [0.0; 2]);
    context.write(&source, &own)?;
    if context.pe() == 0 {
        let first = context.address(&source, 0)?.expect("a host heap is mapped");
        // SAFETY: it is this PE's part of the array, which nobody writes from here on.
        let inside = unsafe { std::slice::from_raw_parts(first.as_ptr(), MESSAGE) };
        for (rate, data) in rates.iter_mut().zip([inside, &outside]) {
            let start = Instant::now();
            context.batch(|batch| (0..messages).try_for_each(|_| batch.put(&target, data, 1)))?;
            *rate = (messages * 8 * MESSAGE) as f64 / 1_048_576.0 / start.elapsed().as_secs_f64();
            verify(context, &target, 1, data)?;
        }
    }
    context.barrier_all()?;
    Ok(rates)
}
