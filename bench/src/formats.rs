//! The ring formats side by side: the same operations from PE 0 to PE 1, through a proxy thread.

use anyhow::{Result, ensure};
use farput::reverse_offload::ReverseOffload;
use farput::{Context, ContextOptions, Job};
use farput_core::queue::Native;
use farput_core::queue::aql::Aql;

use super::pair::verify;
use super::report::Row;
use super::{Bench, cores};

const SLOTS: usize = 512;

pub fn run(bench: &mut Bench, job: &Job) -> Result<()> {
    let pe = job.context();
    let (array, counter) = (pe.alloc_zeroed::<u64>(SLOTS)?, pe.alloc_zeroed::<u64>(1)?);
    if pe.pe() != 0 {
        return Ok(());
    }
    let owned = {
        // The proxy threads inherit this core.
        let (_bound, options) = (cores::bind(bench.core(1))?, ContextOptions::default());
        [
            job.new_ring_context_in(Native, options)?,
            job.new_ring_context_in(ReverseOffload::new(), options)?,
            job.new_ring_context_in(Aql::new(), options)?,
        ]
    };
    let rings = owned.each_ref().map(|owned| owned.context());
    let numbers = Vec::from_iter(0..SLOTS as u64);

    let stream = |ring: Context<'_>, count: u64| {
        (0..count).try_for_each(|nth| ring.p(array.at(nth as usize % SLOTS), nth, 1))?;
        Ok(ring.quiet()?)
    };
    compare(bench, rings, "p, streamed", "M/s", |nanoseconds| 1e3 / nanoseconds, stream)?;
    for ring in rings {
        pe.put(&array, &[u64::MAX; SLOTS], 1)?;
        pe.quiet()?;
        stream(ring, SLOTS as u64)?;
        verify(pe, &array, 1, &numbers)?;
    }

    compare(
        bench,
        rings,
        "atomic add, streamed",
        "M/s",
        |time| 1e3 / time,
        |ring, count| {
            let before = pe.fetch(counter.at(0), 1)?;
            (0..count).try_for_each(|_| ring.add(counter.at(0), 1, 1))?;
            ring.quiet()?;
            ensure!(pe.fetch(counter.at(0), 1)? == before + count, "an add was lost");
            Ok(())
        },
    )?;
    compare(
        bench,
        rings,
        "fetch-add, back to back",
        "ns",
        |time| time,
        |ring, count| {
            let before = pe.fetch(counter.at(0), 1)?;
            for expected in before..before + count {
                ensure!(ring.fetch_add(counter.at(0), 1, 1)? == expected, "a fetch-add was wrong");
            }
            Ok(())
        },
    )
}

/// Times `trial` on each ring, and shows the other formats beside the native one.
fn compare(
    bench: &mut Bench,
    [native, offload, aql]: [Context<'_>; 3],
    name: &str,
    unit: &'static str,
    figure: fn(f64) -> f64,
    trial: impl Fn(Context<'_>, u64) -> Result<()>,
) -> Result<()> {
    let times = bench.best([
        &mut |count| trial(native, count),
        &mut |count| trial(offload, count),
        &mut |count| trial(aql, count),
    ])?;
    let [native, offload, aql] = times.map(figure);
    for (format, value) in [("reverse-offload", offload), ("aql", aql)] {
        bench.add(Row::new(format!("{name}: {format}"), value, unit).beside("native", native));
    }
    Ok(())
}
