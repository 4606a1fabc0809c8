//! Operations on streams and in graphs, launches, and a device heap in other libraries' hands.

mod cases;
mod failure;
mod gpu;
pub mod queue;
pub mod untyped;
mod user;

use std::time::Duration;

use farput::gpu::cuda::Cuda;
use farput::{Builder, RingFormat, StreamKernels};

use crate::{Case, Outcome, Suite};

pub const CASES: &[(&str, Case)] = &[
    ("stream copies", |rig| cases::copies(rig, &[0, 5, 65_536, 65_537, 300_011])),
    ("stream strided", cases::strided_copies),
    ("stream atomics", cases::atomics),
    ("stream waits", cases::waits),
    ("stream collectives", cases::collectives),
    ("stream reductions", cases::reductions),
    ("stream graph", cases::graph),
    ("stream misuse", cases::misuse),
];

/// CPU threads are slow, so they run only one configuration for each kind of path.
const FEW: [&str; 4] =
    ["default", "network, two rings", "device heap", "device heap, network, mapped in pairs"];

/// Adds the cases in the configurations.
pub fn add(suite: &mut Suite, configurations: &[(&str, Builder, usize)]) {
    let native = suite.format == RingFormat::Native;
    let all = !suite.is_on_cpu();
    for (configuration, builder, pes) in configurations {
        let name = |case: &str| format!("{case} [{configuration}]");
        if configuration.starts_with("device heap, network") {
            suite.on_threads(
                &name("stream atomics by the network"),
                builder,
                *pes,
                cases::network_atomics,
            );
        }
        if !all && !FEW.contains(configuration) {
            continue;
        }
        for (case, run) in CASES {
            suite.on_threads(&name(case), builder, *pes, run);
        }
        if native {
            with_cpp(suite, |suite| {
                suite.on_threads(&name("stream from C++"), builder, *pes, user::exercise);
                suite.on_threads(&name("stream from C++, stopped"), builder, 1, user::stopped)
            });
        }
        if ["default", "device heap"].contains(configuration) {
            suite.with_builder(&name("stream dead peer"), builder, failure::dead_peer);
            suite.with_builder(&name("stream dropped peer"), builder, failure::dropped_peer);
            suite.on_threads(&name("stream untyped"), builder, *pes, untyped::calls);
            suite.on_threads(&name("stream stopped"), builder, 1, failure::stopped);
            let short_timeout = builder.clone().timeout(Duration::from_millis(100));
            suite.on_threads(&name("stream timeout"), &short_timeout, 1, cases::timeout);
            // This is more than the largest grid copies in one pass, at 64 KiB a block.
            let (roomy, len) = (builder.clone().heap_size(80 << 20), (17 << 20) + 3);
            suite.gpu_only(|suite| {
                suite.on_threads(&name("stream large copies"), &roomy, 2, move |rig| {
                    cases::copies(rig, &[len])
                })
            });
        }
        if native && *configuration == "device heap" {
            suite.gpu_only(|suite| {
                with_cpp(suite, |suite| {
                    suite.on_threads("resident launch from C++", builder, 2, user::fill_the_gpu)
                });
                suite.on_threads("resident launch", builder, 2, gpu::resident_launch);
                suite.on_threads("heap in cudarc", builder, 2, gpu::heap_in_cudarc);
                suite.on_threads("host atomic on a full GPU", builder, 1, gpu::full_gpu);
            });
        }
    }
}

/// Has a GPU skip `cases` if nvcc has not built their library.
fn with_cpp(suite: &mut Suite, cases: impl FnOnce(&mut Suite)) {
    let is_missing = suite.is_on_gpu() && !user::library().is_ok_and(|path| path.exists());
    let reason = "stream_user.so, from scripts/gpu-bundle, is not beside this program";
    suite.skip_if(is_missing, reason, cases);
}

/// Tries NVRTC on the library's kernels, with no GPU. Returns the size of their code.
pub fn compile() -> Outcome<usize> {
    let parts =
        StreamKernels::compile_parts(|source, part| Cuda::compile_for(90, source, &[part]))?;
    // nvcc compiles the same code for 9.0, which has instructions of its own.
    let rest = [farput::Communicator::SOURCE, farput::gpu::REDUCE_SOURCE].concat();
    Ok(parts.concat().len() + Cuda::compile_for(75, &rest, &[])?.len())
}
