//! A device heap beside a network transport.

use std::ptr::NonNull;
use std::sync::Arc;

use farput_backend_ipc::{Ipc, machine_id};
use farput_core::{AtomicOp, Bootstrap, Capabilities, Endpoint, Segment, Transport};
use farput_gpu::{DeviceHeap, Platform};

use super::Opened;
use crate::{CoreError, Error, HeapKind, Job, Result};

const HOST_HEAP: &str = "FARPUT_HEAP=host";

/// Adds to a network what a device heap needs, or refuses it.
///
/// The GPU's atomics are not atomic beside the network's, so the network executes them all.
pub(super) fn beside(network: Opened, platform: Arc<dyn Platform>) -> Result<Opened> {
    if !network.main.capabilities().atomics64.contains(AtomicOp::CompareSwap) {
        return Err(Error::Start(format!(
            "a device heap needs a network with atomics of its own, since no CPU can reach the \
             heap to stand in for them: set {HOST_HEAP}"
        )));
    }
    if network.nearby.is_none() {
        return Ok(network);
    }
    let heap = DeviceHeap::nearby(platform, machine_id()?);
    let nearby = Box::new(Nearby { host: Ipc::nearby(), device: heap.clone() });
    Ok(Opened { nearby: Some(nearby), device_heap: Some(heap), ..network })
}

/// Makes the refusal of a transport that is not farput's name the host heap.
pub(crate) fn explain(error: CoreError) -> Error {
    match error {
        CoreError::Unsupported { .. } | CoreError::NotSymmetric { .. } => Error::Start(format!(
            "the transport cannot reach a device heap ({error}): set {HOST_HEAP}"
        )),
        other => other.into(),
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

/// Maps this machine's PEs: their host segments for the CPU, and their heaps for the GPU.
struct Nearby {
    host: Ipc,
    device: DeviceHeap,
}

// SAFETY: both parts vouch for what they attach, and only `Ipc` maps memory for the CPU.
unsafe impl Transport for Nearby {
    fn capabilities(&self) -> Capabilities {
        self.host.capabilities()
    }

    fn open(&self) -> farput_core::Result<impl Endpoint + '_> {
        self.host.open()
    }

    unsafe fn attach(
        &self,
        segment: &Segment,
        members: &mut dyn Bootstrap,
    ) -> farput_core::Result<()> {
        // Both are called whatever the first says, since other members gather in both.
        // SAFETY: the caller's promise is passed on.
        let (host, device) =
            unsafe { (self.host.attach(segment, members), self.device.attach(segment, members)) };
        host.and(device).inspect_err(|_| self.detach(segment))
    }

    fn detach(&self, segment: &Segment) {
        self.device.detach(segment);
        self.host.detach(segment);
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        self.host.mapped(segment, pe)
    }
}
