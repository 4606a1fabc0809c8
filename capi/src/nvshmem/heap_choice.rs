//! Where the heap lies: in device memory if every GPU maps every other and has atomics on it.
//!
//! That depends on the GPUs, which a program may choose only after its PEs have met. So they meet in a
//! job with a host heap, and move to a second job if a device heap will do.

use farput::{Backend, HeapKind, Job, Result};

use super::{all_agree, environment, gather, join};
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;

/// Whether this PE's GPU has native atomics on the memory of every other PE's.
fn has_peer_atomics(job: &Job) -> Result<bool> {
    let (context, gpu) = (job.context(), job.gpu()?);
    let all = gather(context, &context.team_world(), gpu.id()?)?;
    Ok(all.into_iter().all(|other| gpu.link_to(other).atomics))
}

/// A job of the same PEs as `met` with a device heap, or `None` if they should stay on the host's.
/// All PEs call it together. `gpu` is this one's, unless the CPU stands in.
pub(super) fn device_job(call: Call, met: &SharedJob, gpu: Option<usize>) -> Result<Option<Job>> {
    let asked = environment::heap_kind(call);
    let is_able = met.backend() == Some(Backend::Ipc) && has_peer_atomics(met)?;
    if !all_agree(met.context(), asked.map_or(is_able, |kind| kind == HeapKind::Device))? {
        return Ok(None);
    }
    let builder = environment::builder(call, HeapKind::Device);
    let builder = gpu.into_iter().fold(builder, |builder, gpu| builder.gpu(gpu));
    // Only trying shows whether the GPUs can map each other's memory.
    match join::through_job(&builder, met.clone()) {
        Err(error) if asked.is_some() => Err(error),
        started => Ok(all_agree(met.context(), started.is_ok())?.then(|| started.ok()).flatten()),
    }
}
