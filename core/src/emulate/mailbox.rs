//! Requests for atomics, and their answers, over nothing but unordered 8-byte stores.
//!
//! Each PE has a mailbox for every other: three words of request and two of answer. The top bit of
//! each word flips from one message to the next, so a message is whole when all its words agree. A
//! PE has one request in flight to each peer, so no word is overwritten before it is read.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use super::{Agent, Request};
use crate::memory::load;
use crate::world::by_mail;
use crate::world::control::Control;
use crate::{Atomic, AtomicOp, OFFSET_BITS, Result, Transfer, Width, World};

pub(crate) const MAILBOX_BYTES: u64 = 64;
const REQUEST: usize = 0;
const ANSWER: usize = 3;
const LAP: u64 = 1 << 63;
const REFUSED: u64 = 1 << 32;
/// How many mailboxes one step looks at.
const SCAN: usize = 64;

/// The state of this PE's correspondence with one peer. Only the agent, under its lock, uses it.
#[derive(Debug, Default)]
pub(crate) struct Correspondent {
    /// The lap of the last answer taken from it, and of the last request.
    answered: AtomicBool,
    served: AtomicBool,
    /// The answer that it is owed, and how many of its words are still to be sent.
    answer: [AtomicU64; 2],
    unsent: AtomicU8,
}

impl Correspondent {
    pub(super) fn owes_answer(&self) -> bool {
        self.unsent.load(Relaxed) > 0
    }
}

/// Reads the message from `pe` at word `first`, if it is whole and on the lap after `last`.
fn take<const N: usize>(
    world: &World<'_>,
    pe: usize,
    first: usize,
    last: &AtomicBool,
) -> Option<[u64; N]> {
    let lap = !last.load(Relaxed);
    let mut words = [0; N];
    for (nth, word) in (first..).zip(&mut words) {
        // SAFETY: an aligned word of the control segment.
        let seen = unsafe { load(world.control_address(Control::mailbox(pe) + 8 * nth as u64), 8) };
        *word = ((seen & LAP != 0) == lap).then_some(seen & !LAP)?;
    }
    last.store(lap, Relaxed);
    Some(words)
}

/// The answer from `pe`, if it has come: the old value, or none if the request was refused.
pub(super) fn take_answer(world: &World<'_>, pe: usize) -> Option<Option<u64>> {
    let [low, high] = take(world, pe, ANSWER, &world.routes.peers[pe].correspondent.answered)?;
    Some((low & REFUSED == 0).then_some(high << 32 | low))
}

fn encode(offset: u64, atomic: &Atomic) -> [u64; 3] {
    let top_bits = atomic.operand >> 63 | atomic.comparand >> 63 << 1;
    let head = (atomic.op as u64) << 3 | (atomic.width as u64) << 2 | top_bits;
    [head << OFFSET_BITS | offset, atomic.operand & !LAP, atomic.comparand & !LAP]
}

fn decode([first, operand, comparand]: [u64; 3]) -> Option<(u64, Atomic)> {
    let head = first >> OFFSET_BITS;
    let width = if head & 4 == 0 { Width::Bits32 } else { Width::Bits64 };
    let atomic = Atomic::new(*AtomicOp::ALL.get(head as usize >> 3)?, width, operand | head << 63);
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
    /// Sends `words` from number `sent` on, and returns how many have gone by now.
    fn send_words(
        &mut self,
        world: &World<'_>,
        pe: usize,
        first: usize,
        words: &[u64],
        lap: bool,
        mut sent: usize,
    ) -> Result<usize> {
        while let Some(word) = words.get(sent) {
            let offset = Control::mailbox(world.pe) + 8 * (first + sent) as u64;
            if !self.send(
                world,
                pe,
                offset,
                Transfer::Store { value: word | (u64::from(lap) * LAP), len: 8 },
            )? {
                break;
            }
            sent += 1;
        }
        Ok(sent)
    }

    pub(super) fn send_request(
        &mut self,
        world: &World<'_>,
        request: &Request,
        sent: usize,
    ) -> Result<usize> {
        let lap = !world.routes.peers[request.pe].correspondent.answered.load(Relaxed);
        self.send_words(
            world,
            request.pe,
            REQUEST,
            &encode(request.offset, &request.atomic),
            lap,
            sent,
        )
    }

    /// Serves the next few mailboxes, and says whether any had a request.
    pub(super) fn serve(&mut self, world: &World<'_>) -> Result<bool> {
        if !by_mail(&world.capabilities, Width::Bits32)
            && !by_mail(&world.capabilities, Width::Bits64)
        {
            return Ok(false);
        }
        let mut worked = false;
        for _ in 0..SCAN.min(world.size()) {
            self.cursor = if self.cursor + 1 == world.size() { 0 } else { self.cursor + 1 };
            let (pe, state) = (self.cursor, &world.routes.peers[self.cursor].correspondent);
            if let Some(words) = take(world, pe, REQUEST, &state.served) {
                let old = execute(world, words);
                state.answer[0].store(old.map_or(REFUSED, |old| old & 0xffff_ffff), Relaxed);
                state.answer[1].store(old.unwrap_or(0) >> 32, Relaxed);
                state.unsent.store(2, Relaxed);
                worked = true;
            }
            if state.owes_answer() {
                let words = state.answer.each_ref().map(|word| word.load(Relaxed));
                let sent = 2 - usize::from(state.unsent.load(Relaxed));
                let sent =
                    self.send_words(world, pe, ANSWER, &words, state.served.load(Relaxed), sent)?;
                state.unsent.store(2 - sent as u8, Relaxed);
            }
        }
        Ok(worked)
    }
}
