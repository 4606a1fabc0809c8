//! Kernels that go wrong. Each must be reported, and none may hang the host.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farput::gpu::Buffer;
use farput::nvshmem::Options;
use farput::{Builder, Compare, HeapKind, Job, Symmetric, ThreadSeat};

use crate::{Rig, USAGE, Verdicts, report};

/// Runs `kernel` on PE 0 of two, and checks its error and whether it still runs. PE 1 fails if it
/// is sent a 1. Then `finish` gets the verdict, while both PEs still hold their modules.
fn run_faulty<T: Send>(
    builder: &Builder,
    image: &[u8],
    (kernel, message, stuck): (&str, &str, bool),
    finish: impl Fn(Result<()>) -> T + Sync,
) -> Result<T> {
    let options = crate::options(false, kernel != "refused_atomic");
    let on_first = |rig: &Rig<'_>, data: &Symmetric<'_, u64>| {
        let scratch = Buffer::zeroed(&rig.job.gpu()?, 2)?;
        let outcome = rig.run(kernel, (1, 64), (&scratch, data), 0);
        let (said, is_stuck) = (format!("{outcome:?}"), rig.nvshmem.is_stuck());
        let right = said.contains(message) && is_stuck == stuck;
        let wrong = || anyhow::anyhow!("it gave {said}, and stuck is {is_stuck}");
        anyhow::Ok(finish(right.then_some(()).ok_or_else(wrong)))
    };
    let run = |seat: ThreadSeat| {
        let job = builder.clone().heap_size(32 << 20).start_in_seat(seat)?;
        let (pe, rig) = (job.context().within(None), Rig::new(&job, image, options)?);
        let data = pe.alloc_zeroed::<u64>(1)?;
        if pe.pe() == 0 {
            let finished = on_first(&rig, &data);
            // This ends PE 1's wait, unless it has failed.
            let _ = pe.p(data.at(0), 2, 1);
            return finished.map(Some);
        }
        if pe.wait_until(data.at(0), Compare::Ne, 0)? == 1 {
            // Freeing would wait for PE 0's kernel, which waits to hear of this.
            std::mem::forget(rig);
            job.fail();
        }
        anyhow::Ok(None)
    };
    std::thread::scope(|scope| {
        let pes = Vec::from_iter(ThreadSeat::group(2).into_iter().map(|s| scope.spawn(|| run(s))));
        let ends = pes.into_iter().map(|pe| pe.join().expect("a PE panicked"));
        Ok(ends.collect::<Result<Vec<_>>>()?.swap_remove(0).expect("PE 0 gives the verdict"))
    })
}

/// Safe code compiles a module that passes for an attachable one, and whose kernel would fault.
fn unprepared_module(job: &Job) -> Result<()> {
    const IMPOSTOR: &str = r#"extern "C" {
        __device__ unsigned long long farput_nvshmem_needs[] = {2, 3, 4, 5, 8, 8, 8, 8};
        __device__ int nvshmemi_device_lib_version_d[] = {3, 4, 5};
        __device__ long long nvshmemi_device_state_d;
        struct Resources { long long words[21]; };
        __global__ void farput_nvshmem_describe(Resources) { __trap(); }
    }"#;
    let program = job.cuda()?.compile(IMPOSTOR, &[])?;
    let said = format!("{:?}", job.nvshmem(program, Options::default()).map(drop));
    ensure!(said.contains("-include farput/nvshmem.cuh"), "it gave {said}");
    Ok(())
}

/// The faults after which the process can use the GPU again.
pub fn survivable(builder: &Builder, image: &[u8]) -> Verdicts {
    let cases = [
        ("wrong_pe", "there is no PE 65535", false),
        ("wrong_buffer", "not memory that the proxy was given", false),
        ("dead_peer", "PE 1 has failed", false),
        ("timeout_record", "after 10s waiting for any PE to change the variable", false),
    ];
    let run = |case: (&str, _, _)| {
        (case.0.into(), run_faulty(builder, image, case, |verdict| verdict).and_then(|inner| inner))
    };
    let unprepared = ("unprepared module".into(), builder.spawn(1, unprepared_module).map(drop));
    cases.into_iter().map(run).chain([unprepared]).collect()
}

/// A fault that only the end of the process clears up. It ends the process.
pub fn fatal(builder: &Builder, image: &[u8], kernel: &str) -> Result<bool> {
    let (builder, message, stuck) = match kernel {
        "global_exit" => (builder.clone(), "global_exit(42)", true),
        "endless_wait" => (builder.clone().timeout(Duration::from_secs(2)), "kernels to end", true),
        // NVSHMEM's own assertion, since the peer is not mapped.
        "strided" => (builder.clone(), "a kernel failed with CUDA error 710", false),
        "refused_atomic" => (builder.clone().heap(HeapKind::Device), "lack peer atomics", false),
        _ => bail!(USAGE),
    };
    run_faulty(&builder, image, (kernel, message, stuck), |verdict| {
        std::process::exit((!report(&vec![(kernel.into(), verdict)], true)).into())
    })
}
