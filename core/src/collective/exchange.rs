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

use core::pin::pin;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::Run;
use crate::link::Work;
use crate::memory::{load, store};
use crate::{Awaited, Error, PeerState, Result, Signal, SignalOp, Transfer, World};

const PAYLOAD_BITS: u32 = 40;
/// The largest number that an exchange carries.
pub(super) const MAX_PAYLOAD: u64 = (1 << PAYLOAD_BITS) - 1;
const SIGNATURE: u64 = ((1 << 21) - 1) << PAYLOAD_BITS;
/// Set when the payload is bad news, not a number.
const BAD_NEWS: u64 = 1 << 61;
/// The top two bits count the pair's messages.
const COUNT_SHIFT: u32 = 62;
/// The two counters that a member keeps for each PE.
const SENT: u64 = 0;
const SEEN: u64 = 1;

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
    #[inline(always)]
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

/// How far one member has got in an exchange.
struct Exchange {
    fold: Fold,
    freight: Freight,
    scratch: Option<u64>,
    signature: u64,
    number: u64,
    /// The first bad news, as the word that passes it on.
    news: Option<u64>,
    distance: usize,
    /// What the present round waits for, if it has sent its own message.
    awaited: Option<Arrival>,
}

impl Exchange {
    #[inline(always)]
    fn report(&mut self, news: Error) {
        self.news.get_or_insert(encode(&news));
    }

    /// Ends a round with the word of `pe`, or with none if it has finished.
    #[inline(always)]
    fn hear(&mut self, rank: usize, pe: usize, heard: Option<u64>) {
        match heard {
            None => self.report(Error::PeerFinished { pe }),
            Some(word) if word & BAD_NEWS != 0 => self.report(decode(word)),
            Some(word) if word & SIGNATURE != self.signature => {
                self.report(Error::CallMismatch { pe })
            }
            Some(_) => {}
        }
        let (mine, theirs) = (self.number, heard.unwrap_or(0) & MAX_PAYLOAD);
        self.number = match self.fold {
            Fold::Min => mine.min(theirs),
            Fold::Max => mine.max(theirs),
            Fold::And => mine & theirs,
            Fold::RunningSum if rank >= self.distance => (mine + theirs).min(MAX_PAYLOAD),
            Fold::RunningSum => mine,
        };
        self.distance *= 2;
    }

    #[inline(always)]
    fn verdict(&self) -> Result<u64> {
        self.news.map_or(Ok(self.number), |news| Err(decode(news)))
    }
}

/// A word that `pe` is to write at `offset` in the control segment, with these top bits.
#[derive(Clone, Copy)]
struct Arrival {
    pe: usize,
    offset: u64,
    count: u64,
}

impl Arrival {
    #[inline(always)]
    fn word(&self, world: &World<'_>) -> Option<u64> {
        // SAFETY: an aligned word of the control segment.
        let word = unsafe { load(world.control_address(self.offset), 8) };
        ((word ^ self.count) >> COUNT_SHIFT == 0).then_some(word)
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
    #[inline]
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
        let mut exchange = self.open(own_error.as_ref(), fold, number, freight);
        if !(self.task.blocks && self.hurry(&mut exchange)) {
            self.finish(&mut exchange).await?;
        }
        own_error.map_or_else(|| exchange.verdict(), Err)
    }

    /// A blocking [`sync`](Self::sync) of a member that has no error. Among mapped members it is
    /// little more than a store and a load, so it builds a future only if one keeps it waiting.
    #[inline(always)]
    pub(super) fn sync_blocking(&self) -> Result<()> {
        let mut exchange = self.open(None, Fold::Max, 0, Freight::None);
        if self.hurry(&mut exchange) {
            exchange.verdict().map(drop)
        } else {
            self.wait_out(exchange)
        }
    }

    #[inline(never)]
    fn wait_out(&self, mut exchange: Exchange) -> Result<()> {
        self.task.block_on(pin!(self.finish(&mut exchange)))?;
        exchange.verdict().map(drop)
    }

    #[inline(always)]
    fn open(
        &self,
        own_error: Option<&Error>,
        fold: Fold,
        number: u64,
        freight: Freight,
    ) -> Exchange {
        let scratch = self.scratch_for(0);
        if scratch.is_some() {
            let parity = &self.world.slots[self.team.slot].parity;
            parity.store(!parity.load(Relaxed), Relaxed);
        }
        self.in_step.set(false);
        let news = own_error.map(|error| match error {
            Error::PeerFailed { .. } | Error::PeerFinished { .. } => encode(error),
            _ => encode(&Error::FailedElsewhere { pe: self.world.pe }),
        });
        let (number, signature) = (number.min(MAX_PAYLOAD), self.signature >> 3 & SIGNATURE);
        Exchange { fold, freight, scratch, signature, number, news, distance: 1, awaited: None }
    }

    /// Does the rounds for which stores and a short spin are enough. Says whether that was all.
    #[inline(always)]
    fn hurry(&self, exchange: &mut Exchange) -> bool {
        let context = &self.task.context;
        while exchange.distance < self.team.size() {
            let (work, arrival) = self.round(exchange);
            // SAFETY: the only buffer is scratch, which lasts as long as the world; flags are aligned.
            if !unsafe { context.try_mapped(&work) } {
                return false;
            }
            self.count_round(work.pe, arrival.pe);
            let Some(word) = context.spin(|| arrival.word(self.world)) else {
                exchange.awaited = Some(arrival);
                return false;
            };
            exchange.hear(self.team.rank(), arrival.pe, Some(word));
        }
        self.in_step.set(true);
        true
    }

    /// Does the rounds that are left, on any path.
    async fn finish(&self, exchange: &mut Exchange) -> Result<()> {
        while exchange.distance < self.team.size() {
            let arrival = match exchange.awaited.take() {
                Some(arrival) => arrival,
                None => self.send(exchange).await?,
            };
            exchange.hear(self.team.rank(), arrival.pe, self.receive(arrival).await?);
        }
        self.in_step.set(true);
        Ok(())
    }

    async fn send(&self, exchange: &mut Exchange) -> Result<Arrival> {
        let (work, arrival) = self.round(exchange);
        self.count_round(work.pe, arrival.pe);
        // SAFETY: the only buffer is scratch, which lasts as long as the world; flags are aligned.
        match unsafe { self.task.start(work, false) }.await {
            // A member that has finished is bad news to pass on, and no reason to leave.
            Err(Error::PeerFinished { .. }) => exchange.report(Error::PeerFinished { pe: work.pe }),
            outcome => drop(outcome?),
        }
        Ok(arrival)
    }

    /// What this member sends in the present round, and what it then awaits.
    #[inline(always)]
    fn round(&self, exchange: &Exchange) -> (Work, Arrival) {
        let (rank, size, distance) = (self.team.rank(), self.team.size(), exchange.distance);
        let above = if rank + distance < size { rank + distance } else { rank + distance - size };
        let below = if rank >= distance { rank - distance } else { rank + size - distance };
        let (to, from) = (self.team.pe_of(above), self.team.pe_of(below));
        // A message's count is in its top bits, and picks one of its sender's two words.
        let place = |sender: usize, count: u64| {
            (self.area.arrivals + 16 * sender as u64 + count % 2 * 8, count << COUNT_SHIFT)
        };
        let (offset, count) = place(self.world.pe, self.next_count(to, SENT));
        let value = count | exchange.news.unwrap_or(exchange.signature | exchange.number);
        let signal = Signal { offset, op: SignalOp::Set, value };
        let cargo = exchange.scratch.zip(exchange.freight.load(rank, size, distance));
        let work = match cargo.filter(|_| exchange.news.is_none()) {
            None => Work::signal(to, signal),
            Some((scratch, (len, place))) => {
                let transfer = Transfer::Put { source: self.world.control_address(scratch), len };
                Work { pe: to, offset: scratch + place as u64, transfer, signal: Some(signal) }
            }
        };
        let (offset, count) = place(from, self.next_count(from, SEEN));
        (work, Arrival { pe: from, offset, count })
    }

    /// The byte that counts the messages [`SENT`] to `pe` or [`SEEN`] from it.
    #[inline(always)]
    fn counter(&self, pe: usize, side: u64) -> NonNull<u8> {
        self.world.control_address(self.area.counts + 2 * pe as u64 + side)
    }

    #[inline(always)]
    fn next_count(&self, pe: usize, side: u64) -> u64 {
        // SAFETY: a byte of the control segment.
        unsafe { load(self.counter(pe, side), 1) + 1 }
    }

    #[inline(always)]
    fn count_round(&self, to: usize, from: usize) {
        for (pe, side) in [(to, SENT), (from, SEEN)] {
            // SAFETY: a byte of the control segment.
            unsafe { store(self.counter(pe, side), self.next_count(pe, side), 1) };
        }
    }

    /// The awaited word, or `None` if its sender has finished without sending it.
    #[inline]
    fn receive(&self, arrival: Arrival) -> impl Future<Output = Result<Option<u64>>> {
        self.task.awaited.set(Awaited::Collective { pe: arrival.pe });
        self.task.until(move || {
            if let Some(word) = arrival.word(self.world) {
                return Ok(Some(Some(word)));
            }
            let failure = self.check_members();
            let finished = self.world.wait.peer(arrival.pe) == PeerState::Finished;
            // Read again: a PE's last word arrives before the news that it has gone.
            match arrival.word(self.world) {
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
