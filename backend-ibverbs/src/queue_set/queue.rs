//! The state of one queue pair's send queue, and how its requests obey fences.
//!
//! Verbs promises two things. The target executes a read or an atomic after all earlier requests.
//! And a request with the *fence flag* starts only once earlier reads and atomics have ended.
//! Without the flag, a write or an atomic may pass those; and under adaptive routing a write may
//! also pass earlier writes, flag or not. So the first write after a fence has the flag, and follows
//! a read or an atomic.

use std::ops::Range;

use farput_core::{Completion, Error, Ticket};

use super::request::{BufferUse, CHAIN, Chain, NOBODY, Owner, Record, Request, Verb};
use super::staging::BlocksInUse;
use crate::keys::Target;
use crate::nic::DEPTH;

/// Requests have rising positions. Those below `complete` have ended, those from there to `posted`
/// are with the NIC, and those from there to `next` are held back in the chain.
pub(super) struct Queue {
    records: Box<[Record; DEPTH]>,
    pub(super) chain: Box<Chain>,
    pub(super) complete: u64,
    pub(super) posted: u64,
    pub(super) next: u64,
    /// Requests below this position can be added without asking the queue set.
    limit: u64,
    pub(super) held_bytes: usize,
    /// The remote address at which the last request ends.
    end: u64,
    /// The position after the last read or atomic.
    fetches_end: u64,
    /// The position after the last request that still needs its caller's buffer.
    buffers_end: u64,
    /// The queue set's count of fences, as far as writes and atomics have obeyed them.
    write_fences: u64,
    atomic_fences: u64,
    /// Whether the fabric places writes in order.
    ordered_writes: bool,
    pub(super) blocks: BlocksInUse,
    /// Whether the queue set lists it as holding requests back, and as having some in flight.
    pub(super) listed_held: bool,
    pub(super) listed_busy: bool,
    pub(super) is_connected: bool,
    /// Why it has stopped. Its requests then stay, so that their owners learn of the loss.
    pub(super) failure: Option<Error>,
}

impl Queue {
    pub(super) fn new(max_inline: usize, ordered_writes: bool, is_connected: bool) -> Self {
        Self {
            records: Box::new([Record::EMPTY; DEPTH]),
            chain: Box::new(Chain::new(max_inline)),
            complete: 0,
            posted: 0,
            next: 0,
            limit: 0,
            held_bytes: 0,
            end: 0,
            fetches_end: 0,
            buffers_end: 0,
            write_fences: 0,
            atomic_fences: 0,
            ordered_writes,
            blocks: BlocksInUse::default(),
            listed_held: false,
            listed_busy: false,
            is_connected,
            failure: None,
        }
    }

    #[inline]
    fn at(&self, position: u64) -> &Record {
        &self.records[position as usize % DEPTH]
    }

    #[inline]
    fn at_mut(&mut self, position: u64) -> &mut Record {
        &mut self.records[position as usize % DEPTH]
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

    /// Whether it is [open](Self::open), and still has room.
    #[inline]
    pub(super) fn takes_more(&self) -> bool {
        self.next < self.limit
    }

    /// Lets it take as many requests as both it and its chain have room for.
    #[inline]
    pub(super) fn open(&mut self) {
        self.limit = (self.posted + CHAIN as u64).min(self.complete + DEPTH as u64);
    }

    /// Counts all its requests as posted. It takes no more until it is opened again.
    #[inline]
    pub(super) fn close(&mut self) {
        (self.posted, self.limit, self.held_bytes) = (self.next, 0, 0);
    }

    /// Notes a fence for this queue alone, as if it had missed one of the queue set's `fences`.
    #[inline]
    pub(super) fn fence(&mut self, fences: u64) {
        (self.write_fences, self.atomic_fences) = (fences.wrapping_sub(1), fences.wrapping_sub(1));
    }

    /// Whether a write now could pass one from before a fence, unless a read goes between them.
    #[inline(always)]
    pub(super) fn needs_read(&self, fences: u64) -> bool {
        fences != self.write_fences
            && !self.ordered_writes
            && self.next > self.complete.max(self.fetches_end)
    }

    /// Whether a request needs the fence flag. Only the first of each kind after a fence can.
    #[inline(always)]
    fn obey_fences(&mut self, request: &Request, fences: u64) -> bool {
        match request.verb {
            Verb::Write if fences != self.write_fences && request.len > 0 => {
                self.write_fences = fences;
            }
            // A later write could pass this atomic and the writes before it, unless those are ordered.
            Verb::Atomic(..) if fences != self.atomic_fences => {
                if self.ordered_writes {
                    self.write_fences = fences;
                }
            }
            _ => return false,
        }
        self.atomic_fences = fences;
        self.fetches_end > self.complete
    }

    /// Makes the last held request `len` bytes longer, if it is a small write that ends at `target`,
    /// and says where in its cell the bytes go. A write's bytes land in any order, so none spans a
    /// fence; and it stays far below one packet, so no word is split.
    #[inline(always)]
    pub(super) fn extend(
        &mut self,
        owner: Owner,
        target: Target,
        len: usize,
        fences: u64,
    ) -> Option<usize> {
        let follows = self.end == target.address
            && self.held() > 0
            && fences == self.write_fences
            && self.at(self.next - 1).owner == owner;
        let before = follows.then(|| self.chain.extend(self.held() - 1, target.key, len))??;
        self.end += len as u64;
        Some(before)
    }

    /// Adds a request. The queue must [take more](Self::takes_more).
    #[inline(always)]
    pub(super) fn push(&mut self, request: Request, record: Record, fences: u64) {
        let (position, nth, fenced) = (self.next, self.held(), self.obey_fences(&request, fences));
        self.next += 1;
        self.held_bytes += request.len;
        self.end = request.target.address + request.len as u64;
        if request.verb != Verb::Write {
            self.fetches_end = self.next;
        }
        if record.buffer_use != BufferUse::None {
            self.buffers_end = self.next;
        }
        *self.at_mut(position) = record;
        self.chain.write(nth, request, fenced);
    }

    /// Ends the requests before `end`.
    ///
    /// # Safety
    ///
    /// They have succeeded.
    #[inline]
    pub(super) unsafe fn retire(&mut self, end: u64) {
        for position in self.complete..end.min(self.buffers_end) {
            // SAFETY: it has succeeded, and its staging memory is reclaimed only afterwards.
            unsafe { self.at(position).buffer_use.deliver() };
        }
        self.complete = end;
    }

    /// Whether one of `owner`'s operations up to `ticket` has yet to reach `level`.
    #[inline]
    pub(super) fn has_pending(&self, owner: Owner, ticket: Ticket, level: Completion) -> bool {
        let end = if level == Completion::Local { self.buffers_end } else { self.next };
        (self.complete..end)
            .map(|position| self.at(position))
            .find(|r| {
                r.owner == owner && (level == Completion::Remote || r.buffer_use != BufferUse::None)
            })
            .is_some_and(|request| request.ticket <= ticket)
    }

    /// Discards what `owner`'s requests would fetch into `addresses`. Says whether the NIC uses none
    /// of those in place.
    pub(super) fn release(&mut self, owner: Owner, addresses: &Range<usize>) -> bool {
        let mut free = true;
        for position in self.complete..self.next {
            let request = self.at_mut(position);
            if request.owner == owner && request.buffer_use.touches(addresses) {
                if request.buffer_use.is_in_place() {
                    free = false;
                } else {
                    request.buffer_use = BufferUse::None;
                }
            }
        }
        free
    }

    /// Drops the results of `owner`'s requests, except those whose buffers the NIC uses in place.
    /// Returns true if there are none of those.
    pub(super) fn abandon(&mut self, owner: Owner) -> bool {
        let (stopped, mut free) = (self.failure.is_some(), true);
        for position in self.complete..self.next {
            let request = self.at_mut(position);
            if request.owner == owner && request.buffer_use.is_in_place() && !stopped {
                free = false;
            } else if request.owner == owner {
                (request.owner, request.buffer_use) = (NOBODY, BufferUse::None);
            }
        }
        free
    }
}
