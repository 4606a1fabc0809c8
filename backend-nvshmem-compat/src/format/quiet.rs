//! Serves quiets and consistency requests. A quiet is requested either through a counter or by an
//! entry in the ring. All positions here are in bytes.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_core::queue::Ring;
use farput_core::{Action, Command, Peers};

use super::reply::Token;
use crate::Counters;

/// How many quiets from the ring may be in flight. A further one stalls the ring until one ends.
const IN_RING: usize = 256;

#[inline(always)]
pub(super) fn bytes(index: u64) -> u64 {
    index.wrapping_mul(8)
}

#[derive(Debug, Default)]
pub(super) struct Quiets {
    /// The position that the current counter quiet must reach. Later requests wait their turn,
    /// since on a busy ring the newest position would never be reached.
    latched: Option<u64>,
    /// Whether the ring has been read up to `latched`.
    due: bool,
    /// The ring position at which the last counter quiet started. It covers all earlier requests.
    begun: u64,
    /// The last consistency request that was answered.
    consistent: u64,
    /// Where the unfinished quiets in the ring start, in order.
    open: heapless::Vec<u64, IN_RING>,
    /// How far the ring has been read, as of the last batch.
    read: u64,
}

impl Quiets {
    pub fn prepare(ring: &Ring<'_>, first_index: u64) {
        for counter in [Counters::COMPLETE, Counters::QUIET_ACK] {
            Counters::of(ring).word(counter).store(bytes(first_index), Relaxed);
        }
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.due
    }

    /// Reads the producers' request counters. The ring has been read up to `position`.
    #[inline]
    fn poll(&mut self, ring: &Ring<'_>, position: u64) {
        let counters = Counters::of(ring);
        if self.latched.is_none() {
            let asked = counters.word(Counters::QUIET_ISSUE).load(Acquire);
            self.latched = (asked > self.begun).then_some(asked);
        }
        self.due = self.latched.is_some_and(|asked| asked <= position);
        let asked = counters.word(Counters::CONSISTENCY_ISSUE).load(Acquire);
        if asked > self.consistent {
            // The proxy serves only host heaps, where data that has arrived is already visible to
            // kernels, so this is acknowledged at once.
            self.consistent = asked;
            counters.word(Counters::CONSISTENCY_ACK).store(asked, Release);
            ring.flush();
        }
    }

    /// The quiet that was asked for through the counters, once all that it covers has been read.
    #[inline]
    pub fn beside_ring(&mut self, ring: &Ring<'_>, index: u64) -> Option<Command> {
        let end = bytes(index);
        self.poll(ring, end);
        self.due.then(|| {
            (self.latched, self.due, self.begun) = (None, false, end);
            Command::new(Action::Quiet(Peers::All), Some(Token::Quiet { end }.into()))
        })
    }

    #[inline]
    pub fn acknowledge(ring: &Ring<'_>, end: u64) {
        // Quiets may finish out of order, so keep the maximum. The release makes what the commands
        // wrote visible to their producers.
        Counters::of(ring).word(Counters::QUIET_ACK).fetch_max(end, Release);
    }

    /// Acknowledges all that has been read, if it is complete, before any kernel has asked. A kernel
    /// that then asks sees the answer at its first poll, each of which crosses the bus.
    #[inline]
    pub fn acknowledge_unasked(ring: &Ring<'_>, read_index: u64) {
        // This thread wrote the word. Its low bit would tell of a failure.
        if ring.status.completed.load(Relaxed) == read_index << 1 {
            Self::acknowledge(ring, bytes(read_index));
        }
    }

    /// The command for the quiet at `index`, if there is room to remember it.
    pub fn in_ring(&mut self, index: u64, peers: Peers) -> Option<Command> {
        let start = bytes(index);
        self.open.push(start).ok()?;
        Some(Command::new(Action::Quiet(peers), Some(Token::QuietInRing { start }.into())))
    }

    pub fn end_in_ring(&mut self, ring: &Ring<'_>, start: u64) {
        self.open.retain(|&open| open != start);
        // A quiet that ends within the batch that read it is published with that batch instead.
        if start < self.read {
            self.publish_complete(ring);
        }
    }

    #[inline]
    pub fn publish(&mut self, ring: &Ring<'_>, read_index: u64) {
        self.read = bytes(read_index);
        self.publish_complete(ring);
        self.poll(ring, self.read);
    }

    /// `COMPLETE` both frees ring space and ends quiets in the ring, so it must not pass the first
    /// unfinished quiet.
    #[inline]
    fn publish_complete(&self, ring: &Ring<'_>) {
        let complete = self.open.first().map_or(self.read, |&start| start.min(self.read));
        // Orders our reads of the space, and what the commands wrote, before producers go on.
        Counters::of(ring).word(Counters::COMPLETE).store(complete, Release);
    }
}
