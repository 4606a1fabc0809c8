//! Operations on streams and in graphs, launches, and a device heap in other libraries' hands.

mod cases;
mod failure;
mod gpu;
pub mod queue;
mod user;

use std::time::Duration;

use farput::gpu::cuda::Cuda;
use farput::{Builder, RingFormat, StreamKernels};

use crate::form::Form;
use crate::{Case, Outcome, Suite};

pub const CASES: &[(&str, Case)] = &[
    ("stream copies", |bench| cases::copies(bench, &[0, 5, 65_536, 65_537, 300_011])),
    ("stream strided", cases::strided_copies),
    ("stream atomics", cases::atomics),
    ("stream waits", cases::waits),
    ("stream collectives", cases::collectives),
    ("stream reductions", cases::reductions),
    ("stream graph", cases::graph),
    ("stream misuse", cases::misuse),
];

/// One of each kind of path, which is all that CPU threads have time for.
const FEW: [&str; 4] =
    ["default", "network, two rings", "device heap", "device heap, network, mapped in pairs"];

/// Runs the cases in the configurations.
pub fn run(suite: &mut Suite, configurations: &[(&str, Builder, usize)]) {
    let native = suite.format == RingFormat::Native;
    let all = !matches!(suite.form, Ok(Form::Cpu(_)));
    for (configuration, builder, pes) in configurations {
        let name = |case: &str| format!("{case} [{configuration}]");
        if configuration.starts_with("device heap, network") {
            suite.on_threads(
                &name("stream atomics by the network"),
                false,
                builder,
                *pes,
                cases::network_atomics,
            );
        }
        if !all && !FEW.contains(configuration) {
            continue;
        }
        for (case, run) in CASES {
            suite.on_threads(&name(case), false, builder, *pes, run);
        }
        if native {
            with_cpp(suite, |suite| {
                suite.on_threads(&name("stream from C++"), false, builder, *pes, user::exercise);
                suite.on_threads(
                    &name("stream from C++, stopped"),
                    false,
                    builder,
                    1,
                    user::stopped,
                )
            });
        }
        if ["default", "device heap"].contains(configuration) {
            suite.case(&name("stream dead peer"), false, |form| failure::dead_peer(builder, form));
            suite.case(&name("stream dropped peer"), false, |form| {
                failure::dropped_peer(builder, form)
            });
            suite.on_threads(&name("stream stopped"), false, builder, 1, failure::stopped);
            let hasty = builder.clone().timeout(Duration::from_millis(100));
            suite.on_threads(&name("stream timeout"), false, &hasty, 1, cases::timeout);
            // More than the most blocks take at 64 KiB each.
            let (roomy, len) = (builder.clone().heap_size(80 << 20), (17 << 20) + 3);
            suite.on_threads(&name("stream large copies"), true, &roomy, 2, |bench| {
                cases::copies(bench, &[len])
            });
        }
        if native && *configuration == "device heap" {
            with_cpp(suite, |suite| {
                suite.on_threads("resident launch from C++", true, builder, 2, user::fill_the_gpu)
            });
            suite.on_threads("resident launch", true, builder, 2, gpu::resident_launch);
            suite.on_threads("heap in cudarc", true, builder, 2, gpu::heap_in_cudarc);
            suite.on_threads("host atomic on a full GPU", true, builder, 1, gpu::full_gpu);
        }
    }
}

/// Has a GPU skip `cases` if nvcc has not built their library.
fn with_cpp(suite: &mut Suite, cases: impl FnOnce(&mut Suite)) {
    if !matches!(suite.form, Ok(Form::Gpu(..))) || user::library().is_ok_and(|path| path.exists()) {
        return cases(suite);
    }
    let missing = Err("stream_user.so, from scripts/gpu-bundle, is not beside this program".into());
    let form = std::mem::replace(&mut suite.form, missing);
    cases(suite);
    suite.form = form;
}

/// Tries NVRTC on the library's kernels, with no GPU. Returns the size of their code.
pub fn compile() -> Outcome<usize> {
    let parts =
        StreamKernels::compile_parts(|source, part| Cuda::compile_for(90, source, &[part]))?;
    // nvcc compiles the same code for 9.0, which has instructions of its own.
    let rest = [farput::Communicator::SOURCE, farput::gpu::REDUCE_SOURCE].concat();
    Ok(parts.concat().len() + Cuda::compile_for(75, &rest, &[])?.len())
}
