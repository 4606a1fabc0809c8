//! Checks at start-up that a network can reach a device heap.

use farput_core::{AtomicOp, Transport};

use crate::error::cannot_start;
use crate::settings::Settings;
use crate::{CoreError, Error, HeapKind, Result};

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
