//! Reply tokens, which say where a command's result goes, and the result slots.
//!
//! A slot is a value and then a flag. For the ticket on lap `n` of the slots, the flag is `2n` while
//! the slot is free and `2n + 1` once the value is there. The producer then makes it `2n + 2`.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_core::Result;
use farput_core::queue::{Ring, Word, status};

/// A flag with this bit holds a failure's status code, and the slot's value is then the PE. Only
/// CPU producers are given one.
const FAILED: u64 = 1 << 63;

/// Identifies a command when the proxy replies to it. Positions are multiples of 8, which leaves
/// three bits for the variant.
#[derive(Clone, Copy, Debug)]
pub(super) enum Token {
    Fetch { ticket: u64 },
    Quiet { end: u64 },
    QuietInRing { start: u64 },
    Narrow,
}

impl From<Token> for u64 {
    #[inline(always)]
    fn from(token: Token) -> Self {
        match token {
            Token::Fetch { ticket } => ticket << 3,
            Token::Quiet { end } => end | 1,
            Token::QuietInRing { start } => start | 2,
            Token::Narrow => 3,
        }
    }
}

impl From<u64> for Token {
    #[inline(always)]
    fn from(token: u64) -> Self {
        match token & 7 {
            0 => Self::Fetch { ticket: token >> 3 },
            1 => Self::Quiet { end: token & !7 },
            2 => Self::QuietInRing { start: token & !7 },
            _ => Self::Narrow,
        }
    }
}

/// Returns the slot for `ticket`, and the flag value which means that it is free for that ticket.
#[inline]
pub(super) fn slot<'q>(ring: &Ring<'q>, ticket: u64) -> (&'q [Word; 2], u64) {
    let slots = ring.replies.as_chunks().0;
    let count = slots.len() as u64;
    (&slots[(ticket % count) as usize], 2 * (ticket / count))
}

#[inline]
pub(super) fn deliver(ring: &Ring<'_>, ticket: u64, outcome: Result<u64>) {
    let ([value, flag], free) = slot(ring, ticket);
    let failure = |(code, [pe, ..]): (u64, [u64; 3])| (pe, FAILED | code);
    let (old, state) = outcome.map_or_else(|e| failure(status::encode(&e)), |old| (old, free + 1));
    value.store(old, Relaxed);
    ring.flush();
    // Orders the value before the flag, for the producer.
    flag.store(state, Release);
}

/// The result that [`deliver`] stored for `ticket`, or `None` if it has not yet.
#[inline]
pub(super) fn delivered(ring: &Ring<'_>, ticket: u64) -> Option<Result<u64>> {
    let ([value, flag], free) = slot(ring, ticket);
    let state = flag.load(Acquire);
    (state > free).then(|| match (state & FAILED, value.load(Relaxed)) {
        (0, old) => Ok(old),
        (_, pe) => Err(status::decode(state & !FAILED, [pe, 0, 0])),
    })
}
