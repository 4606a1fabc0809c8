//! One context's view of the connections, which it shares with the PE's other contexts.

use std::ops::Range;

use farput_core::{Completion, Endpoint, Error, Operation, Peers, Result, Start, Ticket};

use crate::engine::{Engine, Peer, Queued};
use crate::requester::Owner;
use crate::service::Shared;

/// After holding back this many requests, an endpoint notes that it is streaming.
const STREAM: u32 = 64;

/// An endpoint's operations to one PE that are not known to be complete. A connection completes
/// its requests in order, so a few numbers describe them all.
struct InFlight {
    pe: usize,
    /// The request number of the first.
    first: u64,
    /// Those with tickets below this are complete.
    oldest: Ticket,
    /// The ticket and request number of the last.
    newest: (Ticket, u64),
    /// What `newest` was when a test first failed. Later operations do not delay that test.
    awaited: Option<(Ticket, u64)>,
    /// Whether the connection may still have a buffer of one of them.
    may_borrow: bool,
}

impl InFlight {
    /// Whether those up to `ticket` have reached `level`.
    fn test(
        &mut self,
        peer: &Peer,
        owner: Owner,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        let (requests, done) = (&peer.requests, peer.requests.done());
        if let Some(refusal) = requests.refusal(owner, self.first) {
            let (pe, offset, len) = (self.pe, refusal.offset, refusal.len);
            return Err(Error::NotSymmetric { pe, offset, len });
        }
        if let Some((awaited, _)) = self.awaited.take_if(|(_, number)| *number <= done) {
            self.oldest = awaited + 1;
        }
        if self.newest.1 <= done || ticket < self.oldest {
            return Ok(true);
        }
        if peer.is_lost()? {
            return Ok(false);
        }
        if level == Completion::Remote {
            self.awaited.get_or_insert(self.newest);
            return Ok(false);
        }
        let is_free = !requests.borrows(owner, ticket);
        self.may_borrow &= !is_free || ticket < self.newest.0;
        Ok(is_free)
    }
}

pub struct TcpEndpoint<'a> {
    shared: &'a Shared,
    owner: Owner,
    in_flight: Vec<InFlight>,
    /// For each PE, 1 more than its index in `in_flight`, or 0.
    places: Vec<u32>,
    /// The peers with requests that are held back because the caller has promised more.
    promised: Option<Peers>,
    held_back: u32,
    /// How many of the engine's cut links have been reported here.
    cuts_reported: usize,
}

impl<'a> TcpEndpoint<'a> {
    pub fn new(shared: &'a Shared, owner: Owner) -> Self {
        let (in_flight, places) = Default::default();
        Self { shared, owner, in_flight, places, promised: None, held_back: 0, cuts_reported: 0 }
    }

    /// The indices in `in_flight` of `peers`.
    #[inline]
    fn indices(&self, peers: Peers) -> Range<usize> {
        match peers {
            Peers::All => 0..self.in_flight.len(),
            Peers::One(pe) => {
                let end = self.places.get(pe).map_or(0, |&place| place as usize);
                end.saturating_sub(1)..end
            }
        }
    }

    #[inline]
    fn record(&mut self, pe: usize, ticket: Ticket, queued: &Queued) {
        let newest = (ticket, queued.number);
        if let Some(index) = self.indices(Peers::One(pe)).next() {
            let in_flight = &mut self.in_flight[index];
            if in_flight.newest.1 <= queued.done {
                (in_flight.oldest, in_flight.awaited) = (ticket, None);
            }
            in_flight.newest = newest;
            in_flight.may_borrow |= queued.borrows;
            return;
        }
        let (first, oldest, may_borrow) = (queued.number, ticket, queued.borrows);
        self.in_flight.push(InFlight { pe, first, oldest, newest, awaited: None, may_borrow });
        self.places.resize(self.places.len().max(pe + 1), 0);
        self.places[pe] = self.in_flight.len() as u32;
    }

    /// Forgets the entry at `index`, whose place the last one takes.
    fn forget(&mut self, index: usize) {
        self.places[self.in_flight.swap_remove(index).pe] = 0;
        if let Some(moved) = self.in_flight.get(index) {
            self.places[moved.pe] = index as u32 + 1;
        }
    }

    /// A [`test`](Endpoint::test) of what is known already.
    fn has_reached(
        &mut self,
        engine: &mut Engine,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        let mut has_reached = true;
        for index in self.indices(peers).rev() {
            let in_flight = &mut self.in_flight[index];
            let peer = engine.peer(in_flight.pe);
            has_reached &= in_flight.test(peer, self.owner, ticket, level)?;
            if in_flight.newest.1 <= peer.requests.done() {
                self.forget(index);
            }
        }
        Ok(has_reached)
    }

    fn release(&mut self, engine: &mut Engine, peers: Peers, addresses: &Range<usize>) {
        for in_flight in &self.in_flight[self.indices(peers)] {
            engine.peer(in_flight.pe).requests.release(self.owner, addresses);
        }
    }
}

// SAFETY: only a `Requester` touches buffers, and only under the lock. `test` asks it which it still
// has; `abandon`, `release_buffer` and `drop` take them from it. In a forked child nothing can lock.
unsafe impl Endpoint for TcpEndpoint<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        let Operation { pe, offset, transfer, ticket, more, .. } = *operation;
        let engine = &mut *self.shared.lock()?;
        if pe == engine.own_pe {
            self.promised.take_if(|_| !more).inspect(|_| engine.send_held_back());
            let outside = Error::NotSymmetric { pe, offset, len: transfer.bytes() as u64 };
            let target = engine.segments.find(offset, transfer.bytes()).ok_or(outside)?;
            // SAFETY: `find` has checked the bounds, and the caller vouches for the rest.
            unsafe { transfer.execute(target) };
            return Ok(Start::Started);
        }
        // SAFETY: the caller keeps the buffer valid until this endpoint lets go of it.
        let Some(queued) = (unsafe { engine.start(operation, self.owner) })? else {
            return Ok(Start::Busy);
        };
        self.record(pe, ticket, &queued);
        let only_this = self.promised.is_none_or(|peers| peers == Peers::One(pe));
        if more && queued.is_held_back {
            self.promised = Some(if only_this { Peers::One(pe) } else { Peers::All });
        } else if !more && self.promised.take().is_some() && !only_this {
            engine.send_held_back();
        }
        if queued.is_held_back {
            self.held_back = self.held_back.wrapping_add(1);
            if self.held_back.is_multiple_of(STREAM) {
                self.shared.note_streaming(engine);
            }
        }
        self.shared.summon_if_needed(engine);
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        let may_borrow = || self.in_flight[self.indices(peers)].iter().any(|each| each.may_borrow);
        if level == Completion::Local && self.promised.is_none() && !may_borrow() {
            return Ok(true);
        }
        let engine = &mut *self.shared.lock()?;
        if self.promised.take().is_some() {
            engine.send_held_back();
        }
        if self.has_reached(engine, peers, ticket, level)? {
            return Ok(true);
        }
        self.shared.poll(engine)?;
        self.has_reached(engine, peers, ticket, level)
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        if let Ok(mut engine) = self.shared.lock() {
            self.release(&mut engine, peers, &(0..usize::MAX));
        }
        self.indices(peers).rev().for_each(|index| self.forget(index));
        true
    }

    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        if let Ok(mut engine) = self.shared.lock() {
            self.release(&mut engine, Peers::All, &addresses);
        }
        true
    }

    fn progress(&mut self) -> Result<()> {
        // Another thread that has the lock polls too, but may leave before it has sent our requests.
        let engine = match self.promised.take().is_some() {
            true => Some(self.shared.lock()?),
            false => self.shared.lock_if_free(),
        };
        let Some(mut engine) = engine else {
            self.shared.note_attempt();
            return Ok(());
        };
        self.shared.poll(&mut engine)?;
        if engine.has_losses {
            // A cut link also ends the waits of a PE that has nothing in flight.
            if let Some(&pe) = engine.cut.get(self.cuts_reported) {
                self.cuts_reported += 1;
                return Err(Error::PeerFailed { pe });
            }
            self.has_reached(&mut engine, Peers::All, Ticket::MAX, Completion::Local)?;
        }
        Ok(())
    }
}

impl Drop for TcpEndpoint<'_> {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.shared.lock() {
            engine.send_held_back();
            self.release(&mut engine, Peers::All, &(0..usize::MAX));
        }
    }
}
