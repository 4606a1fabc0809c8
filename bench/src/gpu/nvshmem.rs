//! One workload three ways: NVSHMEM's kernel into a consumer that does nothing, which is the best
//! that its own proxy could do; the same kernel on farput; and farput's own kernel. The last two are
//! delivered to a second PE, and every word is checked.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use farput::gpu::cuda::Program;
use farput::nvshmem::format::Counters;
use farput::nvshmem::{Nvshmem, Options, Version};
use farput::{Builder, Job, RingFormat, Spin};
use farput_core::queue::Ring;

use super::super::report::Target::{AtLeast, AtMost};
use super::{Bench, Rig, Row, WORDS, value_of};

const IDEAL: &str = "NVSHMEM into a consumer that does nothing";
/// A comparison runs at least two rounds, and starts no further one after this long.
const COMPARISON_TIME: Duration = Duration::from_millis(300);

/// Takes these kernels' requests as NVSHMEM's proxy does, but drops them, until `done`.
fn discard(ring: Ring<'_>, done: &AtomicBool) {
    const P: u64 = 2;
    let [complete, asked, answered] =
        [Counters::COMPLETE, Counters::QUIET_ISSUE, Counters::QUIET_ACK]
            .map(|counter| Counters::of(&ring).word(counter));
    let arrived = |index: u64| {
        Some(ring.unit::<1>(index)[0].load(Acquire)).filter(|word| word & 1 == ring.lap(index))
    };
    let (mut index, mut published, mut quiet, mut acknowledged) = (0, 0, 0, 0);
    while !done.load(Relaxed) {
        for _ in 0..32 {
            let Some(first) = arrived(index) else { break };
            let words = if first >> 16 & 0xff == P { 3 } else { 4 };
            if !(1..words).all(|nth| arrived(index + nth).is_some()) {
                break;
            }
            index += words;
        }
        if 8 * index - published >= 1024 {
            published = 8 * index;
            complete.store(published, Release);
        }
        if quiet == acknowledged {
            quiet = asked.load(Acquire);
        }
        if (acknowledged + 1..=8 * index).contains(&quiet) {
            acknowledged = quiet;
            answered.store(quiet, Release);
        }
    }
}

struct Comparison<'a> {
    rig: Rig<'a>,
    discarded: &'a Nvshmem<'a>,
    served: &'a Nvshmem<'a>,
    /// The served kernels into the consumer that does nothing. That shows what their fences cost.
    fenced: &'a Nvshmem<'a>,
}

impl Comparison<'_> {
    /// The seconds that one of NVSHMEM's kernels takes, timed as [`Rig::time`] does.
    fn time(&self, on: &Nvshmem<'_>, name: &str, grid: (u32, u32), span: [u64; 2]) -> Result<f64> {
        let words = [on.address(self.rig.words)?, span[0], span[1]].map(u64::to_ne_bytes);
        let stream = &self.rig.stream;
        on.program().prepare(name)?;
        let start = Instant::now();
        // SAFETY: all kernels take these arguments, stay within `WORDS`, and end within this call.
        unsafe { stream.launch(on.program(), name, grid, &words.each_ref().map(|w| &w[..])) }?;
        stream.synchronize()?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(on.check().map(|()| seconds)?)
    }

    /// The least seconds for each of `count` operations: discarded, served, and by farput's kernel.
    /// That has no put from a buffer, so there the third is the fenced kernel's, discarded.
    fn compare(&self, name: &str, grid: (u32, u32), count: usize) -> Result<[f64; 3]> {
        let (rig, is_buffered) = (&self.rig, name.starts_with("stream_"));
        let round = |round: u64| {
            let (first, span) = (2 * round, [2 * round, count as u64]);
            if is_buffered {
                let values = Vec::from_iter((first..).map(value_of).take(count));
                rig.job.context().put(rig.words, &values, 0)?;
            }
            let discarded = self.time(self.discarded, name, grid, span)?;
            let served = self.time(self.served, name, grid, span)?;
            rig.verify(first, count)?;
            if is_buffered {
                return Ok([discarded, served, self.time(self.fenced, name, grid, span)?]);
            }
            let native = rig.time(name, grid, None, [first + 1, count as u64, 0])?;
            rig.verify(first + 1, count).and(Ok([discarded, served, native]))
        };
        let (start, mut times) = (Instant::now(), [f64::INFINITY; 3]);
        for nth in (0..rig.rounds).take_while(|&nth| nth < 2 || start.elapsed() < COMPARISON_TIME) {
            times.iter_mut().zip(round(nth)?).for_each(|(best, time)| *best = time.min(*best));
        }
        Ok(times.map(|seconds| seconds / count as f64))
    }

    fn rows(&self) -> Result<Vec<Row>> {
        let version = self.served.version();
        let [ideal, served, native] = self.compare("put_and_quiet", (1, 1), 4096)?.map(|s| s * 1e6);
        let row = |name: String, time: f64| Row::new(name, time, "µs").beside(IDEAL, ideal);
        let mut rows = vec![
            row(format!("p and quiet: NVSHMEM {version} on farput"), served).target(AtMost(1.1)),
            row("p and quiet: farput's kernel".into(), native).target(AtMost(0.7)),
        ];
        let full = (8 * self.rig.program.gpu().multiprocessors()?, 256);
        let calls = [
            ("p", "stream", 1.0),
            ("8 B putmem_nbi", "stream_buffers", 1.0),
            ("16 B putmem_nbi", "stream_pairs", 2.0),
        ];
        for (call, kernel, words) in calls {
            for grid in [(1, 1), (1, 32), (8, 256), full] {
                let count = (WORDS / 4).min((grid.0 * grid.1) as usize * 4096);
                let [ideal, served, native] =
                    self.compare(kernel, grid, count)?.map(|s| 1e-6 / (s * words));
                let row = |who: &str, rate: f64, least: f64| {
                    let name = format!("{call}, {} x {} threads: {who}", grid.0, grid.1);
                    Row::new(name, rate, "M/s").beside(IDEAL, ideal).target(AtLeast(least))
                };
                let least = if kernel == "stream" { 0.9 } else { 0.5 };
                rows.push(row(&format!("NVSHMEM {version} on farput"), served, least));
                let lead = if grid == full { 3.0 } else { 1.0 };
                rows.push(match kernel {
                    "stream" => row("farput's kernel", native, lead),
                    _ => row("with farput's fences, into that consumer", native, 0.5),
                });
            }
        }
        Ok(rows)
    }
}

/// Runs on both PEs, and gives the figures on PE 0. `images` are the kernels built with farput's
/// attach header, and without it.
fn compare(bench: &Bench, job: &Job, program: &Program, images: [&[u8]; 2]) -> Result<Vec<Row>> {
    let pe = job.context().within(None);
    let words = pe.alloc_zeroed(WORDS / 4)?;
    let attach = |image: &[u8], unserved: bool| {
        let mut options = Options::default();
        options.unserved = unserved || pe.pe() != 0;
        // SAFETY: the image is nvcc's output.
        anyhow::Ok(job.nvshmem(unsafe { job.cuda()?.load(image) }?, options)?)
    };
    // No thread is bound, since the two proxies would be bound to the same core.
    let (served, discarded) = (attach(images[0], false)?, attach(images[1], true)?);
    let (fenced, done) = (attach(images[0], true)?, AtomicBool::new(false));
    let measure = || {
        let rig = Rig::new(bench, job, program, job.device()?, &words)?;
        let (rings, done) = ([discarded.ring(), fenced.ring()], &done);
        std::thread::scope(|scope| {
            for ring in rings {
                scope.spawn(move || discard(ring, done));
            }
            let rows =
                Comparison { rig, discarded: &discarded, served: &served, fenced: &fenced }.rows();
            done.store(true, Relaxed);
            rows
        })
    };
    let rows = (pe.pe() == 0).then(measure).transpose()?;
    pe.barrier_all()?;
    Ok(rows.unwrap_or_default())
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let Some(cuda) = super::open(bench) else { return Ok(()) };
    let program = cuda.compile(include_str!("../gpu.cu"), &[])?;
    let builder = Builder::new().heap_size(128 << 20).timeout(Duration::from_secs(10)).gpu(0);
    let builder = builder.ring_format(RingFormat::Native).direct(false).spin(Spin::Forever);
    let own = std::env::current_exe()?;
    for version in Version::KNOWN {
        let paths =
            ["bench", "bare"].map(|build| own.with_file_name(format!("{build}-{version}.cubin")));
        if let Some(path) = paths.iter().find(|path| !path.exists()) {
            bench.skip(format!("there is no {}: scripts/gpu-bundle builds it", path.display()));
            continue;
        }
        let [image, bare] =
            paths.map(|path| std::fs::read(&path).with_context(|| path.display().to_string()));
        let (image, bare) = (image?, bare?);
        let rows = builder.spawn(2, |job| compare(bench, job, &program, [&image, &bare]))?;
        rows.into_iter().flatten().for_each(|row| bench.add(row));
    }
    Ok(())
}
