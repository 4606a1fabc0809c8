//! The one protocol by which members hear from each other.
//!
//! In the round with distance `d` = 1, 2, 4, … a member sends one word to the rank `d` above it and
//! waits for the word of the rank `d` below. No member leaves before all have entered, so a sender
//! is at most one message ahead of its receiver: two words for each pair, used in turn, are enough
//! on any network. Messages are counted by pair, not by team, which is why active sets need no
//! set-up and a team's slot can be reused without being cleared.
//!
//! A member that has an error, or sees a signature other than its own, still does every round and
//! passes the bad news on. All members thus fail together and stay in step.

use core::sync::atomic::Ordering::Relaxed;

use super::Run;
use crate::link::Work;
use crate::memory::{load, store};
use crate::{Awaited, Error, PeerState, Result, Signal, SignalOp};

const PAYLOAD_BITS: u32 = 40;
/// The largest number that an exchange carries.
pub(super) const MAX_PAYLOAD: u64 = (1 << PAYLOAD_BITS) - 1;
const SIGNATURE: u64 = ((1 << 21) - 1) << PAYLOAD_BITS;
/// Set when the payload is bad news, not a number.
const BAD_NEWS: u64 = 1 << 61;
/// The top two bits count the pair's messages.
const COUNT_SHIFT: u32 = 62;

/// How members' numbers are combined.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fold {
    Min,
    Max,
    And,
    /// The sum over ranks up to and including this one.
    RunningSum,
}

/// The data that rides on an exchange, from scratch to scratch.
#[derive(Clone, Copy, Debug)]
pub(super) enum Freight {
    None,
    /// Each starts with its block first. It ends with block `i` from the rank `i` below it.
    Gather {
        block: usize,
    },
    /// The root starts with the bytes, and everyone ends with them.
    Spread {
        root: usize,
        len: usize,
    },
}

impl Freight {
    /// How many bytes go from the start of the sender's scratch, and where in the receiver's.
    fn load(self, rank: usize, size: usize, distance: usize) -> Option<(usize, usize)> {
        match self {
            Self::None => None,
            Self::Gather { block } => {
                Some((distance.min(size - distance) * block, distance * block))
            }
            Self::Spread { root, len } => {
                let from_root = (rank + size - root) % size;
                (from_root < distance && from_root + distance < size).then_some((len, 0))
            }
        }
    }
}

fn encode(news: &Error) -> u64 {
    BAD_NEWS
        | match *news {
            Error::CallMismatch { pe } => 1 << 32 | pe as u64,
            Error::PeerFinished { pe } => 2 << 32 | pe as u64,
            Error::PeerFailed { pe } => 3 << 32 | pe as u64,
            Error::FailedElsewhere { pe } => pe as u64,
            _ => unreachable!("a member's own error travels as `FailedElsewhere`"),
        }
}

fn decode(word: u64) -> Error {
    let pe = word as u32 as usize;
    match (word & MAX_PAYLOAD) >> 32 {
        1 => Error::CallMismatch { pe },
        2 => Error::PeerFinished { pe },
        3 => Error::PeerFailed { pe },
        _ => Error::FailedElsewhere { pe },
    }
}

impl Run<'_> {
    /// An exchange that carries nothing but each member's `outcome`. It fails on all if on one.
    #[inline]
    pub(crate) async fn sync<T>(&self, outcome: Result<T>) -> Result<T> {
        self.exchange(outcome.as_ref().err().copied(), Fold::Max, 0, Freight::None).await?;
        outcome
    }

    /// A [`sync`](Self::sync) that also combines one number from each member.
    pub(crate) async fn fold<T>(
        &self,
        outcome: Result<T>,
        fold: Fold,
        number: u64,
    ) -> Result<(u64, T)> {
        let number =
            self.exchange(outcome.as_ref().err().copied(), fold, number, Freight::None).await?;
        Ok((number, outcome?))
    }

    /// The scratch buffer of the next exchange, if `len` bytes can ride on it. A member that is
    /// outside an active set may be writing to the scratch already, so active sets have none.
    pub(super) fn scratch_for(&self, len: usize) -> Option<u64> {
        let size = self.world.control.scratch;
        let second = self.world.slots[self.team.slot].parity.load(Relaxed);
        (len <= size && !self.team.is_active_set())
            .then(|| self.area.scratch + u64::from(second) * size as u64)
    }

    #[inline]
    pub(super) async fn exchange(
        &self,
        own_error: Option<Error>,
        fold: Fold,
        number: u64,
        freight: Freight,
    ) -> Result<u64> {
        let (rank, size) = (self.team.rank(), self.team.size());
        let scratch = self.scratch_for(0);
        if scratch.is_some() {
            let parity = &self.world.slots[self.team.slot].parity;
            parity.store(!parity.load(Relaxed), Relaxed);
        }
        self.in_step.set(false);
        let mut news = own_error.map(|error| match error {
            Error::PeerFailed { .. } | Error::PeerFinished { .. } => error,
            _ => Error::FailedElsewhere { pe: self.world.pe },
        });
        let (mut number, signature) = (number.min(MAX_PAYLOAD), self.signature >> 3 & SIGNATURE);
        let mut distance = 1;
        while distance < size {
            let above =
                if rank + distance < size { rank + distance } else { rank + distance - size };
            let below = if rank >= distance { rank - distance } else { rank + size - distance };
            let (to, from) = (self.team.pe_of(above), self.team.pe_of(below));
            let cargo = scratch.zip(freight.load(rank, size, distance)).filter(|_| news.is_none());
            let work = self.message(to, news.as_ref().map_or(signature | number, encode), cargo);
            // SAFETY: the only buffer is scratch, which lasts as long as the world; flags are aligned.
            let sent = unsafe {
                self.task.context.try_mapped(&work)
                    || self.task.start(work, false).await.map(|_| true).or_else(finished)?
            };
            let heard = self.receive(from).await?;
            news = news.or(match heard {
                _ if !sent => Some(Error::PeerFinished { pe: to }),
                None => Some(Error::PeerFinished { pe: from }),
                Some(word) if word & BAD_NEWS != 0 => Some(decode(word)),
                Some(word) if word & SIGNATURE != signature => {
                    Some(Error::CallMismatch { pe: from })
                }
                Some(_) => None,
            });
            let theirs = heard.unwrap_or(0) & MAX_PAYLOAD;
            number = match fold {
                Fold::Min => number.min(theirs),
                Fold::Max => number.max(theirs),
                Fold::And => number & theirs,
                Fold::RunningSum if rank >= distance => (number + theirs).min(MAX_PAYLOAD),
                Fold::RunningSum => number,
            };
            distance *= 2;
        }
        self.in_step.set(true);
        own_error.or(news).map_or(Ok(number), Err)
    }

    /// Counts one more message to `pe` (`side` 0) or from it (`side` 1). Returns the count as the
    /// word's top bits, and which of the pair's two words the message uses, in bytes.
    #[inline]
    fn count(&self, pe: usize, side: u64) -> (u64, u64) {
        let counter = self.world.control_address(self.area.counts + 2 * pe as u64 + side);
        // SAFETY: a byte of the control segment.
        let count = unsafe { load(counter, 1) } + 1;
        // SAFETY: the same byte.
        unsafe { store(counter, count, 1) };
        (count << COUNT_SHIFT, count % 2 * 8)
    }

    /// The put of `cargo`, if there is any, followed by `word`.
    #[inline]
    fn message(&self, to: usize, word: u64, cargo: Option<(u64, (usize, usize))>) -> Work {
        let (count, turn) = self.count(to, 0);
        let offset = self.area.arrivals + 16 * self.world.pe as u64 + turn;
        let signal = Signal { offset, op: SignalOp::Set, value: count | word };
        match cargo {
            None => Work::signal(to, signal),
            Some((scratch, (len, place))) => {
                let transfer =
                    crate::Transfer::Put { source: self.world.control_address(scratch), len };
                Work { pe: to, offset: scratch + place as u64, transfer, signal: Some(signal) }
            }
        }
    }

    /// The next word from `pe`, or `None` if it has finished without sending it.
    #[inline]
    fn receive(&self, pe: usize) -> impl Future<Output = Result<Option<u64>>> {
        let (count, turn) = self.count(pe, 1);
        let address = self.world.control_address(self.area.arrivals + 16 * pe as u64 + turn);
        let arrived = move || {
            // SAFETY: an aligned word of the control segment.
            Some(unsafe { load(address, 8) }).filter(|word| (word ^ count) >> COUNT_SHIFT == 0)
        };
        self.task.awaited.set(Awaited::Collective { pe });
        self.task.until(move || {
            if let Some(word) = arrived() {
                return Ok(Some(Some(word)));
            }
            let failure = self.check_members();
            let finished = self.world.wait.peer(pe) == PeerState::Finished;
            // Read again: a PE's last word arrives before the news that it has gone.
            match arrived() {
                None => failure.map(|()| finished.then_some(None)),
                word => Ok(Some(word)),
            }
        })
    }

    #[inline]
    pub(super) fn check_members(&self) -> Result<()> {
        self.world.check_failures(|pe| self.team.rank_of(pe).is_some())
    }
}

/// A member that has finished is bad news to pass on, and no reason to leave the exchange.
fn finished(error: Error) -> Result<bool> {
    if matches!(error, Error::PeerFinished { .. }) { Ok(false) } else { Err(error) }
}
