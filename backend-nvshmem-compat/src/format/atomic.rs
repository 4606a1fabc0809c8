//! Translates NVSHMEM's atomics into farput's.

use farput_core::queue::Ring;
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, Peers, Result, Signal, SignalOp, Width,
};
use half::f16;

use super::reply::{Token, deliver};
use crate::wire::{Amo, Code, mask};

/// Marks a ticket that holds an address for the old value (0 to discard it) instead of a slot
/// number. Only CPU producers use it; a kernel's tickets never get this high.
pub(super) const ADDRESSED: u64 = 1 << 55;

/// The operation and its operand.
#[inline]
fn meaning(amo: Amo) -> Result<(AtomicOp, u64)> {
    let op = match amo.code {
        Code::Inc | Code::FetchInc if !amo.float => return Ok((AtomicOp::Add, 1)),
        Code::Add | Code::FetchAdd | Code::SignalAdd if amo.float => AtomicOp::FloatAdd,
        Code::Add | Code::FetchAdd | Code::SignalAdd => AtomicOp::Add,
        Code::Set | Code::Swap | Code::Signal | Code::SignalSet => AtomicOp::Swap,
        Code::And | Code::FetchAnd => AtomicOp::And,
        Code::Or | Code::FetchOr => AtomicOp::Or,
        Code::Xor | Code::FetchXor => AtomicOp::Xor,
        Code::Fetch => AtomicOp::Fetch,
        Code::CompareSwap => AtomicOp::CompareSwap,
        Code::Ack | Code::Inc | Code::FetchInc => {
            return Err(Error::Unsupported {
                what: "an acknowledgement, or a floating-point increment, as an atomic",
                remedy: "use the calls of NVSHMEM's API, none of which sends one",
            });
        }
    };
    Ok((op, amo.operand))
}

/// The command for an atomic of 4 or 8 bytes at the symmetric `offset`.
#[inline]
pub(super) fn command(amo: Amo, offset: u64) -> Result<Command> {
    let (pe, value, len) = (amo.target.pe, amo.operand, amo.len);
    match amo.code {
        // A barrier stores increasing numbers to one word with no fence between them. Sending each
        // as the signal of an empty put keeps them in order.
        Code::Signal if len == 8 => {
            let signal = Some(Signal { offset, op: SignalOp::Set, value });
            return Ok(Action::Put { pe, offset, source: 0, len: 0, signal }.into());
        }
        Code::Signal | Code::SignalSet => {
            return Ok(Action::Store { pe, offset, value, len }.into());
        }
        _ => {}
    }
    let (op, operand) = meaning(amo)?;
    let width = if len == 4 { Width::Bits32 } else { Width::Bits64 };
    let atomic = Atomic::new(op, width, operand).expecting(amo.comparand);
    let (result, reply) = match amo.ticket.checked_sub(ADDRESSED) {
        _ if !amo.code.fetches() => (None, None),
        Some(address) => ((address != 0).then_some(address), None),
        None => (None, Some(Token::Fetch { ticket: amo.ticket }.into())),
    };
    Ok(Command::new(Action::Atomic { pe, offset, atomic, result }, reply))
}

/// Emulates a 16-bit atomic, which no transport has, by compare-and-swap on the enclosing 32-bit
/// word. The request stays at the head of the ring until a swap succeeds, so fences and quiets
/// cover it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Narrow {
    Idle,
    Asked { expected: u64 },
    Answered { expected: u64, found: Result<u64> },
}

impl Narrow {
    /// Returns the next command for this request, and how many ring words it consumes: none until
    /// the last step, and then all `words`.
    #[cold]
    pub fn step(
        &mut self,
        ring: &Ring<'_>,
        amo: Amo,
        offset: u64,
        words: u64,
    ) -> Result<Option<(Command, u64)>> {
        if !offset.is_multiple_of(2) {
            return Err(Error::Misaligned { offset, align: 2 });
        }
        let (pe, shift) = (amo.target.pe, 8 * (offset & 2));
        let part = |word: u64| word >> shift & mask(2);
        let expected = match *self {
            Self::Idle => 0,
            Self::Asked { .. } => return Ok(None),
            Self::Answered { expected, found: Ok(found) } if found != expected => found,
            Self::Answered { found, .. } => {
                *self = Self::Idle;
                if amo.code.fetches() {
                    deliver(ring, amo.ticket, found.map(part));
                } else {
                    found?;
                }
                // Ring words are consumed only with a command, so return a harmless fence.
                return Ok(Some((Action::Fence(Peers::One(pe)).into(), words)));
            }
        };
        let new = expected & !(mask(2) << shift) | apply(amo, part(expected))? << shift;
        let atomic = Atomic::new(AtomicOp::CompareSwap, Width::Bits32, new).expecting(expected);
        let action = Action::Atomic { pe, offset: offset & !3, atomic, result: None };
        *self = Self::Asked { expected };
        Ok(Some((Command::new(action, Some(Token::Narrow.into())), 0)))
    }

    pub fn answer(&mut self, found: Result<u64>) {
        if let Self::Asked { expected } = *self {
            *self = Self::Answered { expected, found };
        }
    }
}

/// The value of a 16-bit variable after `amo` is applied to `old`.
fn apply(amo: Amo, old: u64) -> Result<u64> {
    let float = |bits: u64| f16::from_bits(bits as u16);
    Ok(match meaning(amo)? {
        (AtomicOp::FloatAdd, operand) => (float(old) + float(operand)).to_bits().into(),
        (op, operand) => {
            Atomic::new(op, Width::Bits32, operand).expecting(amo.comparand).apply(old) & mask(2)
        }
    })
}
