//! The direct path: from a kernel to the device heap of a second PE, beside NVSHMEM.
//!
//! Both libraries run the same kernels on the same GPU, by turns. Every delivered word is checked.

mod sides;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::nvrtc::Ptx;
use farput::gpu::cuda::Cuda;
use farput::{Builder, HeapKind, RingFormat};

use super::report::Target::{AtLeast, AtMost};
use super::{Bench, Row};
use sides::{DriverCopy, Farput, Launch, Nvshmem, Reading, Side};

/// 256 MiB.
const WORDS: u64 = 1 << 25;

const ONE_THREAD: Launch =
    Launch { kernel: "", grid: (1, 1), first: 0, count: 1, repeats: 1, pe: 1 };

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// For `direct`: the program that runs its kernels on NVSHMEM [default: nvshmem-peer, beside this one]
    #[arg(long, value_name = "FILE")]
    nvshmem_peer: Option<PathBuf>,
}

struct Contest<'a> {
    farput: Farput<'a>,
    nvshmem: Option<Nvshmem>,
    rounds: u32,
    /// A grid that fills the GPU.
    full: (u32, u32),
    trials: u64,
    /// What the rows' names end with.
    build: &'static str,
}

/// Runs `launch` once on values that no earlier trial has used, and checks what it delivered.
fn trial(side: &mut dyn Side, launch: Launch, full: (u32, u32), nth: u64) -> Result<Reading> {
    let launch = Launch { first: nth << 32, ..launch };
    side.run(if launch.kernel.contains("add") {
        Launch { kernel: "stream", first: launch.first - 1, ..launch }
    } else {
        Launch { kernel: "fill", grid: full, ..launch }
    })?;
    let reading = side.run(launch)?;
    let checked = side.run(Launch { kernel: "check", grid: full, ..launch });
    checked.with_context(|| format!("after {}", launch.kernel)).and(Ok(reading))
}

/// A figure for farput, for NVSHMEM if it is there, and for the driver's copy if that was asked for.
type Figures = (f64, Option<f64>, Option<f64>);

impl Contest<'_> {
    /// The least that `figure` makes of each side's readings, over interleaved rounds.
    fn least(&mut self, launch: Launch, copy: bool, figure: fn(Reading) -> f64) -> Result<Figures> {
        let mut least = [None::<f64>; 3];
        for _ in 0..self.rounds {
            let mut run = |nth: usize, side: &mut dyn Side, launch: Launch| {
                self.trials += 1;
                let value = figure(trial(side, launch, self.full, self.trials)?);
                least[nth] = Some(least[nth].map_or(value, |least| least.min(value)));
                anyhow::Ok(())
            };
            run(0, &mut self.farput, launch)?;
            self.nvshmem.iter_mut().try_for_each(|nvshmem| run(1, nvshmem, launch))?;
            if copy {
                run(2, &mut DriverCopy(&mut self.farput), Launch { pe: 0, ..launch })?;
            }
        }
        Ok((least[0].context("there is a round")?, least[1], least[2]))
    }

    fn row(&self, name: &str, ours: f64, theirs: Option<f64>, unit: &'static str) -> Row {
        let peer = self.nvshmem.as_ref().map_or("", |nvshmem| &nvshmem.name);
        Row::new(format!("{name}{}", self.build), ours, unit).beside(peer, theirs)
    }

    fn scalars(&mut self, bench: &mut Bench) -> Result<()> {
        let calls = 16384;
        for (name, kernel) in [
            ("put and quiet, 8 B", "p_and_quiet"),
            ("fetch-add, each on the last result", "fetch_add_chain"),
            ("fetch-add, result unused", "fetch_add_unused"),
            ("add", "add"),
        ] {
            let launch = Launch { kernel, count: calls, ..ONE_THREAD };
            let (ours, theirs, _) = self.least(launch, false, |reading| reading.nanoseconds)?;
            let each = |time: f64| time / calls as f64;
            bench.add(self.row(name, each(ours), theirs.map(each), "ns").target(AtMost(1.0)));
        }
        for (grid, count) in [((1, 1), calls), (self.full, WORDS)] {
            let launch = Launch { kernel: "stream", grid, count, ..ONE_THREAD };
            let (ours, theirs, _) = self.least(launch, false, |reading| reading.nanoseconds)?;
            let name = format!("8 B puts, {} x {} threads", grid.0, grid.1);
            let rate = |time: f64| count as f64 / time * 1e3;
            bench.add(self.row(&name, rate(ours), theirs.map(rate), "M/s").target(AtLeast(1.0)));
        }
        Ok(())
    }

    /// The blocks share `bytes` between them.
    fn block_put(&mut self, bench: &mut Bench, blocks: u32, bytes: u64) -> Result<()> {
        let repeats = ((u64::from(blocks) << 23) / bytes).clamp(1, 64);
        let (grid, count) = ((blocks, 1024), bytes / 8);
        let launch = Launch { kernel: "block_put", grid, count, repeats, ..ONE_THREAD };
        let (ours, theirs, copy) = self.least(launch, blocks == 128, |read| read.nanoseconds)?;
        let speed = |time: f64| (bytes * repeats) as f64 / time;
        let (size, unit) =
            if bytes < 1 << 20 { (bytes >> 10, "KiB") } else { (bytes >> 20, "MiB") };
        let name = format!("block put, {size} {unit}, {blocks} x 1024 threads");
        let lead = if blocks < 128 { 1.2 } else { 1.0 };
        bench.add(self.row(&name, speed(ours), theirs.map(speed), "GB/s").target(AtLeast(lead)));
        if let Some(copy) = copy {
            let row = Row::new(name + self.build, speed(ours), "GB/s")
                .beside("cudaMemcpyAsync", speed(copy));
            bench.add(row.target(AtLeast(0.95)));
        }
        Ok(())
    }

    fn registers(&mut self, bench: &mut Bench) -> Result<()> {
        let plain = Launch { kernel: "no_put", ..ONE_THREAD };
        let our_plain = self.farput.run(plain)?.registers;
        let their_plain = self.nvshmem.as_mut().map(|nvshmem| nvshmem.run(plain)).transpose()?;
        for (name, kernel) in [
            ("added by one p", "one_p"),
            ("added by one thread's put", "one_thread_put"),
            ("added by one block's put", "one_block_put"),
        ] {
            let (ours, theirs, _) =
                self.least(Launch { kernel, ..plain }, false, |r| r.registers)?;
            let theirs = theirs.zip(their_plain.as_ref()).map(|(all, plain)| all - plain.registers);
            bench.add(self.row(name, ours - our_plain, theirs, "registers").target(AtMost(0.99)));
        }
        Ok(())
    }

    fn run(&mut self, bench: &mut Bench) -> Result<()> {
        self.scalars(bench)?;
        for blocks in [1, 16, 128] {
            (12..=28).step_by(2).try_for_each(|log| self.block_put(bench, blocks, 1 << log))?;
        }
        self.registers(bench)
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if super::gpu::open(bench).is_none() {
        return Ok(());
    }
    let (options, gpu) = (bench.direct.clone(), CudaContext::new(0)?);
    let (major, minor) = gpu.compute_capability()?;
    let mut builds = Vec::new();
    for (name, flags) in [("", &[][..]), (", direct only", &["-DFARPUT_DIRECT_ONLY"])] {
        let image =
            Cuda::compile_for((10 * major + minor) as u32, include_str!("direct.cu"), flags)?;
        builds.push((name, gpu.load_module(Ptx::from_binary(image))?));
    }
    let beside_us = std::env::current_exe()?.with_file_name("nvshmem-peer");
    let peer = options.nvshmem_peer.unwrap_or(beside_us);
    let full = (8 * gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32, 256);

    let builder = Builder::new().heap(HeapKind::Device).heap_size(16 * WORDS as usize).gpu(0);
    let builder = builder.ring_format(RingFormat::Native).timeout(Duration::from_secs(10));
    let mut benches = builder.spawn(2, |job| {
        let (pe, mut bench) = (job.context().within(None), bench.clone());
        let words = pe.alloc::<u64>(2 * WORDS as usize)?;
        if pe.pe() == 0 {
            let (device, module, stream) = (job.device()?, builds[0].1.clone(), gpu.new_stream()?);
            let farput = Farput { words: device.address(&words)?, device, module, stream };
            let nvshmem = Nvshmem::start(&peer)
                .inspect_err(|error| bench.skip(format!("NVSHMEM's figures: {error:#}")))
                .ok();
            let rounds = if bench.quick { 1 } else { 7 };
            let mut contest = Contest { farput, nvshmem, rounds, full, trials: 0, build: "" };
            for build in &builds {
                (contest.build, contest.farput.module) = build.clone();
                contest.run(&mut bench)?;
            }
        }
        pe.barrier_all()?;
        anyhow::Ok(bench)
    })?;
    *bench = benches.swap_remove(0);
    Ok(())
}
