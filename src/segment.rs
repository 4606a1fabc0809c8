//! Symmetric memory that a team adds after start-up.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::PoisonError;

use farput_core::{Allocator, Attachment, Element, Region, Segment, Slice, Team};
use farput_gpu::{Buffer, fail_together};

use crate::device::Area;
use crate::{HeapKind, Job, Result};

/// A team's own piece of symmetric memory. See [`Job::add_segment`].
///
/// Removing it is collective, so dropping the handle does not: it stays until the job ends.
#[derive(Debug)]
pub struct TeamSegment<'t> {
    job: &'t Job,
    team: &'t Team<'t>,
    attachment: Attachment<'t>,
    /// The caller's pages, if it was made from them.
    adopted: Option<Pages>,
}

/// Memory of the caller's that has been made symmetric.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pages(NonNull<[u8]>);

// SAFETY: the address is used only to remove the segment, which takes the handle by value.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Job {
    /// Adds `len` bytes of zeroed symmetric host memory among a team. All its members call this.
    pub fn add_segment<'t>(&'t self, team: &'t Team<'t>, len: usize) -> Result<TeamSegment<'t>> {
        let memory = &self.instance.memory().host;
        let layout = Layout::from_size_align(len, 64)
            .or(Err(farput_core::Error::os("allocating a segment", libc::ENOMEM)));
        let region = layout.and_then(|layout| memory.allocate(layout)).and_then(|region| {
            // SAFETY: the region is new, and this is all of it.
            let committed = unsafe { memory.commit(&region, 0, len) };
            committed.map(|()| region).inspect_err(|_| memory.retire(&region))
        });
        self.attach(team, region, None, |area| area)
    }

    /// The same in memory of this `kind`, which need not be the heap's.
    pub fn add_segment_in<'t>(
        &'t self,
        kind: HeapKind,
        team: &'t Team<'t>,
        len: usize,
    ) -> Result<TeamSegment<'t>> {
        match kind {
            HeapKind::Host => self.add_segment(team, len),
            HeapKind::Device => self.attach(team, self.allocate_on_device(len), None, |area| area),
        }
    }

    /// Allocates device memory that lasts until [`release`](Self::release) or the end of the job.
    pub(crate) fn allocate_on_device(&self, len: usize) -> farput_core::Result<Region> {
        let platform = self.gpu_for_program().platform()?;
        self.instance.device_heap.use_platform(&platform);
        let buffer = Buffer::zeroed(&platform, len)?;
        let region = Region::on_device(buffer.address(), len);
        self.instance
            .memory()
            .device_segments
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(buffer);
        Ok(region)
    }

    /// Makes memory that the caller owns symmetric among a team. All its members call this, each
    /// with the same number of whole pages, which keep their address and contents.
    ///
    /// # Safety
    ///
    /// `memory` is ordinary private memory, valid for reads and writes. Until the segment is
    /// removed, or all its members have ended, it stays mapped and is never behind a plain reference. No
    /// other thread uses it during this call or the removal.
    pub unsafe fn share_segment<'t>(
        &'t self,
        team: &'t Team<'t>,
        memory: NonNull<[u8]>,
    ) -> Result<TeamSegment<'t>> {
        // SAFETY: the caller's promise is passed on.
        let region = unsafe { self.instance.memory().host.adopt(memory) };
        self.attach(team, region, Some(Pages(memory)), |area| area)
    }

    /// Makes `region` symmetric, and adds it to the memory that kernels reach. `describe` may turn
    /// that entry into a heap's.
    pub(crate) fn attach<'t>(
        &'t self,
        team: &'t Team<'t>,
        region: farput_core::Result<Region>,
        adopted: Option<Pages>,
        describe: impl FnOnce(Area) -> Area,
    ) -> Result<TeamSegment<'t>> {
        let pe = self.context();
        // SAFETY: freed host memory keeps its addresses mapped for as long as the world lives.
        // Device memory is freed only after it is detached, which waits for operations on it.
        let attachment = match (unsafe { pe.add_segment(team, region) }, region) {
            (Ok(attachment), _) => attachment,
            (Err(error), Ok(region)) => {
                return self.release(&region, adopted).and(Err(error));
            }
            (Err(error), Err(_)) => return Err(error),
        };
        let added = TeamSegment { job: self, team, attachment, adopted };
        let mapped = |peer| Some((peer, pe.address(added.as_slice::<u8>(), peer).ok()??));
        let area = describe(Area::segment(added.segment(), team.pes().filter_map(mapped)));
        match fail_together(&mut pe.bootstrap(team), self.instance.kernel_memory.add(area)) {
            Ok(()) => Ok(added),
            Err(error) => {
                let _ = added.remove();
                Err(error)
            }
        }
    }

    /// Frees the memory of a segment that is no longer attached, or returns it to the caller.
    fn release(&self, region: &Region, adopted: Option<Pages>) -> Result<()> {
        if self.instance.transport().still_reaches(region) {
            let rule = "the network is waiting for a silent peer, so this segment is not removed: \
                        its memory stays in use until the job ends";
            return Err(farput_core::Error::Invalid { rule });
        }
        if region.host.is_none() {
            let buffers = &self.instance.memory().device_segments;
            let mut buffers = buffers.lock().unwrap_or_else(PoisonError::into_inner);
            buffers.retain(|buffer| Some(buffer.address()) != region.device);
            return Ok(());
        }
        let memory = &self.instance.memory().host;
        // SAFETY: the region came from adopting these pages, which their owner is not using now.
        let restored =
            adopted.map_or(Ok(()), |Pages(pages)| unsafe { memory.restore(region, pages) });
        memory.retire(region);
        restored
    }
}

impl<'t> TeamSegment<'t> {
    pub(crate) fn into_attachment(self) -> Attachment<'t> {
        self.attachment
    }

    /// The reverse of [`into_attachment`](Self::into_attachment), for memory that the job allocated.
    pub(crate) fn from_attachment(
        job: &'t Job,
        team: &'t Team<'t>,
        attachment: Attachment<'t>,
    ) -> Self {
        Self { job, team, attachment, adopted: None }
    }

    pub(crate) fn segment(&self) -> Segment {
        *self.attachment.segment()
    }

    /// The whole segment as an array. Only the team's members can be targets.
    pub fn as_slice<T: Element>(&self) -> Slice<'_, T> {
        self.attachment.as_slice()
    }

    /// Removes it, after a barrier of its team on the job's context. Quiet other contexts first.
    /// Memory that was the caller's is private again, with what it then held.
    ///
    /// Kernels must have stopped using it. If they were given its address and it is host memory, the
    /// driver makes this wait for all running kernels.
    pub fn remove(self) -> Result<()> {
        let (Segment { start, region, .. }, pe) = (self.segment(), self.job.context());
        self.job.instance.kernel_memory.remove(start);
        let mut removed = pe.remove_segment(self.attachment);
        if region.host.is_none() {
            // Other processes close device memory before its owner frees it.
            removed = removed.and_then(|()| pe.sync(self.team));
        }
        self.job.release(&region, self.adopted)?;
        removed
    }
}
