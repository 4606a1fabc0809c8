//! Where one member leaves its messages for another.
//!
//! A message is one word. A sender is at most one message ahead of its receiver, so two words for
//! each pair, used alternately, are enough on any network. Both sides count the pair's messages:
//! the count picks the word, and sets the word's top bit in turn to show that it is new. Since
//! the counts are by pair and not by team, active sets need no set-up.
//!
//! In a small job a little data, the *inline data*, can follow the word. It then costs no cache miss of
//! its own, and needs no buffer on which the members would first have to agree. Over a network that
//! cannot order writes, it travels in [`tagged`] words.

pub(super) mod tagged;

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::Run;
use crate::context::task::Obstacle;
use crate::link::Work;
use crate::memory::{copy, load, store};
use crate::reactor::Words;
use crate::{Result, Signal, SignalOp, Team, Transfer, World};

/// A word holds the message below these two bits. This one changes each time that the word is used.
const TURN: u64 = 1 << 63;
/// Says that tagged words belong to the message.
const HAS_TAGGED_WORDS: u64 = 1 << 62;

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

    /// The offset of the next message's word, and the [`TURN`] bit that marks it as new.
    #[inline(always)]
    fn next(self) -> (u64, u64) {
        let count = u64::from(self.count().wrapping_add(1));
        (self.words + count % 2 * self.step, count.div_ceil(2) % 2 * TURN)
    }

    /// For the sender: the store that delivers `message` as the next.
    #[inline(always)]
    pub(super) fn signal(self, message: u64) -> Signal {
        let (offset, turn) = self.next();
        Signal { offset, op: SignalOp::Set, value: turn | message }
    }

    /// The offset of the next message's inline data.
    #[inline(always)]
    pub(super) fn inline_data(self) -> u64 {
        self.next().0 + 8
    }

    /// For the receiver: counts the next message as taken, once its `inline_data` has been copied out.
    #[inline(always)]
    pub(super) fn take(self, world: &World<'_>, inline_data: InlineData) {
        let data = || world.control_address(self.inline_data());
        // SAFETY: a run asks for no more inline data than a message has room for, and its buffer is
        // in the run's own scratch. The caller has seen that the message has arrived.
        unsafe {
            if self.word(world) & HAS_TAGGED_WORDS != 0 {
                tagged::take(data(), world.control.inline_bytes, inline_data);
            } else if let Some((buffer, len)) = inline_data {
                copy(data(), buffer, len);
            }
        }
        self.advance();
    }

    /// For the receiver: the next message's word. Its [`TURN`] bit is clear if it has arrived.
    #[inline(always)]
    fn word(self, world: &World<'_>) -> u64 {
        let (offset, turn) = self.next();
        // SAFETY: an aligned word of the control segment.
        turn ^ unsafe { load(world.control_address(offset), 8) }
    }

    /// For the receiver: the next message, if it has arrived.
    #[inline(always)]
    pub(super) fn peek(self, world: &World<'_>, inline_data: InlineData) -> Option<u64> {
        let data = self.inline_data();
        if let Some((_, len)) = inline_data {
            // Prefetches the inline data's last cache line, so that its miss overlaps the word's.
            // SAFETY: a byte of the control segment.
            unsafe { load(world.control_address(data + len as u64 - 1), 1) };
        }
        let word = self.word(world);
        // SAFETY: that is the place of the inline data.
        let has_data = || unsafe {
            tagged::have_arrived(world.control_address(data), world.control.inline_bytes)
        };
        (word & TURN == 0 && (word & HAS_TAGGED_WORDS == 0 || has_data()))
            .then_some(word & !HAS_TAGGED_WORDS)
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

    /// Sends the inline data of `message` in tagged words, if its receiver needs that. Returns what
    /// is left to send.
    pub(super) async fn tag_inline_data(&self, message: Work) -> Result<Work> {
        let Work {
            pe,
            offset,
            transfer: Transfer::Put { source, len: len @ 1.. },
            signal: Some(signal),
        } = message
        else {
            return Ok(message);
        };
        let world = self.world;
        if world.capabilities.fences
            || !world.has_unmapped_heaps()
            || world.locate(pe, offset, 0) != Ok(None)
        {
            return Ok(message);
        }
        for nth in 0..tagged::words_for(len) {
            // SAFETY: inline data is in the control segment. A store has no buffer, and is aligned.
            unsafe {
                let store = Transfer::Store { value: tagged::word(source, len, nth), len: 8 };
                self.task.start(Work::new(pe, offset + 8 * nth as u64, store), true).await?;
            }
        }
        Ok(Work::signal(pe, Signal { value: signal.value | HAS_TAGGED_WORDS, ..signal }))
    }

    /// The word that the next message of the member `pe` changes. A keyed set's may be in any lane.
    pub(super) fn awaited_message(&self, pe: usize) -> Obstacle {
        if self.team.key.is_some() {
            return Obstacle::Unknown;
        }
        let inbox = Messages::new(self.world, self.area.words_from(pe), self.area.taken_from(pe));
        if inbox.word(self.world) & TURN == 0 {
            // It waits only for its tagged words.
            return Obstacle::Unknown;
        }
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
    /// Whether any PE may need a transport for its collectives, and so may send tagged words. All
    /// PEs agree on this, which they need not on their transports' capabilities.
    #[inline(always)]
    pub(super) fn has_unmapped_heaps(&self) -> bool {
        self.shared.0 < self.size()
    }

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
