//! What the transport lacks: some atomics, and [`lists`] of places.
//!
//! Where it has compare-and-swap of an atomic's width, the sender loops on that ([`swap`]). Where it has
//! not, the target's CPU executes every atomic of the width, on a request that is put into its
//! [`mailbox`]. No atomic is ever widened over a neighbouring word.

mod list_lane;
pub(crate) mod lists;
mod mailbox;
mod swap;

use core::ops::Range;
use core::ptr::NonNull;

use crate::lent::Lent;
use crate::memory::store;
use crate::world::by_mail;
use crate::{
    Atomic, Completion, Endpoint, Error, Operation, Peers, Result, Start, Ticket, Transfer, Width,
    World,
};
pub(crate) use list_lane::ListLane;
pub(crate) use mailbox::{Correspondent, MAILBOX_BYTES};

/// The most emulated atomics that a PE has in flight.
pub(crate) const EXCHANGES: usize = u128::BITS as usize;

/// The most that it has in flight to one PE. A stalled PE thus leaves room for the others.
const EXCHANGES_TO_ONE: usize = EXCHANGES - 16;

/// How many answers to lists it sends at once.
const ANSWERS: usize = 8 * lists::LANES;

/// For how many PEs a step remembers that a test has failed.
const REMEMBERED_TESTS: usize = 8;

/// How many peers one step serves.
const SCAN: usize = 64;

/// An atomic to emulate, for the link numbered `owner`, under that link's `ticket`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) pe: usize,
    pub(crate) offset: u64,
    pub(crate) atomic: Atomic,
    pub(crate) result: Option<NonNull<u8>>,
    pub(crate) owner: Option<usize>,
    pub(crate) ticket: Ticket,
}

/// How far a request has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// An earlier request is for the same word, and its compare-and-swap may take this one along.
    Behind,
    /// A compare-and-swap from this guess is to be started.
    Guess(u64),
    /// One is in flight, for the first `count` requests on the word.
    Swapping { guess: u64, ticket: Ticket, count: u8 },
    /// It is this PE's request `number` to the target's mailbox, and `sent` of its words have gone.
    Mailing { number: u8, sent: u8 },
    /// The target refused; the owner is yet to hear.
    Refused,
    /// It is about to be removed.
    Done,
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
struct Exchange {
    request: Request,
    stage: Stage,
    /// Which cell of the control segment takes the result of its compare-and-swap.
    cell: u8,
}

impl Exchange {
    /// Hands over the old value.
    fn finish(&mut self, old: u64) {
        if let Some(result) = self.request.result {
            // SAFETY: whoever submitted the request keeps the buffer valid until it is disowned.
            unsafe { store(result, old, self.request.atomic.width.bytes()) };
        }
        self.stage = Stage::Done;
    }
}

/// Runs a PE's emulated atomics, and serves its peers' atomics and lists, on an endpoint of its own.
/// Any thread may step it, so an atomic never depends on the context that began it.
pub(crate) struct Agent {
    endpoint: Lent<dyn Endpoint>,
    last: Ticket,
    /// In the order of submission.
    exchanges: heapless::Vec<Exchange, EXCHANGES>,
    /// One bit for each cell that an exchange has.
    used_cells: u128,
    /// PEs and tickets that this step has found incomplete.
    incomplete: [Option<(usize, Ticket)>; REMEMBERED_TESTS],
    answers: heapless::Vec<lists::Answer, ANSWERS>,
    /// Whether it has put an answer's values since it was last quiet.
    has_lent: bool,
    /// The PE whose mailbox is looked at next.
    cursor: usize,
    /// How many gone peers the endpoint has abandoned.
    abandoned: usize,
}

// SAFETY: a request's result buffer may be written from any thread until the request ends.
unsafe impl Send for Agent {}

impl Agent {
    pub(crate) fn new(endpoint: Lent<dyn Endpoint>) -> Self {
        let (exchanges, answers) = (heapless::Vec::new(), heapless::Vec::new());
        Self {
            endpoint,
            last: 0,
            exchanges,
            used_cells: 0,
            incomplete: [None; REMEMBERED_TESTS],
            answers,
            has_lent: false,
            cursor: 0,
            abandoned: 0,
        }
    }

    /// Takes a request, if there is room for it.
    ///
    /// # Safety
    ///
    /// The target is checked, and the result buffer stays valid until `pending` no longer reports
    /// the request or it is disowned.
    pub(crate) unsafe fn submit(&mut self, world: &World<'_>, request: Request) -> Result<Start> {
        let Some(stage) = self.first_stage(world, &request) else {
            return self.step(world).map(|_| Start::Busy);
        };
        let cell = self.used_cells.trailing_ones() as u8;
        self.used_cells |= 1 << cell;
        self.exchanges.push(Exchange { request, stage, cell }).expect("there was room");
        // From here the request is taken. An error will show again at the owner's next step.
        let _ = self.advance(world, self.exchanges.len() - 1);
        self.remove_done();
        Ok(Start::Started)
    }

    /// The stage in which `request` begins, unless it must wait for room.
    fn first_stage(&self, world: &World<'_>, request: &Request) -> Option<Stage> {
        let to_same_pe = self.exchanges.iter().filter(|other| other.request.pe == request.pe);
        if self.exchanges.is_full() || to_same_pe.clone().count() >= EXCHANGES_TO_ONE {
            return None;
        }
        if by_mail(&world.capabilities, request.atomic.width) {
            return mailbox::take_number(world, request.pe, to_same_pe);
        }
        let is_behind = to_same_pe.into_iter().any(|other| other.request.shares_word(request));
        Some(if is_behind { Stage::Behind } else { Stage::Guess(0) })
    }

    fn remove_done(&mut self) {
        self.exchanges.retain(|exchange| {
            self.used_cells &= !(u128::from(exchange.stage == Stage::Done) << exchange.cell);
            exchange.stage != Stage::Done
        });
    }

    /// Whether `owner` has a request to `peers`, with a ticket up to `ticket`, that has not
    /// reached `level`.
    pub(crate) fn pending(
        &self,
        owner: usize,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        let mut pending = false;
        for Exchange { request, stage, .. } in &self.exchanges {
            if request.owner == Some(owner)
                && peers.contains(request.pe)
                && request.ticket <= ticket
            {
                if let Stage::Refused = stage {
                    let len = request.atomic.width.bytes() as u64;
                    return Err(Error::NotSymmetric {
                        pe: request.pe,
                        offset: request.offset,
                        len,
                    });
                }
                pending |= level == Completion::Remote || request.result.is_some();
            }
        }
        Ok(pending)
    }

    /// Lets `owner`'s requests to `peers` run on without anyone to take their results.
    pub(crate) fn disown(&mut self, owner: usize, peers: Peers) {
        for Exchange { request, .. } in &mut self.exchanges {
            if request.owner == Some(owner) && peers.contains(request.pe) {
                (request.owner, request.result) = (None, None);
            }
        }
    }

    /// Discards the results that would be written at these addresses.
    pub(crate) fn release_buffer(&mut self, addresses: &Range<usize>) {
        for Exchange { request, .. } in &mut self.exchanges {
            request.result.take_if(|result| addresses.contains(&result.addr().get()));
        }
    }

    /// Whether all that this PE has sent on others' behalf has arrived.
    pub(crate) fn is_quiet(&mut self, world: &World<'_>) -> Result<bool> {
        let quiet = self.endpoint.test(Peers::All, self.last, Completion::Remote);
        let owes =
            |pe: usize| !world.is_gone(pe) && world.routes.peers[pe].correspondent.owes_answer();
        let is_quiet = absorb_failure(world, quiet)? && self.answers.is_empty();
        self.has_lent &= !is_quiet;
        Ok(is_quiet && !(0..world.size()).any(owes))
    }

    pub(crate) fn step(&mut self, world: &World<'_>) -> Result<bool> {
        let gone = world.gone_count();
        if gone != self.abandoned {
            let mut peers = (0..world.size()).filter(|&pe| world.is_gone(pe));
            if !peers.all(|pe| self.endpoint.abandon(Peers::One(pe))) {
                return Ok(false);
            }
            self.abandoned = gone;
        }
        let worked = (|| {
            self.endpoint.progress()?;
            let mut worked = self.serve(world)?;
            for index in 0..self.exchanges.len() {
                worked |= self.advance(world, index)?;
            }
            Ok(worked)
        })();
        if !self.exchanges.is_empty() {
            self.incomplete = [None; REMEMBERED_TESTS];
            self.remove_done();
        }
        absorb_failure(world, worked)
    }

    /// Serves the next few peers, and says whether any had a request.
    fn serve(&mut self, world: &World<'_>) -> Result<bool> {
        let has_mail = by_mail(&world.capabilities, Width::Bits32)
            || by_mail(&world.capabilities, Width::Bits64);
        if !has_mail && !world.serves_lists() {
            return Ok(false);
        }
        let mut worked = false;
        for _ in 0..SCAN.min(world.size()) {
            let pe = if self.cursor + 1 == world.size() { 0 } else { self.cursor + 1 };
            self.cursor = pe;
            worked |= has_mail && self.serve_mailbox(world, pe)?;
            worked |= pe != world.pe && self.serve_lists(world, pe);
        }
        let is_answering = !self.answers.is_empty();
        self.send_answers(world)?;
        Ok(worked || is_answering)
    }

    /// Moves an exchange on if it can, and says whether it is still to be worked on.
    fn advance(&mut self, world: &World<'_>, index: usize) -> Result<bool> {
        let Exchange { request, stage, .. } = self.exchanges[index];
        if world.is_gone(request.pe) || stage == Stage::Refused {
            // It stays until its owner has seen that it is lost, and the endpoint has let go.
            if request.owner.is_none() && self.abandoned == world.gone_count() {
                self.exchanges[index].stage = Stage::Done;
            }
            return Ok(false);
        }
        match stage {
            Stage::Guess(guess) => self.start_swap(world, index, guess)?,
            Stage::Swapping { guess, ticket, count } => {
                if self.is_complete(request.pe, ticket)? {
                    self.end_swap(world, index, guess, count.into())?;
                }
            }
            Stage::Mailing { number, sent } => self.mail(world, index, number, sent)?,
            Stage::Behind | Stage::Refused | Stage::Done => {}
        }
        Ok(true)
    }

    /// Asks the endpoint, unless an earlier ticket for `pe` was incomplete in this very step. A test
    /// may cost as much as a round trip.
    fn is_complete(&mut self, pe: usize, ticket: Ticket) -> Result<bool> {
        let known = &mut self.incomplete[pe % REMEMBERED_TESTS];
        if known.is_some_and(|(same, earlier)| same == pe && earlier <= ticket) {
            return Ok(false);
        }
        let is_complete = self.endpoint.test(Peers::One(pe), ticket, Completion::Remote)?;
        if !is_complete {
            *known = Some((pe, ticket));
        }
        Ok(is_complete)
    }

    /// Starts an operation whose only local buffer, if it has one, is in the control segment.
    fn send(
        &mut self,
        world: &World<'_>,
        pe: usize,
        offset: u64,
        transfer: Transfer,
    ) -> Result<bool> {
        self.send_with(world, pe, offset, transfer, false)
    }

    /// The same, with the operation's [`more`](Operation::more).
    fn send_with(
        &mut self,
        world: &World<'_>,
        pe: usize,
        offset: u64,
        transfer: Transfer,
        more: bool,
    ) -> Result<bool> {
        let operation = Operation { pe, offset, transfer, ticket: self.last + 1, more };
        // SAFETY: the target is a checked word, a mailbox or a lane, and the control segment outlives
        // the agent's use of the endpoint, which `drop` ends.
        let started =
            !world.is_gone(pe) && unsafe { self.endpoint.start(&operation) }? == Start::Started;
        self.last += u64::from(started);
        Ok(started)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let swapping =
            self.exchanges.iter().any(|exchange| matches!(exchange.stage, Stage::Swapping { .. }));
        let is_lending = swapping
            || (self.has_lent
                && self.endpoint.test(Peers::All, self.last, Completion::Local) != Ok(true));
        while is_lending && !self.endpoint.abandon(Peers::All) {
            core::hint::spin_loop();
        }
    }
}

/// A peer's failure is recorded for those who depend on it, and is no error of the agent's.
fn absorb_failure(world: &World<'_>, outcome: Result<bool>) -> Result<bool> {
    if let Err(Error::PeerFailed { pe }) = outcome {
        world.mark_gone(pe);
        return Ok(false);
    }
    outcome
}
