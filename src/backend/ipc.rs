//! Shared memory between the PEs of one machine, as a job's only backend or beside a network.

use std::ptr::NonNull;
use std::time::Duration;

use farput_backend_ipc::Ipc;
use farput_core::{Bootstrap, Capabilities, Endpoint, Segment, Transport};
use farput_gpu::DeviceHeap;

use super::{Members, Plan, Plugin};
use crate::Result;

pub(super) struct IpcPlugin;

impl Plugin for IpcPlugin {
    type Transport = Local;
    const NAME: &'static str = "ipc";
    const IS_NETWORK: bool = false;

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        if plan.spans_machines() { Err("the job spans machines".into()) } else { Ok(()) }
    }

    fn open(&self, _: &Plan<'_>, members: &mut Members<'_>) -> Result<Local> {
        Ok(Local { host: Ipc::new(), device: members.device_heap.clone() })
    }
}

/// The transport that maps this machine's PEs, and leaves the others to a network.
pub(super) fn beside_network(device_heap: &DeviceHeap) -> Box<dyn Transport> {
    Box::new(Local { host: Ipc::nearby(), device: device_heap.clone() })
}

/// Maps this machine's PEs: their host segments for the CPU, and their device segments for the GPU.
pub(super) struct Local {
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
