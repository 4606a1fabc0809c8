//! Requests for atomics, and their answers, over nothing but unordered 8-byte stores.
//!
//! Each PE has a mailbox for every other, with [`DEPTH`] places for requests of three words and as
//! many for answers of two. A pair's requests are numbered, use the places in turn, and are served
//! in order. The top bit of each word flips from one lap to the next, so a message is whole when
//! all its words have the expected bit. A place is used again only once its answer has been taken,
//! so no word is overwritten before it is read.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use super::{Agent, Exchange, Stage};
use crate::memory::load;
use crate::world::control::Control;
use crate::{Atomic, AtomicOp, OFFSET_BITS, PeerState, Result, Transfer, Width, World};

/// How many requests a PE has in flight to one mailbox.
const DEPTH: u8 = 32;
const PLACE_BYTES: u64 = 40;
pub(crate) const MAILBOX_BYTES: u64 = DEPTH as u64 * PLACE_BYTES;
/// Where a request and an answer begin in their place.
const REQUEST: u64 = 0;
const ANSWER: u64 = 24;
const LAP: u64 = 1 << 63;
const REFUSED: u64 = 1 << 32;

/// The state of this PE's correspondence with one peer. Only the agent, under its lock, uses it.
#[derive(Debug, Default)]
pub(crate) struct Correspondent {
    /// The number of the next request to it, and of the next request from it. They wrap.
    asked: AtomicU8,
    served: AtomicU8,
    /// The answer that it is owed, and how many of its words are still to be sent.
    answer: [AtomicU64; 2],
    unsent: AtomicU8,
}

impl Correspondent {
    pub(super) fn owes_answer(&self) -> bool {
        self.unsent.load(Relaxed) > 0
    }
}

/// Where message `number` of `sender` is in its receiver's control segment, and its top bit.
/// Memory starts as zeros, so the first lap has the bit set.
fn place(sender: usize, part: u64, number: u8) -> (u64, u64) {
    let offset = Control::mailbox(sender) + u64::from(number % DEPTH) * PLACE_BYTES + part;
    (offset, if (number / DEPTH).is_multiple_of(2) { LAP } else { 0 })
}

/// Message `number` from `pe`, if it is whole.
fn read<const N: usize>(world: &World<'_>, pe: usize, part: u64, number: u8) -> Option<[u64; N]> {
    let ((first, lap), mut words) = (place(pe, part, number), [0; N]);
    for (offset, word) in (first..).step_by(8).zip(&mut words) {
        // SAFETY: an aligned word of the control segment.
        let seen = unsafe { load(world.control_address(offset), 8) };
        *word = (seen & LAP == lap).then_some(seen & !LAP)?;
    }
    Some(words)
}

/// Numbers a new request to `pe`, unless one of those `in_flight` to it still has its place.
pub(super) fn take_number<'e>(
    world: &World<'_>,
    pe: usize,
    mut in_flight: impl Iterator<Item = &'e Exchange>,
) -> Option<Stage> {
    let asked = &world.routes.peers[pe].correspondent.asked;
    let next = asked.load(Relaxed);
    let has_place = |other: &Exchange| matches!(other.stage, Stage::Mailing { number, .. } if number % DEPTH == next % DEPTH);
    (!in_flight.any(has_place)).then(|| {
        asked.store(next.wrapping_add(1), Relaxed);
        Stage::Mailing { number: next, sent: 0 }
    })
}

fn encode(offset: u64, atomic: &Atomic) -> [u64; 3] {
    let top_bits = atomic.operand >> 63 | atomic.comparand >> 63 << 1;
    let head = (atomic.op as u64) << 3 | (atomic.width as u64) << 2 | top_bits;
    [head << OFFSET_BITS | offset, atomic.operand & !LAP, atomic.comparand & !LAP]
}

fn decode([first, operand, comparand]: [u64; 3]) -> Option<(u64, Atomic)> {
    let head = first >> OFFSET_BITS;
    let width = if head & 4 == 0 { Width::Bits32 } else { Width::Bits64 };
    let atomic =
        Atomic::new(AtomicOp::from_index(head as usize >> 3)?, width, operand | head << 63);
    Some((first & ((1 << OFFSET_BITS) - 1), atomic.expecting(comparand | head >> 1 << 63)))
}

/// Checks and executes a request.
fn execute(world: &World<'_>, words: [u64; 3]) -> Option<u64> {
    let (offset, atomic) = decode(words)?;
    let len = atomic.width.bytes();
    let word =
        world.routes.mapped(world.pe, offset, len).filter(|_| offset.is_multiple_of(len as u64))?;
    // SAFETY: the word is this PE's symmetric memory, and aligned since segments are.
    Some(unsafe { atomic.execute(word) })
}

impl Agent {
    /// Sends the words of message `number` but for the first `sent`, and returns how many have gone
    /// by now.
    fn send_words(
        &mut self,
        world: &World<'_>,
        pe: usize,
        (part, number): (u64, u8),
        words: &[u64],
        mut sent: u8,
    ) -> Result<u8> {
        let (first, lap) = place(world.pe, part, number);
        while let Some(word) = words.get(usize::from(sent)) {
            let store = Transfer::Store { value: word | lap, len: 8 };
            if !self.send(world, pe, first + 8 * u64::from(sent), store)? {
                break;
            }
            sent += 1;
        }
        Ok(sent)
    }

    /// Sends what is left of a request, then looks for its answer.
    pub(super) fn mail(
        &mut self,
        world: &World<'_>,
        index: usize,
        number: u8,
        sent: u8,
    ) -> Result<()> {
        let request = self.exchanges[index].request;
        let (pe, words) = (request.pe, encode(request.offset, &request.atomic));
        let sent = self.send_words(world, pe, (REQUEST, number), &words, sent)?;
        // Read before the mailbox: a PE completes its answers before it finishes.
        let has_finished = world.wait.peer(pe) == PeerState::Finished;
        let exchange = &mut self.exchanges[index];
        match read(world, pe, ANSWER, number) {
            Some([low, high]) if low & REFUSED == 0 => exchange.finish(high << 32 | low),
            Some(_) => exchange.stage = Stage::Refused,
            None if has_finished => world.mark_gone(pe),
            None => exchange.stage = Stage::Mailing { number, sent },
        }
        Ok(())
    }

    /// Serves the requests that `pe` has left in its mailbox, and says whether there were any.
    pub(super) fn serve_mailbox(&mut self, world: &World<'_>, pe: usize) -> Result<bool> {
        let (state, mut worked) = (&world.routes.peers[pe].correspondent, false);
        for _ in 0..DEPTH {
            let number = state.served.load(Relaxed);
            if !state.owes_answer() {
                let Some(words) = read(world, pe, REQUEST, number) else { break };
                let old = execute(world, words);
                state.answer[0].store(old.map_or(REFUSED, |old| old & 0xffff_ffff), Relaxed);
                state.answer[1].store(old.unwrap_or(0) >> 32, Relaxed);
                state.unsent.store(2, Relaxed);
                worked = true;
            }
            let words = state.answer.each_ref().map(|word| word.load(Relaxed));
            let sent = 2 - state.unsent.load(Relaxed);
            let sent = self.send_words(world, pe, (ANSWER, number), &words, sent)?;
            state.unsent.store(2 - sent, Relaxed);
            if state.owes_answer() {
                break;
            }
            state.served.store(number.wrapping_add(1), Relaxed);
        }
        Ok(worked)
    }
}
