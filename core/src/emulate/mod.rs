//! Atomics that the transport lacks.
//!
//! Where it has compare-and-swap of that width, the sender loops on that. Where it has not, the
//! target's CPU executes every atomic of the width, on a request that is put into its [`mailbox`].
//! No atomic is ever widened over a neighbouring word.

mod mailbox;

use core::ops::Range;
use core::ptr::NonNull;

use crate::lent::Lent;
use crate::memory::{load, store};
use crate::world::by_mail;
use crate::world::control::Control;
use crate::{
    Atomic, AtomicOp, Completion, Endpoint, Error, Operation, PeerState, Peers, Result, Start,
    Ticket, Transfer, World,
};
pub(crate) use mailbox::{Correspondent, MAILBOX_BYTES};

/// The most emulated atomics that a PE has in flight.
pub(crate) const EXCHANGES: usize = 16;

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

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// A compare-and-swap from this guess is to be started.
    Guess(u64),
    /// It is in flight.
    Swapping(u64, Ticket),
    /// This many words of the request have been sent.
    Mailing(usize),
    /// The target refused; the owner is yet to hear.
    Refused,
}

/// Runs a PE's emulated atomics, both those it sends and those it serves, on an endpoint of its own.
/// Any thread may step it, so an atomic never depends on the context that began it.
pub(crate) struct Agent {
    endpoint: Lent<dyn Endpoint>,
    last: Ticket,
    exchanges: [Option<(Request, Stage)>; EXCHANGES],
    /// The PE whose mailbox is looked at next.
    cursor: usize,
    /// How many gone peers the endpoint has abandoned.
    abandoned: usize,
}

// SAFETY: a request's result buffer may be written from any thread until the request ends.
unsafe impl Send for Agent {}

impl Agent {
    pub(crate) fn new(endpoint: Lent<dyn Endpoint>) -> Self {
        Self { endpoint, last: 0, exchanges: [None; EXCHANGES], cursor: 0, abandoned: 0 }
    }

    /// Takes a request, unless one to the same PE is in flight.
    ///
    /// # Safety
    ///
    /// The target is checked, and the result buffer stays valid until `pending` no longer reports
    /// the request or it is disowned.
    pub(crate) unsafe fn submit(&mut self, world: &World<'_>, request: Request) -> Result<Start> {
        self.step(world)?;
        let in_flight = |(other, stage): &(Request, Stage)| {
            other.pe == request.pe && !matches!(stage, Stage::Refused)
        };
        let taken = self.exchanges.iter().flatten().any(in_flight);
        let Some(index) = self.exchanges.iter().position(Option::is_none).filter(|_| !taken) else {
            return Ok(Start::Busy);
        };
        let by_mail = by_mail(&world.capabilities, request.atomic.width);
        self.exchanges[index] =
            Some((request, if by_mail { Stage::Mailing(0) } else { Stage::Guess(0) }));
        // From here the request is taken. An error will show again at the owner's next step.
        let _ = self.advance(world, index);
        Ok(Start::Started)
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
        for (request, stage) in self.exchanges.iter().flatten() {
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
        for (request, _) in self.exchanges.iter_mut().flatten() {
            if request.owner == Some(owner) && peers.contains(request.pe) {
                (request.owner, request.result) = (None, None);
            }
        }
    }

    /// Discards the results that would be written at these addresses.
    pub(crate) fn release_buffer(&mut self, addresses: &Range<usize>) {
        for (request, _) in self.exchanges.iter_mut().flatten() {
            request.result.take_if(|result| addresses.contains(&result.addr().get()));
        }
    }

    /// Whether all that this PE has sent on others' behalf has arrived.
    pub(crate) fn is_quiet(&mut self, world: &World<'_>) -> Result<bool> {
        let quiet = self.endpoint.test(Peers::All, self.last, Completion::Remote);
        let owes =
            |pe: usize| !world.is_gone(pe) && world.routes.peers[pe].correspondent.owes_answer();
        Ok(absorb_failure(world, quiet)? && !(0..world.size()).any(owes))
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
            for index in 0..EXCHANGES {
                worked |= self.exchanges[index].is_some() && self.advance(world, index)?;
            }
            Ok(worked)
        })();
        absorb_failure(world, worked)
    }

    /// Moves an exchange on if it can, and says whether there is one.
    fn advance(&mut self, world: &World<'_>, index: usize) -> Result<bool> {
        let Some((request, stage)) = self.exchanges[index] else { return Ok(false) };
        if world.is_gone(request.pe) || matches!(stage, Stage::Refused) {
            // It stays until its owner has seen that it is lost, and the endpoint has let go.
            if request.owner.is_none() && self.abandoned == world.gone_count() {
                self.exchanges[index] = None;
            }
            return Ok(false);
        }
        let next = match stage {
            Stage::Mailing(sent) => self.mail(world, &request, sent)?,
            _ => self.swap(
                world,
                &request,
                stage,
                world.control_address(Control::exchange_cell(index)),
            )?,
        };
        self.exchanges[index] = next.map(|stage| (request, stage));
        Ok(true)
    }

    /// One step of a compare-and-swap loop. Returns the next stage, if there is one.
    fn swap(
        &mut self,
        world: &World<'_>,
        request: &Request,
        stage: Stage,
        cell: NonNull<u8>,
    ) -> Result<Option<Stage>> {
        let (atomic, width) = (request.atomic, request.atomic.width);
        let guess = match stage {
            Stage::Swapping(guess, ticket) => {
                if !self.endpoint.test(Peers::One(request.pe), ticket, Completion::Remote)? {
                    return Ok(Some(stage));
                }
                // SAFETY: the cell is an aligned word of the control segment.
                let found = unsafe { load(cell, width.bytes()) };
                // An operation that would leave the value as it is has happened by reading it.
                if found == guess || atomic.apply(found) == found {
                    return Ok(finish(request, found));
                }
                found
            }
            Stage::Guess(guess) => guess,
            Stage::Mailing(_) | Stage::Refused => return Ok(Some(stage)),
        };
        let atomic =
            Atomic::new(AtomicOp::CompareSwap, width, atomic.apply(guess)).expecting(guess);
        let started = self.send(
            world,
            request.pe,
            request.offset,
            Transfer::Atomic { atomic, result: Some(cell) },
        )?;
        Ok(Some(if started { Stage::Swapping(guess, self.last) } else { Stage::Guess(guess) }))
    }

    /// Sends what is left of a request, then looks for its answer.
    fn mail(&mut self, world: &World<'_>, request: &Request, sent: usize) -> Result<Option<Stage>> {
        let sent = self.send_request(world, request, sent)?;
        // Read before the mailbox: a PE completes its answers before it finishes.
        let finished = world.wait.peer(request.pe) == PeerState::Finished;
        Ok(match mailbox::take_answer(world, request.pe) {
            Some(Some(old)) => finish(request, old),
            Some(None) => Some(Stage::Refused),
            None => {
                if finished {
                    world.mark_gone(request.pe);
                }
                Some(Stage::Mailing(sent))
            }
        })
    }

    /// Starts an operation whose only local buffer, if it has one, is in the control segment.
    fn send(
        &mut self,
        world: &World<'_>,
        pe: usize,
        offset: u64,
        transfer: Transfer,
    ) -> Result<bool> {
        let operation = Operation::new(pe, offset, transfer, self.last + 1);
        // SAFETY: the target is a checked word or a mailbox, and the control segment outlives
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
            self.exchanges.iter().flatten().any(|(_, stage)| matches!(stage, Stage::Swapping(..)));
        while swapping && !self.endpoint.abandon(Peers::All) {
            core::hint::spin_loop();
        }
    }
}

/// Hands over the old value. The exchange has no next stage.
fn finish(request: &Request, old: u64) -> Option<Stage> {
    if let Some(result) = request.result {
        // SAFETY: whoever submitted the request keeps the buffer valid until it is disowned.
        unsafe { store(result, old, request.atomic.width.bytes()) };
    }
    None
}

/// A peer's failure is recorded for those who depend on it, and is no error of the agent's.
fn absorb_failure(world: &World<'_>, outcome: Result<bool>) -> Result<bool> {
    if let Err(Error::PeerFailed { pe }) = outcome {
        world.mark_gone(pe);
        return Ok(false);
    }
    outcome
}
