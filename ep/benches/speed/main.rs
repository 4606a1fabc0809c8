//! Times dispatch and combine beside their floors, with PEs that are threads on GPU 0.
//!
//! `cargo bench -p farput-ep [-- CASE...]` runs the cases whose names are given, or all.

mod modes;
mod rank;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use farput::gpu::cuda::{Cuda, Program};
use farput::gpu::{self, Platform};
use farput::{Builder, Topology};
use farput_ep::{Buffer, Options, Shape, Sizes};
use fastrand::Rng;

use rank::Rank;

#[derive(Clone, Copy, Debug)]
struct Case {
    pes: usize,
    tokens: usize,
    hidden: usize,
    top_k: usize,
    experts: usize,
    /// Whether expert `e` is chosen in proportion to `1 / (e + 1)`, so that PE 0 gets the most.
    is_skewed: bool,
    is_normal: bool,
    shrinks: bool,
    topology: Topology,
    bus_bytes_per_us: f64,
}

impl Case {
    fn is_mapped(&self) -> bool {
        self.topology == Topology::REAL
    }

    fn shape(&self) -> Shape {
        Shape { max_tokens: self.tokens.max(128), hidden: self.hidden, experts: self.experts }
    }

    /// The different experts of each of a PE's tokens.
    fn choices(&self, pe: usize) -> Vec<Vec<i64>> {
        let mut random = Rng::with_seed(pe as u64);
        let of_token = |_| {
            let mut chosen = Vec::new();
            while chosen.len() < self.top_k {
                let (experts, share) = (self.experts as f64, random.f64());
                let expert = if self.is_skewed {
                    (experts + 1.0).powf(share) - 1.0
                } else {
                    experts * share
                };
                if !chosen.contains(&(expert as i64)) {
                    chosen.push(expert as i64);
                }
            }
            chosen
        };
        (0..self.tokens).map(of_token).collect()
    }

    fn pes_of(&self, choices: &[i64]) -> Vec<usize> {
        let is_chosen =
            |&pe: &usize| choices.iter().any(|&e| e as usize * self.pes / self.experts == pe);
        (0..self.pes).filter(is_chosen).collect()
    }

    /// How often a token must pass from one PE to another.
    fn crossings(&self) -> usize {
        let others =
            |pe, token: &Vec<i64>| self.pes_of(token).iter().filter(|&&to| to != pe).count();
        (0..self.pes)
            .map(|pe| self.choices(pe).iter().map(|token| others(pe, token)).sum::<usize>())
            .sum()
    }

    fn run(&self, cuda: &Arc<Cuda>, floor: &Program) -> Result<String> {
        let blocks = cuda.multiprocessors()? as usize / self.pes;
        let (sizes, rows) = match self.is_normal {
            true => (Sizes::normal(2 * self.hidden, blocks), self.tokens * (self.pes + 3)),
            false => (
                Sizes::low_latency(self.shape(), self.pes)?,
                self.shape().max_tokens * (self.experts + 3),
            ),
        };
        let mut options = Options::new(sizes);
        (options.shrink, options.timeout) = (self.shrinks, Some(Duration::from_secs(2)));
        let platform: Arc<dyn Platform> = cuda.clone();
        let by_pe =
            Builder::new().topology(self.topology).heap_size(1 << 20).spawn(self.pes, |job| {
                let (world, gpu) = (job.context().team_world(), job.cuda()?);
                cudarc::driver::CudaContext::new(0)?.bind_to_thread()?;
                let arena =
                    gpu::Buffer::zeroed(&platform, rows * self.hidden * 17 / 8 + (32 << 20))?;
                let on_host =
                    if self.is_mapped() { 1 } else { 4 * self.tokens * self.pes * self.hidden };
                let host = gpu.allocate_pinned(on_host)?;
                let (stream, buffer) = (gpu.stream()?, Buffer::new(job, &world, &options)?);
                let rank = Rank {
                    job,
                    case: self,
                    buffer,
                    gpu: gpu.clone(),
                    floor,
                    stream,
                    arena,
                    used: 0.into(),
                    pinned: host.device.expect("the GPU reaches it"),
                };
                let timings =
                    if self.is_normal { modes::normal(&rank) } else { modes::low_latency(&rank) }?;
                job.context().barrier_all()?;
                // SAFETY: all kernels have ended.
                unsafe { gpu.free_pinned(host) };
                anyhow::Ok(timings)
            })?;
        let of_call = |(nth, &(name, ..)): (usize, &modes::Timing)| {
            let slowest = |part: fn(modes::Timing) -> f64| {
                by_pe.iter().map(|timings| part(timings[nth])).fold(f64::NAN, f64::max)
            };
            let (time, floor, bus) = (slowest(|t| t.1), slowest(|t| t.2[0]), slowest(|t| t.2[1]));
            match (floor.is_nan(), bus.is_nan()) {
                (true, _) => format!("{name} {time:.1}"),
                (_, true) => format!("{name} {time:.1} ({floor:.1})"),
                _ => {
                    format!("{name} {time:.1} ({floor:.1}, {:.0}% of the bus)", 100.0 * bus / time)
                }
            }
        };
        Ok(by_pe[0].iter().enumerate().map(of_call).collect::<Vec<_>>().join(", "))
    }
}

fn cases(usual: Case) -> [(&'static str, Case); 13] {
    let normal = Case { tokens: 4096, is_normal: true, ..usual };
    [
        ("low-latency", usual),
        ("one-token", Case { tokens: 1, ..usual }),
        ("normal", normal),
        ("host", Case { topology: Topology::HOST, ..usual }),
        ("host-normal", Case { tokens: 1024, topology: Topology::HOST, ..normal }),
        ("network", Case { topology: Topology::NETWORK, ..usual }),
        ("shrink", Case { shrinks: true, ..usual }),
        ("skewed", Case { is_skewed: true, ..usual }),
        ("skewed-normal", Case { is_skewed: true, ..normal }),
        ("16-tokens", Case { tokens: 16, ..usual }),
        ("512-tokens", Case { tokens: 512, hidden: 4096, experts: 64, top_k: 6, ..usual }),
        ("narrow", Case { hidden: 2048, top_k: 2, experts: 16, ..usual }),
        ("narrow-normal", Case { hidden: 2048, top_k: 2, experts: 16, ..normal }),
    ]
}

fn main() -> Result<()> {
    // With fewer queues than streams, one PE's kernel could queue behind another that waits for it.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let cuda = Cuda::new(0)?;
    let floor = cuda.compile(include_str!("floor.cu"), &[])?;
    let usual = Case {
        pes: 0,
        tokens: 128,
        hidden: 7168,
        top_k: 8,
        experts: 256,
        is_skewed: false,
        is_normal: false,
        shrinks: false,
        topology: Topology::REAL,
        bus_bytes_per_us: rank::bus_speed(&cuda)?,
    };
    let names = cases(usual).map(|case| case.0);
    ensure!(wanted.iter().all(|word| names.contains(&&**word)), "the cases are {names:?}");
    println!(
        "{}, bus {:.1} GB/s; microseconds a call (its floor)",
        cuda.name()?,
        usual.bus_bytes_per_us / 1e3
    );
    for (name, case) in cases(usual) {
        for pes in
            [2, 4, 8].into_iter().filter(|_| wanted.is_empty() || wanted.contains(&name.into()))
        {
            let experts = if pes == 8 { case.experts.min(128) } else { case.experts };
            println!("{name:13} {pes} PEs: {}", Case { pes, experts, ..case }.run(&cuda, &floor)?);
        }
    }
    Ok(())
}
