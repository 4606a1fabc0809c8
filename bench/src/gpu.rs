//! The proxy path: from a kernel to the host heap of a second PE. Every delivered word is checked.

#[cfg(feature = "nvshmem-compat")]
pub mod nvshmem;

use std::alloc::Layout;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use farput::gpu::cuda::{Cuda, Program, Stream};
use farput::gpu::{Buffer, Pinned, Platform};
use farput::{Builder, Device, Job, Spin, Symmetric};
use farput_core::{Allocator, Region};

use super::report::Row;
use super::report::Target::{AtLeast, AtMost, Over, Under};
use super::{Bench, cores};

/// 64 MiB.
const WORDS: usize = 1 << 23;

/// As `value_of` in gpu.cu.
fn value_of(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// What PE 0 needs to run the kernels against PE 1.
struct Rig<'a> {
    job: &'a Job,
    program: &'a Program,
    gpu: Arc<dyn Platform>,
    stream: Stream,
    device: Device<'a>,
    words: &'a Symmetric<'a, u64>,
    /// How many checks failed in kernels, and a time that one measures.
    results: Buffer<u64>,
    rounds: u64,
}

impl<'a> Rig<'a> {
    fn new(
        bench: &Bench,
        job: &'a Job,
        program: &'a Program,
        device: Device<'a>,
        words: &'a Symmetric<'a, u64>,
    ) -> Result<Self> {
        let (gpu, stream) = (job.gpu()?, program.gpu().stream()?);
        let (results, rounds) = (Buffer::zeroed(&gpu, 2)?, if bench.quick { 1 } else { 7 });
        Ok(Self { job, program, gpu, stream, device, words, results, rounds })
    }

    /// The seconds that a kernel takes. Its `words` are the symmetric ones unless others are given.
    fn time(
        &self,
        name: &str,
        grid: (u32, u32),
        words: Option<u64>,
        [first, count, extra]: [u64; 3],
    ) -> Result<f64> {
        let words = words.map_or_else(|| self.device.address(self.words), Ok)?;
        let (handle, rest) = (
            self.device.handle(),
            [self.results.address(), words, first, count, extra].map(u64::to_ne_bytes),
        );
        let arguments: Vec<&[u8]> =
            [handle.as_bytes()].into_iter().chain(rest.iter().map(|word| &word[..])).collect();
        self.program.prepare(name)?;
        let start = Instant::now();
        // SAFETY: all kernels take these arguments, stay within `WORDS`, and end within this call.
        unsafe { self.stream.launch(self.program, name, grid, &arguments) }?;
        self.stream.synchronize()?;
        let seconds = start.elapsed().as_secs_f64();
        self.device.check()?;
        ensure!(self.results.to_vec()?[0] == 0, "the kernel {name} saw a wrong value");
        Ok(seconds)
    }

    /// Checks what PE 1 holds now. The host completes nothing first, so the kernel must have.
    fn verify(&self, first: u64, count: usize) -> Result<()> {
        let mut piece = vec![0; count.min(1 << 14)];
        for start in (0..count).step_by(piece.len()) {
            self.job.context().get(&mut piece, self.words.slice(start..)?, 1)?;
            ensure!(
                piece.iter().zip(first + start as u64..).all(|(&word, i)| word == value_of(i)),
                "a wrong value was delivered"
            );
        }
        Ok(())
    }

    /// The least of each figure over the rounds.
    fn best<const N: usize>(
        &self,
        mut round: impl FnMut(u64) -> Result<[f64; N]>,
    ) -> Result<[f64; N]> {
        (0..self.rounds).try_fold([f64::INFINITY; N], |best, nth| {
            let figures = round(nth)?;
            Ok(std::array::from_fn(|i| best[i].min(figures[i])))
        })
    }

    fn with_pinned<T>(&self, words: usize, body: impl FnOnce(&Region) -> Result<T>) -> Result<T> {
        let pinned = Pinned(self.gpu.clone());
        let region = pinned.allocate(Layout::array::<u64>(words)?)?;
        let outcome = body(&region);
        // SAFETY: the body's kernels and threads have ended.
        unsafe { pinned.release(region) };
        outcome
    }
}

/// Runs `body` on PE 0 of a job of two.
fn with_rig<T: Send>(
    bench: &Bench,
    program: &Program,
    builder: Builder,
    body: impl Fn(&Rig<'_>) -> Result<T> + Sync,
) -> Result<T> {
    let builder =
        builder.heap_size(8 * WORDS).timeout(Duration::from_secs(10)).gpu(program.gpu().ordinal());
    let mut outcomes = builder.spawn(2, |job| {
        let pe = job.context().within(None);
        let words = pe.alloc_zeroed(WORDS)?;
        let rig = || {
            let _bound = cores::bind(bench.core(0))?;
            body(&Rig::new(bench, job, program, job.device()?, &words)?)
        };
        let outcome = (pe.pe() == 0).then(rig).transpose()?;
        pe.barrier_all()?;
        anyhow::Ok(outcome)
    })?;
    outcomes.swap_remove(0).context("PE 0 gives the figures")
}

/// The seconds of `count` round trips between a kernel and a CPU thread on `core`.
fn floor(rig: &Rig<'_>, core: usize, count: u64, fenced: bool) -> Result<f64> {
    rig.with_pinned(32, |region| {
        // SAFETY: the region holds 32 words, and outlives this closure.
        let words =
            unsafe { region.host.context("it is pinned")?.cast::<[AtomicU64; 32]>().as_ref() };
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (_bound, mut last) = (cores::bind(core), 0);
                while !done.load(Relaxed) {
                    let turn = words[0].load(Relaxed);
                    if turn != std::mem::replace(&mut last, turn) {
                        words[16].store(turn, Relaxed);
                    }
                }
            });
            let warm = rig.time("round_trip", (1, 1), region.device, [0, 10, 0]);
            let seconds = warm.and_then(|_| {
                rig.time("round_trip", (1, 1), region.device, [10, count, fenced.into()])
            });
            done.store(true, Relaxed);
            seconds
        })
    })
}

fn latency(rig: &Rig<'_>, floor_core: usize) -> Result<Vec<Row>> {
    const COUNT: u64 = 4096;
    let [plain, fenced, put, fenced_put, get, add] = rig.best(|round| {
        let time = |name: &str, first: u64, extra: u64| {
            rig.time(name, (1, 1), None, [first, COUNT, extra])
        };
        let put = |first: u64, extra: u64| {
            time("put_and_quiet", first, extra)
                .and_then(|time| rig.verify(first, COUNT as usize).and(Ok(time)))
        };
        let [plain, fenced] = [false, true].map(|fenced| floor(rig, floor_core, COUNT, fenced));
        let times = [
            plain?,
            fenced?,
            put(2 * round, 0)?,
            put(2 * round + 1, 1)?,
            time("get", 2 * round + 1, 0)?,
            time("fetch_add", value_of(2 * round + 1), 0)?,
        ];
        Ok(times.map(|seconds| seconds * 1e6 / COUNT as f64))
    })?;
    let row = |name: &str, time: f64| {
        Row::new(name, time, "µs").beside("GPU-CPU-GPU round trip", plain).target(AtMost(1.2))
    };
    Ok(vec![
        row("put and quiet, 8 B", put),
        Row::new("put and quiet that covers plain stores", fenced_put, "µs")
            .beside("the same with a system fence", fenced)
            .target(AtMost(1.1)),
        row("get, 8 B", get),
        row("fetch-add", add),
    ])
}

/// Millions of puts a second, from launch until all are delivered.
fn rate(rig: &Rig<'_>, grid: (u32, u32)) -> Result<f64> {
    let count = WORDS.min((grid.0 * grid.1) as usize * 4096);
    let [seconds] = rig.best(|round| {
        let seconds = rig.time("stream", grid, None, [round, count as u64, 0])?;
        rig.verify(round, count).and(Ok([seconds]))
    })?;
    Ok(count as f64 / seconds / 1e6)
}

fn large_put(rig: &Rig<'_>, name: &str, blocks: u32) -> Result<Row> {
    let [put, copy] = rig.with_pinned(WORDS, |pinned| {
        rig.best(|round| {
            let source = Buffer::from_slice(
                &rig.gpu,
                &(round..).map(value_of).take(WORDS).collect::<Vec<_>>(),
            )?;
            let put =
                rig.time("large_put", (blocks, 512), None, [0, WORDS as u64, source.address()])?;
            rig.verify(round, WORDS)?;
            let start = Instant::now();
            // SAFETY: both hold `WORDS` words.
            unsafe {
                rig.gpu.download(pinned.host.context("it is pinned")?, source.address(), 8 * WORDS)
            }?;
            Ok([put, start.elapsed().as_secs_f64()])
        })
    })?;
    let speed = |seconds: f64| (8 * WORDS) as f64 / seconds / 1e9;
    Ok(Row::new(name, speed(put), "GB/s").beside("cudaMemcpyAsync to pinned memory", speed(copy)))
}

/// The slowest of several first calls after each length of pause, and then the cost of idleness.
fn wake(rig: &Rig<'_>) -> Result<Vec<Row>> {
    let (mut rows, mut first) = (Vec::new(), 0);
    for (pause_ms, calls) in [(3, 6), (10, 4), (50, 2), (1000, 0)] {
        let count = 1 + (calls * rig.rounds).max(3);
        rig.time("wake", (1, 1), None, [first, count, pause_ms * 1_000_000])?;
        first += count;
        let name = format!("fetch-add after a pause of {pause_ms} ms, slowest of {}", count - 1);
        let allowed = (pause_ms as f64 * 20.0).min(1000.0);
        rows.push(
            Row::new(name, rig.results.to_vec()?[1] as f64 / 1e3, "µs").target(Under(allowed)),
        );
    }
    std::thread::sleep(Duration::from_secs(1));
    let (before, start) = (proxies_time()?, Instant::now());
    std::thread::sleep(Duration::from_secs(1));
    let share = (proxies_time()? - before) / start.elapsed().as_secs_f64();
    rows.push(
        Row::new("a proxy that has been idle for 1 s", 100.0 * share, "% of a core")
            .target(Under(2.0)),
    );
    Ok(rows)
}

/// The seconds for which this process's proxy threads have run.
fn proxies_time() -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let folder = thread?.path();
        let read = |name| std::fs::read_to_string(folder.join(name));
        if read("comm")?.trim() == "farput-proxy" {
            let times = read("schedstat")?;
            nanoseconds += times.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(nanoseconds / 1e9)
}

/// The first GPU, if it is there and NVRTC too. Otherwise the section is skipped.
pub fn open(bench: &mut Bench) -> Option<Arc<Cuda>> {
    match Cuda::new(0) {
        Ok(cuda) if Cuda::has_compiler() => return Some(cuda),
        Ok(_) => bench.skip("NVRTC was not found"),
        Err(error) => bench.skip(error.to_string()),
    }
    None
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let Some(cuda) = open(bench) else { return Ok(()) };
    // The compiler's options depend on FARPUT_RING_FORMAT.
    let options = Builder::new()
        .heap_size(4096)
        .spawn(1, |job| anyhow::Ok(job.device()?.compiler_options()))?[0];
    let program = &cuda.compile(include_str!("gpu.cu"), options)?;
    let proxies = |count: usize| {
        Builder::new()
            .proxy_threads(count)
            .proxy_cores((1..=count).map(|nth| bench.core(nth)))
            .spin(Spin::Forever)
    };
    let full = (8 * cuda.multiprocessors()?, 256);

    let mut rows = with_rig(bench, program, proxies(1), |rig| latency(rig, bench.core(2)))?;
    for (threads, grid, target) in [
        (1, (1, 1), None),
        (1, (1, 32), None),
        (1, (8, 256), None),
        (1, full, Some(250.0)),
        (4, full, Some(800.0)),
        (8, full, None),
    ] {
        let name = format!("8 B puts, {} x {} threads, {threads} proxy threads", grid.0, grid.1);
        let rate = with_rig(bench, program, proxies(threads).direct(false), |rig| rate(rig, grid))?;
        rows.push(Row::new(name, rate, "M/s").target(target.map(Over)));
    }
    rows.push(
        with_rig(bench, program, proxies(1), |rig| {
            large_put(rig, "64 MiB put from device memory", 64)
        })?
        .target(AtLeast(0.9)),
    );
    // A block has one piece in flight, so the two counts tell the blocks' limit from the proxies'.
    for (threads, blocks) in [(4, 64), (4, 128), (8, 64)] {
        let name = format!("the same, staged by {blocks} blocks through {threads} proxy threads");
        let builder = proxies(threads).direct(false);
        let row = with_rig(bench, program, builder, |rig| large_put(rig, &name, blocks))?;
        rows.push(row.target(AtLeast(0.75)));
    }
    rows.extend(with_rig(bench, program, proxies(1).spin(Spin::default()).direct(false), wake)?);
    rows.into_iter().for_each(|row| bench.add(row));
    Ok(())
}
