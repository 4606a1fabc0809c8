//! The direct path: from a kernel to the device heap of a second PE, beside NVSHMEM.
//!
//! Both libraries run the same kernels on the same GPU, by turns. Every delivered word is checked.

mod barriers;
mod sides;

use std::time::Duration;

use anyhow::{Context as _, Result};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::nvrtc::Ptx;
use farput::gpu::cuda::Cuda;
use farput::{Builder, HeapKind, RingFormat};

use super::Bench;
use super::report::Row;
use super::report::Target::{AtLeast, AtMost};
use sides::{DriverCopy, Farput, Launch, Nvshmem, ONE_THREAD, Reading, Side, WORDS};

struct Comparison<'a> {
    farput: Farput<'a>,
    nvshmem: Option<Nvshmem>,
    rounds: u32,
    /// A grid that fills the GPU.
    full: (u32, u32),
    trials: u64,
    /// The suffix of each row's name.
    build: &'static str,
}

/// Runs `launch` once on values that no earlier trial has used, and checks what it delivered.
fn trial(side: &mut dyn Side, launch: Launch, full: (u32, u32), nth: u64) -> Result<Reading> {
    let launch = Launch { first: nth << 32, ..launch };
    let helper = |kernel| Launch { kernel, grid: full, ..launch };
    let (before, after) = match launch.kernel {
        name if name.contains("add") => {
            (Launch { kernel: "stream", first: launch.first - 1, ..launch }, "check")
        }
        name if name.contains("get") => (helper("stream"), "check_source"),
        name if name.contains("wait") => (helper("fill"), "check_source"),
        _ => (helper("fill"), "check"),
    };
    side.run(before)?;
    let reading = side.run(launch)?;
    side.run(helper(after)).with_context(|| format!("after {}", launch.kernel)).and(Ok(reading))
}

/// A figure for farput, for NVSHMEM if it is there, and for the driver's copy if that was asked for.
type Figures = (f64, Option<f64>, Option<f64>);

impl Comparison<'_> {
    /// Runs the libraries in alternating rounds, and gives the smallest `figure` of each.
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
            bench.add(self.row(name, each(ours), theirs.map(each), "ns").target(AtMost(1.05)));
        }
        for (grid, count, lead) in [((1, 1), calls, 1.2), (self.full, WORDS, 1.0)] {
            let launch = Launch { kernel: "stream", grid, count, ..ONE_THREAD };
            let (ours, theirs, _) = self.least(launch, false, |reading| reading.nanoseconds)?;
            let name = format!("8 B puts, {} x {} threads", grid.0, grid.1);
            let rate = |time: f64| count as f64 / time * 1e3;
            bench.add(self.row(&name, rate(ours), theirs.map(rate), "M/s").target(AtLeast(lead)));
        }
        Ok(())
    }

    /// Every other kind of call, once.
    fn others(&mut self, bench: &mut Bench) -> Result<()> {
        let repeats = 1024;
        for (name, kernel, threads, words) in [
            ("g", "gets_of_one", 1, 1),
            ("put and fence, 8 B", "p_and_fence", 1, 1),
            ("signal", "signals", 1, 1),
            ("thread's put, 8 B", "thread_put", 1, 1),
            ("thread's put, 256 B", "thread_put", 1, 32),
            ("warp's put, 520 B", "warp_put", 32, 65),
            ("warp's put, 1 KiB", "warp_put", 32, 128),
            ("warp's put, 16 KiB", "warp_put", 32, 2048),
            ("block's two strided puts, 8 KiB", "block_iput", 256, 1024),
            ("block's put with signal, 4 KiB", "block_put_signal", 256, 512),
            ("wait for a ready word", "waits", 1, 1),
            ("wait for all of 32", "waits_for_all", 1, 32),
            ("wait for any of 32", "waits_for_any", 1, 32),
        ] {
            let (grid, count) = ((1, threads), repeats * words);
            let launch = Launch { kernel, grid, count, repeats, ..ONE_THREAD };
            let (ours, theirs, _) = self.least(launch, false, |reading| reading.nanoseconds)?;
            let each = |time: f64| time / repeats as f64;
            bench.add(self.row(name, each(ours), theirs.map(each), "ns"));
        }
        Ok(())
    }

    /// The blocks share `bytes` between them.
    fn block_copy(&mut self, bench: &mut Bench, gets: bool, blocks: u32, bytes: u64) -> Result<()> {
        let repeats = ((u64::from(blocks) << 23) / bytes).clamp(1, 64);
        let (kernel, what, repeats, count) = if gets {
            let repeats = repeats.min(8 * WORDS / bytes);
            ("block_get", "get", repeats, bytes / 8 * repeats)
        } else {
            ("block_put", "put", repeats, bytes / 8)
        };
        let launch = Launch { kernel, grid: (blocks, 1024), count, repeats, ..ONE_THREAD };
        let beside_copy = blocks == 128 && !gets;
        let (ours, theirs, copy) = self.least(launch, beside_copy, |read| read.nanoseconds)?;
        let speed = |time: f64| (bytes * repeats) as f64 / time;
        let (size, unit) =
            if bytes < 1 << 20 { (bytes >> 10, "KiB") } else { (bytes >> 20, "MiB") };
        let name = format!("block {what}, {size} {unit}, {blocks} x 1024 threads");
        let lead = if (blocks, bytes) == (16, 8 * WORDS) { 1.5 } else { 0.95 };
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
            bench.add(self.row(name, ours - our_plain, theirs, "registers").target(AtMost(1.0)));
        }
        let barrier = Launch { kernel: "one_barrier", grid: (0, 1), ..ONE_THREAD };
        let ours = self.farput.run(barrier)?.registers;
        let theirs = self.nvshmem.as_mut().map(|nvshmem| nvshmem.run(barrier)).transpose()?;
        let row = self.row("with one barrier", ours, theirs.map(|all| all.registers), "registers");
        bench.add(row.target(AtMost(1.0)));
        Ok(())
    }

    fn run(&mut self, bench: &mut Bench) -> Result<()> {
        self.scalars(bench)?;
        for gets in [false, true] {
            for blocks in [1, 16, 128] {
                let mut sizes = (12..=28).step_by(2).map(|log| 1 << log);
                sizes.try_for_each(|bytes| self.block_copy(bench, gets, blocks, bytes))?;
            }
        }
        self.others(bench)?;
        self.registers(bench)
    }
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if super::gpu::open(bench).is_none() {
        return Ok(());
    }
    let gpu = CudaContext::new(0)?;
    let (major, minor) = gpu.compute_capability()?;
    let mut builds = Vec::new();
    for (name, flags) in [("", &[][..]), (", direct only", &["-DFARPUT_DIRECT_ONLY"])] {
        let image =
            Cuda::compile_for((10 * major + minor) as u32, include_str!("direct.cu"), flags)?;
        builds.push((name, gpu.load_module(Ptx::from_binary(image))?));
    }
    let beside_us = std::env::current_exe()?.with_file_name("nvshmem-peer");
    let peer = bench.nvshmem_peer.clone().unwrap_or(beside_us);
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
            let mut comparison = Comparison { farput, nvshmem, rounds, full, trials: 0, build: "" };
            comparison.run(&mut bench)?;
            (comparison.build, comparison.farput.module) = builds[1].clone();
            comparison.scalars(&mut bench)?;
            comparison.registers(&mut bench)?;
        }
        pe.barrier_all()?;
        anyhow::Ok(bench)
    })?;
    *bench = benches.swap_remove(0);
    [2, 4, 8].into_iter().try_for_each(|pes| barriers::run(bench, &gpu, &builds[0].1, pes))
}
