//! Device memory beside each kind of transport.

use std::ptr::NonNull;
use std::time::Duration;

use farput_backend_ipc::{Ipc, machine_id};
use farput_core::{AtomicOp, Bootstrap, Capabilities, Endpoint, Segment, Transport};
use farput_gpu::DeviceHeap;

use super::{AnyTransport, Opened};
use crate::settings::Settings;
use crate::{Backend, CoreError, Error, HeapKind, Job, Result};

const HOST_HEAP: &str = "FARPUT_HEAP=host";

impl Opened {
    /// The `ipc` backend.
    pub fn one_machine() -> Self {
        let device_heap = DeviceHeap::unopened(None);
        let main = Box::new(Local { host: Ipc::new(), device: device_heap.clone() });
        Self { backend: Some(Backend::Ipc), main, nearby: None, device_heap }
    }

    /// A network, and beside it shared memory unless that is turned off.
    ///
    /// The GPU's atomics are not atomic beside the network's, so the network executes them all.
    pub fn network(
        backend: Option<Backend>,
        main: Box<dyn AnyTransport>,
        settings: &Settings,
    ) -> Result<Self> {
        let has_atomics = main.capabilities().atomics64.contains(AtomicOp::CompareSwap);
        if settings.heap == HeapKind::Device && !has_atomics {
            return Err(Error::Start(format!(
                "a device heap needs a network with atomics of its own, since no CPU can reach the \
                 heap to stand in for them: set {HOST_HEAP}"
            )));
        }
        let is_shared = cfg!(feature = "ipc") && settings.shared_memory;
        let device_heap = DeviceHeap::unopened(Some(if is_shared { machine_id()? } else { 0 }));
        let local = || Box::new(Local { host: Ipc::nearby(), device: device_heap.clone() }) as _;
        Ok(Self { backend, main, nearby: is_shared.then(local), device_heap })
    }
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

/// Maps this machine's PEs: their host segments for the CPU, and their device segments for the GPU.
struct Local {
    host: Ipc,
    device: DeviceHeap,
}

// SAFETY: both parts vouch for what they attach, and only `Ipc` maps memory for the CPU.
unsafe impl Transport for Local {
    fn capabilities(&self) -> Capabilities {
        self.device.capabilities()
    }

    /// The core reaches host segments by itself.
    fn open(&self) -> farput_core::Result<impl Endpoint + '_> {
        self.device.open()
    }

    unsafe fn attach(
        &self,
        segment: &Segment,
        members: &mut dyn Bootstrap,
    ) -> farput_core::Result<()> {
        // The core has seen that all members give the same kind of memory.
        let on_host = segment.region.host.is_some();
        let part: &dyn Transport = if on_host { &self.host } else { &self.device };
        // SAFETY: the caller's promise is passed on.
        unsafe { part.attach(segment, members) }
    }

    fn detach(&self, segment: &Segment) {
        self.device.detach(segment);
        self.host.detach(segment);
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        self.host.mapped(segment, pe)
    }

    fn expect_deadlines(&self) {
        self.device.expect_deadlines();
    }

    unsafe fn copy_unmapped(
        &self,
        from: (usize, u64),
        to: (usize, u64),
        len: usize,
        limit: Option<Duration>,
    ) -> farput_core::Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.copy_unmapped(from, to, len, limit) }
    }

    unsafe fn reduce_unmapped(
        &self,
        request: &farput_core::UnmappedReduction<'_>,
    ) -> farput_core::Result<bool> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.reduce_unmapped(request) }
    }
}
