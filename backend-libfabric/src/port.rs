//! A port: attached segments, and the lanes that carry the operations on them.
//!
//! Closing a registration does not stop a provider that is halfway through an incoming write. Only
//! closing the endpoint does. So each segment that can be detached alone has a port of its own.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use farput_core::{Result, Segment};

use crate::Gpu;
use crate::lane::Lane;
use crate::raw::{Domain, Name, Registration};

/// The lane that receives all that peers send. It also sends what is staged.
pub(crate) const MAIN: usize = 0;

/// The lane whose operations use the caller's buffers in place. libfabric cannot cancel them, so this
/// lane is closed when a buffer is needed back, and opened again on demand.
pub(crate) const IN_PLACE: usize = 1;

/// For providers that need one, PE `n` has the lane at this index plus `n`.
pub(crate) const PER_PEER: usize = 2;

/// How to reach one PE's part of a segment.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Target {
    pub(crate) name: Name,
    pub(crate) base: u64,
    pub(crate) key: u64,
    /// 1, or 0 for a PE that does not have the segment.
    pub(crate) is_attached: u64,
}

#[derive(Debug)]
pub(crate) struct Attached {
    pub(crate) segment: Segment,
    /// One for each PE of the job, once the members have exchanged them.
    pub(crate) targets: Vec<Target>,
    registration: Registration,
}

impl Attached {
    /// The descriptor for a local buffer, if that lies in this segment.
    pub(crate) fn descriptor_of(&self, buffer: NonNull<u8>, len: usize) -> Option<*mut c_void> {
        let region = &self.segment.region;
        let skipped = buffer.addr().get().checked_sub(region.host?.addr().get())?;
        (skipped + len <= region.len).then(|| self.registration.descriptor())
    }
}

#[derive(Debug)]
pub(crate) struct Port {
    // The registrations are dropped before the endpoint that they are bound to.
    pub(crate) segments: Vec<Attached>,
    /// All but the main lane are opened on first use.
    pub(crate) lanes: Vec<Option<Box<Lane>>>,
}

impl Port {
    pub(crate) fn open(domain: &Rc<Domain>, pes: usize) -> Result<Self> {
        let main = Some(Box::new(Lane::open(domain, pes, false)?));
        Ok(Self { segments: Vec::new(), lanes: vec![main, None] })
    }

    pub(crate) fn main(&self) -> &Lane {
        self.lanes[MAIN].as_ref().expect("the main lane is never closed")
    }

    /// Lets peers reach a segment, and returns what they need for that.
    ///
    /// # Safety
    ///
    /// The segment's memory stays valid, and is not behind a reference, until the port is dropped.
    pub(crate) unsafe fn add(&mut self, segment: &Segment, gpu: Option<Gpu>) -> Result<Target> {
        let endpoint = &self.main().endpoint;
        // SAFETY: the caller's promise is passed on.
        let registration = unsafe { endpoint.register(&segment.region, true, gpu) }?;
        let (base, key) = (registration.base(), registration.key());
        let target = Target { name: endpoint.name()?, base, key, is_attached: 1 };
        self.segments.push(Attached { segment: *segment, targets: Vec::new(), registration });
        Ok(target)
    }

    /// Whether an in-place operation can be started now.
    pub(crate) fn can_work_in_place(&self) -> bool {
        self.main().endpoint.closing_frees_buffers
            && self.lanes[IN_PLACE].as_ref().is_none_or(|lane| !lane.is_closing)
    }
}

/// The descriptor of a buffer that needs no registration.
pub(crate) const NO_DESCRIPTOR: *mut c_void = ptr::null_mut();
