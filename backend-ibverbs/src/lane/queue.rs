//! The books of one queue pair's send queue.

use std::ptr::NonNull;

use farput_core::{Completion, Error, Ticket};

use super::request::{Claim, NOBODY, Owner, Request, Verb};
use super::staging::{CELL, Loans};
use crate::keys::Target;
use crate::nic::DEPTH;

/// Requests have rising positions. Those below `complete` have ended, those from there to `posted`
/// are with the NIC, and those from there to `next` are held back for a chain.
#[derive(Debug)]
pub(super) struct Queue {
    requests: Box<[Request; DEPTH]>,
    pub(super) complete: u64,
    pub(super) posted: u64,
    pub(super) next: u64,
    pub(super) held_bytes: usize,
    /// The positions after the last read or atomic, and after the last request with a claim.
    fetching: u64,
    claiming: u64,
    /// How many fences the lane had seen at the last write or atomic.
    fences: u64,
    pub(super) loans: Loans,
    /// Whether the lane lists it as holding requests back, and as having some in flight.
    pub(super) listed_held: bool,
    pub(super) listed_busy: bool,
    /// Why it has stopped. Its requests then stay, so that their owners learn of the loss.
    pub(super) failure: Option<Error>,
}

impl Queue {
    pub(super) fn new() -> Self {
        Self {
            requests: Box::new([Request::EMPTY; DEPTH]),
            complete: 0,
            posted: 0,
            next: 0,
            held_bytes: 0,
            fetching: 0,
            claiming: 0,
            fences: 0,
            loans: Loans::default(),
            listed_held: false,
            listed_busy: false,
            failure: None,
        }
    }

    #[inline]
    pub(super) fn at(&self, position: u64) -> &Request {
        &self.requests[position as usize % DEPTH]
    }

    #[inline]
    fn at_mut(&mut self, position: u64) -> &mut Request {
        &mut self.requests[position as usize % DEPTH]
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.next - self.complete == DEPTH as u64
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.next == self.complete
    }

    #[inline]
    pub(super) fn held(&self) -> usize {
        (self.next - self.posted) as usize
    }

    /// Makes the last held request `len` bytes longer, if it is a small write that ends at `target`,
    /// and says where the bytes go. A write's bytes land in any order, so none spans a fence; and
    /// it stays far below one packet, so no word is split.
    #[inline(always)]
    pub(super) fn extend(
        &mut self,
        owner: Owner,
        target: Target,
        len: usize,
        fences: u64,
    ) -> Option<NonNull<u8>> {
        if self.held() == 0 || fences != self.fences {
            return None;
        }
        let last = self.at_mut(self.next - 1);
        let before = last.len as usize;
        let follows = last.target.address + before as u64 == target.address
            && last.target.key == target.key
            && last.verb == Verb::Write
            && last.owner == owner
            && (1..=CELL.saturating_sub(len)).contains(&before);
        follows.then(|| {
            last.len += len as u32;
            // SAFETY: a write this small is in its cell, which has room, as just checked.
            unsafe { last.local.add(before) }
        })
    }

    /// Adds a request, for which there must be room.
    #[inline(always)]
    pub(super) fn push(&mut self, mut request: Request, fences: u64) {
        // Verbs keeps writes ahead of what follows, but a write or an atomic may pass an earlier
        // read or atomic unless it is told to wait.
        if request.verb != Verb::Read && request.len > 0 {
            request.fenced = fences != self.fences && self.fetching > self.complete;
            self.fences = fences;
        }
        *self.at_mut(self.next) = request;
        self.next += 1;
        self.held_bytes += request.len as usize;
        if request.verb != Verb::Write {
            self.fetching = self.next;
        }
        if request.claim != Claim::None {
            self.claiming = self.next;
        }
    }

    /// Ends the requests before `end`.
    ///
    /// # Safety
    ///
    /// They have succeeded.
    #[inline]
    pub(super) unsafe fn retire(&mut self, end: u64) {
        for position in self.complete..end.min(self.claiming) {
            // SAFETY: it has succeeded, and its staging memory is reclaimed only afterwards.
            unsafe { self.at(position).deliver() };
        }
        self.complete = end;
    }

    /// Whether one of `owner`'s operations up to `ticket` has yet to reach `level`.
    #[inline]
    pub(super) fn owes(&self, owner: Owner, ticket: Ticket, level: Completion) -> bool {
        let end = if level == Completion::Local { self.claiming } else { self.next };
        (self.complete..end)
            .map(|position| self.at(position))
            .find(|r| r.owner == owner && (level == Completion::Remote || r.claim != Claim::None))
            .is_some_and(|request| request.ticket <= ticket)
    }

    /// Leaves `owner`'s requests to end unobserved, but for those whose buffers the NIC still uses.
    /// Says whether there are none of those.
    pub(super) fn disown(&mut self, owner: Owner) -> bool {
        let (stopped, mut free) = (self.failure.is_some(), true);
        for position in self.complete..self.next {
            let request = self.at_mut(position);
            if request.owner == owner && request.claim == Claim::Lent && !stopped {
                free = false;
            } else if request.owner == owner {
                (request.owner, request.claim) = (NOBODY, Claim::None);
            }
        }
        free
    }
}
