//! The exchange: the one protocol by which a team's members synchronise.
//!
//! It is a dissemination barrier. In the round with distance `d` = 1, 2, 4, … a member sends one
//! word to the rank `d` above it and waits for the word of the rank `d` below. No member leaves
//! before all have entered, so a sender is at most one message ahead of its receiver, as
//! [`Messages`] need.
//!
//! A team that spans machines goes [through their leaders](super::by_machine) instead. Members may
//! be in different calls by mistake, so a call's first exchange always takes the team's usual
//! route. Once that has shown that they agree, a later exchange may be *flat*, which is the pattern
//! above.
//!
//! A member that has an error, or sees a call signature other than its own, still runs every round
//! and passes the error on. All members thus fail together and stay in step.

use core::sync::atomic::Ordering::Relaxed;

use super::Run;
use super::abandoned::Inquiry;
use super::machines::Group;
use super::messages::{InlineData, Messages};
use super::payload::Payload;
use crate::link::Work;
use crate::wait::Doorbell;
use crate::{Awaited, Completion, Error, Peers, Result, Transfer};

const FOLDED_BITS: u32 = 40;
/// The largest number that an exchange carries.
pub(crate) const MAX_FOLDED: u64 = (1 << FOLDED_BITS) - 1;
const SIGNATURE: u64 = ((1 << 21) - 1) << FOLDED_BITS;
/// Set when the low bits hold an error, and not a number.
const BAD_NEWS: u64 = 1 << 61;

/// How members' numbers are combined.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fold {
    Min,
    Max,
    And,
    /// The number that all have, or else [`MAX_FOLDED`].
    Same,
    /// The sum over ranks up to and including this one.
    RunningSum,
    /// The sum over the ranks that this one has heard of so far, directly or not.
    Sum,
}

fn encode(news: &Error) -> u64 {
    BAD_NEWS
        | match *news {
            Error::CallMismatch { pe } => 1 << 32 | pe as u64,
            Error::PeerFinished { pe } => 2 << 32 | pe as u64,
            Error::PeerFailed { pe } => 3 << 32 | pe as u64,
            Error::TeamAbandoned { pe } => 4 << 32 | pe as u64,
            Error::FailedElsewhere { pe } => pe as u64,
            _ => unreachable!("a member's own error travels as `FailedElsewhere`"),
        }
}

fn decode(word: u64) -> Error {
    let pe = word as u32 as usize;
    match (word & MAX_FOLDED) >> 32 {
        1 => Error::CallMismatch { pe },
        2 => Error::PeerFinished { pe },
        3 => Error::PeerFailed { pe },
        4 => Error::TeamAbandoned { pe },
        _ => Error::FailedElsewhere { pe },
    }
}

/// One member's partners in one round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    /// The PE that it sends to, and the PE that it receives from.
    pub(super) to: Option<usize>,
    pub(super) from: Option<usize>,
    /// Its position among the members that take part, and their number.
    pub(super) position: usize,
    pub(super) size: usize,
    pub(super) distance: usize,
}

/// How many rounds it takes to reach this many members, if each doubles the distance.
pub(super) fn rounds_for(members: usize) -> u32 {
    members.next_power_of_two().ilog2()
}

impl Round {
    /// The round in which each of `group` sends to the member `distance` above it.
    #[inline(always)]
    pub(super) fn among(group: Group<'_>, position: usize, distance: usize) -> Self {
        let size = group.size;
        let above = position + distance - if position + distance < size { 0 } else { size };
        let below = position + if position >= distance { 0 } else { size } - distance;
        Self { to: Some(group.pe(above)), from: Some(group.pe(below)), position, size, distance }
    }
}

/// One member's state in an exchange.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exchange {
    fold: Fold,
    pub(super) payload: Payload,
    /// The offset of the payload's buffer, and whether the payload travels inside the messages.
    buffer: u64,
    is_inline: bool,
    signature: u64,
    number: u64,
    /// The first error seen, encoded as the word that passes it on.
    news: Option<u64>,
    is_flat: bool,
    /// How many rounds have ended.
    round: u32,
    /// Whether this member has sent its message of the present round.
    has_sent: bool,
}

impl Exchange {
    #[inline(always)]
    pub(super) fn is_all_good(&self) -> bool {
        self.news.is_none()
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    /// Makes `scratch` the buffer that receives the payload. The caller then sets the payload round
    /// by round.
    pub(super) fn into_scratch(self, scratch: u64) -> Self {
        Self { buffer: scratch, ..self }
    }

    /// Makes the exchange flat, so that it ignores which members share a machine.
    pub(super) fn flat(self) -> Self {
        Self { is_flat: true, ..self }
    }

    #[inline(always)]
    fn distance(&self) -> usize {
        1 << self.round
    }

    #[inline(always)]
    fn end_round(&mut self) {
        self.round += 1;
        self.has_sent = false;
    }

    #[inline(always)]
    fn report(&mut self, news: Error) {
        self.news.get_or_insert(encode(&news));
    }

    /// Combines the word received from `pe`, or records the error that says it will send none.
    #[inline(always)]
    fn hear(&mut self, rank: usize, pe: usize, heard: Result<u64>) {
        match heard {
            Err(news) => self.report(news),
            Ok(word) if word & BAD_NEWS != 0 => self.report(decode(word)),
            Ok(word) if word & SIGNATURE != self.signature => {
                self.report(Error::CallMismatch { pe })
            }
            Ok(_) => {}
        }
        let (mine, theirs) = (self.number, heard.unwrap_or(0) & MAX_FOLDED);
        self.number = match self.fold {
            Fold::Min => mine.min(theirs),
            Fold::Max => mine.max(theirs),
            Fold::And => mine & theirs,
            Fold::Same if mine == theirs => mine,
            Fold::Same => MAX_FOLDED,
            Fold::RunningSum if rank < self.distance() => mine,
            Fold::RunningSum | Fold::Sum => (mine + theirs).min(MAX_FOLDED),
        };
    }
}

impl Run<'_> {
    /// An exchange that carries nothing but each member's `outcome`. It fails on all if on one.
    #[inline]
    pub(crate) async fn sync<T>(&self, outcome: Result<T>) -> Result<T> {
        self.exchange(outcome.as_ref().err().copied(), Fold::Max, 0, Payload::None).await?;
        outcome
    }

    /// A [`sync`](Self::sync) that also combines one number from each member. A sum needs a flat
    /// exchange, so the members must have [met](Self::meet).
    pub(crate) async fn fold<T>(
        &self,
        outcome: Result<T>,
        fold: Fold,
        number: u64,
    ) -> Result<(u64, T)> {
        let number =
            self.exchange(outcome.as_ref().err().copied(), fold, number, Payload::None).await?;
        Ok((number, outcome?))
    }

    #[inline]
    pub(super) async fn exchange(
        &self,
        own_error: Option<Error>,
        fold: Fold,
        number: u64,
        payload: Payload,
    ) -> Result<u64> {
        let mut exchange = self.open(own_error.as_ref(), fold, number, payload);
        if !(self.task.blocks && self.spin_through_rounds(&mut exchange)) {
            self.finish(&mut exchange).await?;
        }
        match own_error {
            None => self.verdict(&exchange),
            Some(error) => {
                // `verdict` is still called, since it may have to mark the team as unusable.
                let _ = self.verdict(&exchange);
                Err(error)
            }
        }
    }

    /// The result of an exchange that has run all its rounds.
    #[inline(always)]
    pub(super) fn verdict(&self, exchange: &Exchange) -> Result<u64> {
        exchange.news.map_or(Ok(exchange.number), |news| Err(self.note_bad_news(decode(news))))
    }

    /// Makes the team unusable if a member has gone, so that its later collectives give the same
    /// error at once. Otherwise the remaining members could get more than one message ahead of each
    /// other. An active set has no state of its own to mark.
    #[cold]
    fn note_bad_news(&self, news: Error) -> Error {
        if let Error::PeerFinished { pe } | Error::PeerFailed { pe } | Error::TeamAbandoned { pe } =
            news
            && self.team.rank_of(pe).is_some()
            && !self.team.is_active_set()
        {
            *self.world.slots[self.team.slot].missing_member.lock() = Some(news);
            self.in_step.set(false);
        }
        self.world.report(news)
    }

    #[inline(always)]
    pub(super) fn open(
        &self,
        own_error: Option<&Error>,
        fold: Fold,
        number: u64,
        payload: Payload,
    ) -> Exchange {
        let (buffer, is_inline) = match payload {
            Payload::None => (0, false),
            _ => (self.next_scratch(), self.is_inline(payload)),
        };
        let is_flat = self.team.machines.is_none()
            || !matches!(payload, Payload::None)
            || matches!(fold, Fold::RunningSum);
        // A set of all members counts too, since some may be calling the team itself by mistake.
        if self.team.is_whole() {
            let parity = &self.world.slots[self.team.slot].parity;
            parity.store(!parity.load(Relaxed), Relaxed);
        }
        self.in_step.set(false);
        let news = own_error.map(|error| encode(&self.news_of(error)));
        let (number, signature) = (number.min(MAX_FOLDED), self.signature >> 3 & SIGNATURE);
        Exchange {
            fold,
            payload,
            buffer,
            is_inline,
            signature,
            number,
            news,
            is_flat,
            round: 0,
            has_sent: false,
        }
    }

    /// The error that the other members are given for this member's `error`.
    #[inline(always)]
    fn news_of(&self, error: &Error) -> Error {
        match error {
            Error::PeerFailed { .. } | Error::PeerFinished { .. } => *error,
            _ => Error::FailedElsewhere { pe: self.world.pe },
        }
    }

    /// Passes on an error that this member has had between two rounds.
    pub(super) fn report_own(&self, exchange: &mut Exchange, error: &Error) {
        exchange.report(self.news_of(error));
    }

    /// The present round of `exchange`, unless all have ended.
    #[inline(always)]
    fn round(&self, exchange: &Exchange) -> Option<Round> {
        if exchange.is_flat {
            self.flat_round(exchange)
        } else {
            self.round_by_machine(exchange.round)
        }
    }

    #[inline(always)]
    fn flat_round(&self, exchange: &Exchange) -> Option<Round> {
        let (team, distance) = (self.team, exchange.distance());
        (distance < team.size()).then(|| Round::among(Group::whole(team), team.rank(), distance))
    }

    /// Does as many rounds as need only stores and a short spin. Returns whether the exchange is done.
    #[inline(always)]
    pub(super) fn spin_through_rounds(&self, exchange: &mut Exchange) -> bool {
        let context = &self.task.context;
        if !exchange.is_flat {
            return false;
        }
        while let Some(round @ Round { to: Some(to), from: Some(from), .. }) =
            self.flat_round(exchange)
        {
            let Some(outbox) = self.outbox(to) else { return false };
            // SAFETY: the only buffer is in the control segment, and a message's word is aligned.
            if !unsafe { context.try_mapped(&self.message(exchange, round, to, outbox)) } {
                return false;
            }
            outbox.advance();
            // Polls once before ringing the doorbell, whose fence would delay the poll.
            let inline_data = self.inline_data_due(exchange);
            let word = self.take_message(from, false, inline_data);
            self.world.ring(Doorbell::of_message(self.world.pe, to));
            let poll = || self.take_message(from, false, inline_data);
            let Some(word) = word.or_else(|| self.world.spin_before_sleep(poll)) else {
                exchange.has_sent = true;
                return false;
            };
            exchange.hear(self.team.rank(), from, Ok(word));
            exchange.end_round();
        }
        self.in_step.set(true);
        true
    }

    /// Runs the remaining rounds, on any path.
    pub(super) fn finish(&self, exchange: &mut Exchange) -> impl Future<Output = Result<()>> {
        self.advance(exchange, u32::MAX)
    }

    /// Runs the exchange until `rounds` rounds have ended, or all have.
    pub(super) async fn advance(&self, exchange: &mut Exchange, rounds: u32) -> Result<()> {
        self.task.begin_collective(self.call, self.team);
        while let Some(round) = self.round(exchange) {
            if exchange.round >= rounds {
                return Ok(());
            }
            if let Some(to) = round.to.filter(|_| !exchange.has_sent) {
                match self.send(exchange, round, to).await {
                    // If the receiver has finished, pass that error on but still run the remaining
                    // rounds.
                    Err(Error::PeerFinished { .. }) => exchange.report(self.world.gone_error(to)),
                    outcome => outcome?,
                }
                exchange.has_sent = true;
                self.wake(to).await;
            }
            if let Some(from) = round.from {
                let heard = self.receive(from, exchange).await?;
                exchange.hear(self.team.rank(), from, heard);
            }
            exchange.end_round();
        }
        self.in_step.set(true);
        Ok(())
    }

    async fn send(&self, exchange: &Exchange, round: Round, to: usize) -> Result<()> {
        let outbox = match self.outbox(to) {
            Some(outbox) => outbox,
            None => self.bind_lane(to).await?,
        };
        if !self.task.context.is_direct() {
            self.world.slots[self.team.slot].used_ring.store(true, Relaxed);
        }
        let mut message = self.message(exchange, round, to, outbox);
        if exchange.is_inline {
            message = self.tag_inline_data(message).await?;
        }
        // SAFETY: the only buffer is in the control segment, and a message's word is aligned.
        unsafe { self.task.start(message, false) }.await?;
        outbox.advance();
        Ok(())
    }

    /// Wakes the member `pe`, if it sleeps, once this member's message has arrived.
    async fn wake(&self, pe: usize) {
        if !self.task.context.is_direct() && self.world.shares_doorbells_with(pe) {
            // A proxy delivers the message, so wait for that. If it fails, the following wait
            // reports why.
            let _ = self.task.flush(Peers::One(pe), Completion::Remote).await;
        }
        self.world.ring(Doorbell::of_message(self.world.pe, pe));
    }

    /// What this member sends in the present round.
    #[inline(always)]
    fn message(&self, exchange: &Exchange, round: Round, to: usize, outbox: Messages<'_>) -> Work {
        let signal = outbox.signal(exchange.news.unwrap_or(exchange.signature | exchange.number));
        let load = exchange.payload.load(round.position, round.size, round.distance);
        let Some((len, place)) = load.filter(|_| exchange.news.is_none()) else {
            return Work::signal(to, signal);
        };
        let offset = match exchange.is_inline {
            true => outbox.inline_data(),
            false => self.offset_on(to, exchange.buffer) + place as u64,
        };
        let from = match exchange.payload {
            Payload::Piece { from, .. } => from,
            _ => exchange.buffer,
        };
        let transfer = Transfer::Put { source: self.world.control_address(from), len };
        Work { pe: to, offset, transfer, signal: Some(signal) }
    }

    /// Where to copy the inline data that this round's message brings, if the call succeeds.
    #[inline(always)]
    fn inline_data_due(&self, exchange: &Exchange) -> InlineData {
        if !exchange.is_inline {
            return None;
        }
        let (rank, size, distance) = (self.team.rank(), self.team.size(), exchange.distance());
        let sender = if rank >= distance { rank - distance } else { rank + size - distance };
        let (len, place) = exchange.payload.load(sender, size, distance)?;
        Some((self.world.control_address(exchange.buffer + place as u64), len))
    }

    /// Waits for the next word from `pe`. The inner error means that it will never send one.
    #[inline]
    fn receive(&self, pe: usize, exchange: &Exchange) -> impl Future<Output = Result<Result<u64>>> {
        let (mut inquiry, mut polls) = (Inquiry::default(), 0_u32);
        self.task.until(move || {
            let inline_data = self.inline_data_due(exchange);
            if let Some(word) = self.take_message(pe, false, inline_data) {
                return Ok(Some(Ok(word)));
            }
            polls = polls.wrapping_add(1);
            // The inquiry reads the clock, which costs more than the rest of a poll.
            let is_abandoned = (polls.is_multiple_of(64) || self.task.polls_seldom())
                && self.is_abandoned_by(pe, &mut inquiry);
            self.task.awaited.set(Awaited::Collective { pe });
            let failure = self.check_members();
            let news = match self.world.wait.farewell(pe) {
                Some(_) => Some(self.world.gone_error(pe)),
                None => is_abandoned.then_some(Error::TeamAbandoned { pe }),
            };
            // Reads again, since a PE's last word may have arrived just before the news that it has
            // gone.
            match self.take_message(pe, true, inline_data) {
                None if failure.is_ok() && news.is_none() => {
                    if self.world.shares_doorbells_with(pe) {
                        self.task.sleeper.expect(Doorbell::of_message(pe, self.world.pe));
                    }
                    self.task.obstacle.set(self.awaited_message(pe));
                    Ok(None)
                }
                None => failure.map(|()| news.map(Err)),
                Some(word) => Ok(Some(Ok(word))),
            }
        })
    }

    #[inline]
    pub(super) fn check_members(&self) -> Result<()> {
        self.world.check_failures(|pe| self.team.rank_of(pe).is_some())
    }
}
