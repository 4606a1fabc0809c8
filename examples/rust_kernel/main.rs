//! Runs the kernels in `kernels/`, which are written in Rust.
//!
//! ```text
//! rust_kernel KERNELS.ptx          on a GPU, with each kind of heap, and timed beside C++
//! rust_kernel KERNELS.ptx sm_90    only links them for that GPU, and needs none
//! rust_kernel KERNELS.so           on CPU threads, from a build for the host
//! ```
//!
//! docs/rust-kernels.md says how to build both files.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use farput::gpu::cuda::{Cuda, Program};
use farput::gpu::{Cpu, Platform};
use farput::{Builder, Device, HeapKind, Job};
use libloading::Library;

const PES: usize = 2;

/// `ping` as it is written in C++.
const PING_IN_CPP: &str = r#"
#include <farput/device.hpp>
extern "C" __global__ void ping(farput::Context pe, unsigned long long* words, int*, float*) {
    for (unsigned long long number = 1; number <= 1000; ++number) {
        pe.p(words, number, (pe.pe() + 1) % pe.size());
        pe.quiet();
    }
}"#;

enum Kernels<'a> {
    OnGpu(Program),
    OnCpu(&'a Library),
}

#[repr(C)]
struct Handle([u64; 32]);

impl Kernels<'_> {
    /// Runs a kernel with one thread on every PE, and gives the time that it took.
    fn run(
        &self,
        job: &Job,
        device: &Device<'_>,
        name: &str,
        arrays: [u64; 3],
    ) -> Result<Duration> {
        if let Self::OnGpu(program) = self {
            program.prepare(name)?;
        }
        job.context().barrier_all()?;
        let (handle, start) = (device.handle().to_words(), Instant::now());
        // SAFETY: every kernel here takes a context and these three arrays.
        unsafe {
            match self {
                Self::OnGpu(program) => program.run(
                    &std::ffi::CString::new(name)?,
                    (1, 1),
                    &[&handle[..], &arrays].concat(),
                )?,
                Self::OnCpu(library) => {
                    let kernel =
                        library.get::<extern "C" fn(Handle, u64, u64, u64)>(name.as_bytes())?;
                    kernel(Handle(handle), arrays[0], arrays[1], arrays[2]);
                }
            }
        }
        let time = start.elapsed();
        device.quiet()?;
        job.context().barrier_all()?;
        Ok(time)
    }
}

/// Returns the times of `ping` with each of `kernels`.
fn run(job: &Job, device: &Device<'_>, kernels: &[Kernels<'_>]) -> Result<Vec<Duration>> {
    let pe = job.context();
    let (words, halves, sum) =
        (pe.alloc_zeroed::<u64>(8)?, pe.alloc_zeroed::<i32>(3)?, pe.alloc_zeroed::<f32>(1)?);
    let arrays = [device.address(&words)?, device.address(&halves)?, device.address(&sum)?];
    kernels[0].run(job, device, "exchange", arrays)?;

    let (me, mut found) = (pe.pe() as u64, ([0; 8], [0; 3], pe.g(sum.at(0), 0)?));
    pe.read(&mut found.0, &words)?;
    pe.read(&mut found.1, &halves)?;
    let expected = ([1, 10, 21 - me, 30, 60 + me, 10, 30, 11], [-1, 1057, 1113], 0.5 * PES as f32);
    ensure!(found == expected, "PE {me} has {found:?}, not {expected:?}");

    // The first run warms up.
    let best = |kernels: &Kernels<'_>| {
        let times = (0..3).map(|_| kernels.run(job, device, "ping", arrays));
        Ok(times.collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or_default())
    };
    let times = kernels.iter().map(best).collect::<Result<_>>()?;
    ensure!(pe.g(words.at(0), pe.pe())? == 1000, "the last ping has not arrived");
    Ok(times)
}

fn main() -> Result<()> {
    let (file, target) = (std::env::args().nth(1), std::env::args().nth(2));
    let file = file.context("usage: rust_kernel KERNELS.ptx [sm_NN], or rust_kernel KERNELS.so")?;
    let builder = Builder::new().heap_size(1 << 20).timeout(Duration::from_secs(60));
    if file.ends_with(".so") {
        // SAFETY: the library is the kernels' build, which has no initialiser of its own.
        let library = unsafe { Library::new(&file) }?;
        for direct in [false, true] {
            builder.clone().direct(direct).spawn(PES, |job| {
                let device = job.device_on(&(Arc::new(Cpu) as Arc<dyn Platform>))?;
                run(job, &device, &[Kernels::OnCpu(&library)])
            })?;
        }
        println!("verified by CPU threads, with and without the direct path");
        return Ok(());
    }
    let ptx = std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    if let Some(target) = target {
        let image = Cuda::link_for(target.trim_start_matches("sm_").parse()?, &ptx, &[])?;
        println!("linked {} bytes for {target}", image.len());
        return Ok(());
    }
    for heap in [HeapKind::Host, HeapKind::Device] {
        // On the host heap, all goes through the proxy.
        let times =
            builder.clone().heap(heap).direct(heap == HeapKind::Device).spawn(PES, |job| {
                let (cuda, device) = (job.cuda()?, job.device()?);
                let options = device.compiler_options();
                let programs = [cuda.link(&ptx, options)?, cuda.compile(PING_IN_CPP, options)?];
                run(job, &device, &programs.map(Kernels::OnGpu))
            })?;
        let [rust, cpp] = [0, 1].map(|nth| times[0][nth].as_secs_f64() * 1e3);
        println!(
            "verified by kernels on the {heap:?} heap: p and quiet take {rust:.2} µs, and {cpp:.2} in C++"
        );
    }
    Ok(())
}
