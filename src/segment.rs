//! Symmetric memory that a team adds after start-up.

use std::alloc::Layout;
use std::ptr::NonNull;

use farput_core::{Allocator, Attachment, Element, Region, Slice, Team};

use crate::{Job, Result};

/// A team's own piece of symmetric memory. See [`Job::add_segment`].
///
/// Removing it is collective, so dropping the handle does not: it stays until the job ends.
#[derive(Debug)]
pub struct TeamSegment<'t> {
    job: &'t Job,
    attachment: Attachment<'t>,
    /// The caller's pages, if it was made from them.
    adopted: Option<Pages>,
}

#[derive(Clone, Copy, Debug)]
struct Pages(NonNull<[u8]>);

// SAFETY: the address is used only to remove the segment, which takes the handle by value.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Job {
    /// Adds `len` bytes of zeroed symmetric memory among a team. All its members call this.
    pub fn add_segment<'t>(&'t self, team: &'t Team<'t>, len: usize) -> Result<TeamSegment<'t>> {
        let memory = self.instance.memory();
        let layout = Layout::from_size_align(len, 64)
            .or(Err(farput_core::Error::os("allocating a segment", libc::ENOMEM)));
        let region = layout.and_then(|layout| memory.allocate(layout)).and_then(|region| {
            // SAFETY: the region is new, and this is all of it.
            let committed = unsafe { memory.commit(&region, 0, len) };
            committed.map(|()| region).inspect_err(|_| memory.retire(&region))
        });
        self.attach(team, region, None)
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
        self.attach(team, unsafe { self.instance.memory().adopt(memory) }, Some(Pages(memory)))
    }

    fn attach<'t>(
        &'t self,
        team: &'t Team<'t>,
        region: farput_core::Result<Region>,
        adopted: Option<Pages>,
    ) -> Result<TeamSegment<'t>> {
        // SAFETY: the region is only ever retired, so its addresses last as long as the world.
        match (unsafe { self.context().add_segment(team, region) }, region) {
            (Ok(attachment), _) => Ok(TeamSegment { job: self, attachment, adopted }),
            (Err(error), Ok(region)) => self.give_back(&region, adopted).and(Err(error.into())),
            (Err(error), Err(_)) => Err(error.into()),
        }
    }

    fn give_back(&self, region: &Region, adopted: Option<Pages>) -> Result<()> {
        let memory = self.instance.memory();
        // SAFETY: the region came from adopting these pages, which their owner is not using now.
        let restored =
            adopted.map_or(Ok(()), |Pages(pages)| unsafe { memory.restore(region, pages) });
        memory.retire(region);
        Ok(restored?)
    }
}

impl TeamSegment<'_> {
    /// The whole segment as an array. Only the team's members can be targets.
    pub fn as_slice<T: Element>(&self) -> Slice<'_, T> {
        self.attachment.as_slice()
    }

    /// Removes it, after a barrier of its team on the job's context. Quiet other contexts first.
    /// Memory that was the caller's is private again, with what it then held.
    pub fn remove(self) -> Result<()> {
        let region = self.attachment.segment().region;
        let removed = self.job.context().remove_segment(self.attachment);
        self.job.give_back(&region, self.adopted)?;
        Ok(removed?)
    }
}
