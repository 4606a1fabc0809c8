//! The word that stands for a lock.

use crate::context::atomic::atomic;
use crate::{Atomic, AtomicOp};

/// From the top: the next ticket, the ticket being served, and the holder's PE plus 1. The next
/// ticket overflows out of the word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(pub(super) u64);

impl Word {
    pub(super) const HOLDER_BITS: u32 = 20;
    pub(super) const TICKET_BITS: u32 = 22;
    pub(super) const TICKETS: u64 = 1 << Self::TICKET_BITS;
    pub(super) const TAKE_TICKET: u64 = Self::TICKETS << Self::HOLDER_BITS;
    /// A word that stays invalid however many tickets are drawn from it.
    pub(super) const SPOILT: u64 = u64::MAX;

    pub(super) fn next(self) -> u64 {
        self.0 / Self::TAKE_TICKET
    }

    pub(super) fn serving(self) -> u64 {
        (self.0 >> Self::HOLDER_BITS) % Self::TICKETS
    }

    pub(super) fn holder(self) -> Option<usize> {
        ((self.0 % (1 << Self::HOLDER_BITS)) as usize).checked_sub(1)
    }

    /// The ticket being served and its holder, which stay the same while others join the line.
    pub(super) fn turn(self) -> u64 {
        self.0 % Self::TAKE_TICKET
    }

    /// How many tickets come before `ticket`, counting the one being served.
    pub(super) fn ahead_of(self, ticket: u64) -> u64 {
        ticket.wrapping_sub(self.serving()) % Self::TICKETS
    }

    pub(super) fn line_length(self) -> u64 {
        self.ahead_of(self.next())
    }

    pub(super) fn is_free(self) -> bool {
        self.turn() == self.next() << Self::HOLDER_BITS
    }

    /// Whether `ticket` is still to be served, or to be claimed.
    pub(super) fn awaits(self, ticket: u64) -> bool {
        (self.holder().is_some().into()..self.line_length()).contains(&self.ahead_of(ticket))
    }

    /// Whether it could have come from 0, in a job of `pes`.
    pub(super) fn is_valid(self, pes: usize) -> bool {
        self.line_length() < Self::TICKETS / 8
            && self.holder().is_none_or(|pe| pe < pes && self.line_length() > 0)
    }

    pub(super) fn with_ticket_taken(self) -> Self {
        Self(self.0.wrapping_add(Self::TAKE_TICKET))
    }

    pub(super) fn claimed_by(self, pe: usize) -> Self {
        Self(self.0 + pe as u64 + 1)
    }

    /// The word once the present turn is over.
    pub(super) fn passed_on(self) -> Self {
        let following = (self.serving() + 1) % Self::TICKETS;
        Self(self.0 - self.turn() + (following << Self::HOLDER_BITS))
    }
}

/// The atomic that changes the word from `seen` to `new`.
#[inline(always)]
pub(super) fn swap(seen: Word, new: Word) -> Atomic {
    atomic(AtomicOp::CompareSwap, new.0).expecting(seen.0)
}

/// What is added to the word to end the turn in which `pe` holds it with `ticket`.
#[inline(always)]
pub(super) fn passing_on(ticket: u64, pe: usize) -> u64 {
    let held = Word(ticket << Word::HOLDER_BITS).claimed_by(pe);
    held.passed_on().0.wrapping_sub(held.0)
}
