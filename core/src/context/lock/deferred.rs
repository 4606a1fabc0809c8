//! Releases that a context still owes, since the call that should have made them has timed out or
//! was dropped.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::context::Shared;
use crate::link::Work;
use crate::memory::load;
use crate::world::control::Control;
use crate::{Completion, Peers, Start, Ticket, World};

/// How many claims of locks a PE has in flight at most.
pub(crate) const CLAIM_CELLS: usize = u64::BITS as usize;

/// A word of the control segment for the result of one claim.
#[derive(Clone, Copy)]
pub(super) struct ClaimCell(u32);

impl ClaimCell {
    /// The word after the cells, which has a bit for each that is taken.
    fn taken<'w>(world: &'w World<'_>) -> &'w AtomicU64 {
        let word = world.control_address(Control::claim_cell(CLAIM_CELLS));
        // SAFETY: an aligned word of the control segment, which lasts as long as the world and is
        // never behind a plain reference.
        unsafe { AtomicU64::from_ptr(word.cast().as_ptr()) }
    }

    pub(super) fn take(world: &World<'_>) -> Option<Self> {
        let take_lowest = |taken: u64| taken.checked_add(1).map(|next| taken | next);
        let before = Self::taken(world).fetch_update(Acquire, Relaxed, take_lowest).ok()?;
        Some(Self(before.trailing_ones()))
    }

    pub(super) fn free(self, world: &World<'_>) {
        Self::taken(world).fetch_and(!(1 << self.0), Release);
    }

    pub(super) fn address(self, world: &World<'_>) -> NonNull<u8> {
        world.control_address(Control::claim_cell(self.0 as usize))
    }

    pub(super) fn read(self, world: &World<'_>) -> u64 {
        // SAFETY: an aligned word of the control segment.
        unsafe { load(self.address(world), 8) }
    }
}

/// A claim whose caller did not wait for its result.
pub(super) struct UnsettledClaim {
    pub(super) cell: ClaimCell,
    /// It has won if it found this word.
    pub(super) expected: u64,
    /// What to do instead of the release, if it has not.
    pub(super) if_lost: Work,
}

/// An operation on a lock, to be started once the context's operations up to a ticket are complete.
pub(in crate::context) struct DeferredRelease {
    after: Ticket,
    work: Work,
    claim: Option<UnsettledClaim>,
}

impl Shared {
    /// With no room for it, the lock stays held, and the note that the caller leaves stands.
    pub(super) fn defer_release(&mut self, work: Work, claim: Option<UnsettledClaim>) {
        let _ = self.releases.push(DeferredRelease { after: self.link.last(), work, claim });
    }

    /// Starts each deferred release whose holder's operations are complete.
    pub(in crate::context) fn release_locks(&mut self, world: &World<'_>) {
        let Self { link, releases, .. } = self;
        releases.retain_mut(|DeferredRelease { after, work, claim }| {
            let has_reached = link.reached(world, Peers::All, *after, Completion::Remote);
            if has_reached == Ok(false) {
                return true;
            }
            if let Some(UnsettledClaim { cell, expected, if_lost }) = claim.take() {
                if cell.read(world) != expected {
                    *work = if_lost;
                }
                cell.free(world);
            }
            // SAFETY: it has no buffer, and is for an aligned word at a home that earlier ones reached.
            has_reached.is_ok() && unsafe { link.start(world, work, false) } == Ok(Start::Busy)
        });
    }
}
