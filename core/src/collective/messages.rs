//! Where one member leaves its messages for another.
//!
//! A message is one word. A sender is at most one message ahead of its receiver, so two words for
//! each pair, used alternately, are enough on any network. Both sides count the pair's messages:
//! the count picks the word, and is repeated in the word's top bits to show that it is new. Since
//! the counts are by pair and not by team, active sets need no set-up.
//!
//! In a small job a little data, the *inline data*, can follow the word. It then costs no cache miss of
//! its own, and needs no buffer on which the members would first have to agree.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::Run;
use crate::context::task::Obstacle;
use crate::memory::{copy, load, store};
use crate::reactor::Words;
use crate::{Signal, SignalOp, Team, World};

/// A word holds the message below this bit, and the count in its top two bits.
const COUNT_SHIFT: u32 = 62;

/// Where a receiver wants a message's inline data, and how long that is.
pub(super) type InlineData = Option<(NonNull<u8>, usize)>;

/// One side of the messages that go from one PE to another.
#[derive(Clone, Copy)]
pub(super) struct Messages<'w> {
    /// The offset of the first word in the receiver's control segment, and the distance to the
    /// second.
    words: u64,
    step: u64,
    /// How many messages this side has sent, or taken.
    count: &'w AtomicU32,
}

impl<'w> Messages<'w> {
    /// `count` is the offset of this side's counter in this PE's control segment.
    #[inline(always)]
    pub(super) fn new(world: &'w World<'_>, words: u64, count: u64) -> Self {
        // SAFETY: an aligned counter of the control segment, which lasts as long as the world and
        // is never behind a plain reference.
        let count = unsafe { AtomicU32::from_ptr(world.control_address(count).cast().as_ptr()) };
        Self { words, step: world.control.message_len(), count }
    }

    #[inline(always)]
    pub(super) fn count(self) -> u32 {
        self.count.load(Acquire)
    }

    /// Counts one more message as sent, or as taken.
    #[inline(always)]
    pub(super) fn advance(self) {
        self.count.store(self.count().wrapping_add(1), Release);
    }

    /// The offset of the next message's word, and the count bits that mark it as new.
    #[inline(always)]
    fn next(self) -> (u64, u64) {
        let count = u64::from(self.count().wrapping_add(1));
        (self.words + count % 2 * self.step, count << COUNT_SHIFT)
    }

    /// For the sender: the store that delivers `message` as the next.
    #[inline(always)]
    pub(super) fn signal(self, message: u64) -> Signal {
        let (offset, count) = self.next();
        Signal { offset, op: SignalOp::Set, value: count | message }
    }

    /// The offset of the next message's inline data.
    #[inline(always)]
    pub(super) fn inline_data(self) -> u64 {
        self.next().0 + 8
    }

    /// For the receiver: counts the next message as taken, once its `inline_data` has been copied out.
    #[inline(always)]
    pub(super) fn take(self, world: &World<'_>, inline_data: InlineData) {
        if let Some((buffer, len)) = inline_data {
            // SAFETY: a run asks for no more inline data than a message has, and `buffer` is in the
            // run's own scratch.
            unsafe { copy(world.control_address(self.inline_data()), buffer, len) };
        }
        self.advance();
    }

    /// For the receiver: the next message, if it has arrived.
    #[inline(always)]
    pub(super) fn peek(self, world: &World<'_>, inline_data: InlineData) -> Option<u64> {
        let (offset, count) = self.next();
        if let Some((_, len)) = inline_data {
            // Prefetches the inline data's last cache line, so that its miss overlaps the word's.
            // SAFETY: a byte of the control segment.
            unsafe { load(world.control_address(offset + 7 + len as u64), 1) };
        }
        // SAFETY: an aligned word of the control segment.
        let message = unsafe { load(world.control_address(offset), 8) } ^ count;
        (message >> COUNT_SHIFT == 0).then_some(message)
    }
}

impl Team<'_> {
    /// Translates `offset` in this PE's area for the team to the same place on the member `pe`.
    #[inline(always)]
    pub(crate) fn offset_on(&self, pe: usize, offset: u64) -> u64 {
        if self.has_same_slot() {
            return offset;
        }
        let area = self.area();
        // SAFETY: a byte of the control segment.
        let slot = unsafe { load(self.world.control_address(area.slots + pe as u64), 1) };
        offset - area.arrivals + self.world.control.team(slot as usize).arrivals
    }
}

impl Run<'_> {
    /// As [`Team::offset_on`].
    #[inline(always)]
    pub(crate) fn offset_on(&self, pe: usize, offset: u64) -> u64 {
        self.team.offset_on(pe, offset)
    }

    /// This PE's messages to the member `pe`. A keyed active set has none until it has
    /// [bound a lane](Self::bind_lane).
    #[inline(always)]
    pub(super) fn outbox(&self, pe: usize) -> Option<Messages<'_>> {
        if let Some(key) = self.team.key {
            return self.keyed_outbox(key, pe);
        }
        let words = self.offset_on(pe, self.area.words_from(self.world.pe));
        Some(Messages::new(self.world, words, self.area.sent_to(pe)))
    }

    /// The word that the next message of the member `pe` changes. A keyed set's may be in any lane.
    pub(super) fn awaited_message(&self, pe: usize) -> Obstacle {
        if self.team.key.is_some() {
            return Obstacle::Unknown;
        }
        let inbox = Messages::new(self.world, self.area.words_from(pe), self.area.taken_from(pe));
        Obstacle::Message(Words { offset: inbox.next().0, size: 8, count: 1 })
    }

    /// Takes the next message from the member `pe`, if it has arrived. A wait must sometimes pass
    /// [`thorough`](Self::take_keyed), or it could miss a keyed set's message.
    #[inline(always)]
    pub(super) fn take_message(
        &self,
        pe: usize,
        thorough: bool,
        inline_data: InlineData,
    ) -> Option<u64> {
        if let Some(key) = self.team.key {
            return self.take_keyed(key, pe, thorough, inline_data);
        }
        let inbox = Messages::new(self.world, self.area.words_from(pe), self.area.taken_from(pe));
        inbox.peek(self.world, inline_data).inspect(|_| inbox.take(self.world, inline_data))
    }
}

impl World<'_> {
    /// Makes `slot` forget the messages that an earlier team exchanged with `pe`, which may have
    /// been in another of `pe`'s slots. All of those have arrived, since their collectives have ended.
    pub(crate) fn clear_messages(&self, slot: usize, pe: usize) {
        let area = self.control.team(slot);
        let (words, step) = (area.words_from(pe), self.control.message_len());
        for (offset, len) in
            [(words, 8), (words + step, 8), (area.sent_to(pe), 4), (area.taken_from(pe), 4)]
        {
            // SAFETY: each is an aligned word of the control segment.
            unsafe { store(self.control_address(offset), 0, len) };
        }
    }
}
