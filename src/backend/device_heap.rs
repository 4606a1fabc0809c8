//! Checks at start-up that a network can reach a device heap.

use farput_core::{AtomicOp, Transport};

use crate::error::cannot_start;
use crate::settings::Settings;
use crate::{CoreError, Error, HeapKind, Job, Result};

const HOST_HEAP: &str = "FARPUT_HEAP=host";

/// Refuses a device heap on a network that has no atomics. The GPU's atomics are not atomic beside
/// the network's, so the network must execute them all.
pub(super) fn require_atomics(network: &dyn Transport, settings: &Settings) -> Result<()> {
    let has_atomics = network.capabilities().atomics64.contains(AtomicOp::CompareSwap);
    if settings.heap == HeapKind::Device && !has_atomics {
        return Err(cannot_start(format!(
            "a device heap needs a network with atomics of its own, since no CPU can reach the \
             heap to stand in for them: set {HOST_HEAP}"
        )));
    }
    Ok(())
}

/// Adds the remedy to the error with which a caller's transport refuses device memory.
pub(crate) fn explain(error: CoreError) -> Error {
    match error {
        CoreError::Unsupported { .. } | CoreError::NotSymmetric { .. } => cannot_start(format!(
            "the transport cannot reach a device heap ({error}): set {HOST_HEAP}"
        )),
        other => other,
    }
}

/// Ends the job now, and not at its first put, if the caller's transport has attached a device heap
/// that it cannot read.
pub(crate) fn prove(job: Job) -> Result<Job> {
    let (pe, settings) = (job.context(), &job.instance.settings);
    if settings.heap != HeapKind::Device || job.backend().is_some() {
        return Ok(job);
    }
    // SAFETY: the heap lasts as long as the job.
    let first = unsafe { pe.slice_at::<u8>(pe.world().heap().start, 1) }?;
    match pe.within(settings.start_timeout).read(&mut [0], first) {
        Ok(()) => Ok(job),
        Err(error) => {
            job.fail();
            Err(explain(error))
        }
    }
}
