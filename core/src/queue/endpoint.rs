//! A ring as an [`Endpoint`], so that a host context can take the path that a kernel takes.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{Encode, Producer, status};
use crate::{
    Action, Command, Completion, Endpoint, Error, Operation, Peers, Result, Start, Ticket,
    Transfer, Wait,
};

/// How many quiets an endpoint has in flight, each with a reply slot.
const PROBES: usize = 8;

/// A quiet that asks whether operations up to `ticket` are complete.
#[derive(Clone, Copy, Debug)]
struct Probe {
    peers: Peers,
    ticket: Ticket,
    /// The token of its reply, until that has come.
    awaited: Option<u64>,
}

/// Sends a context's operations through a ring. See
/// [`ContextState::through_ring`](crate::ContextState::through_ring).
///
/// A bad command, or giving up on a transfer, stops the ring for every endpoint that uses it.
pub struct RingEndpoint<'q, F: Encode, const SHARED: bool = true> {
    producer: Producer<'q, F, SHARED>,
    wait: &'q dyn Wait,
    group: usize,
    probes: [Option<Probe>; PROBES],
    /// The last ticket started, the last with a local buffer, and the last known complete.
    last: Ticket,
    last_with_buffer: Ticket,
    complete: Ticket,
    /// A fence that is written to the ring just before the next operation.
    fence: Option<Peers>,
    losses: u64,
}

impl<F: Encode, const SHARED: bool> core::fmt::Debug for RingEndpoint<'_, F, SHARED> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("RingEndpoint").field("last", &self.last).finish_non_exhaustive()
    }
}

impl<'q, F: Encode, const SHARED: bool> RingEndpoint<'q, F, SHARED> {
    /// Takes 8 of the ring's reply slots. Dropping it with a transfer in flight pauses on `wait`
    /// until the proxy has let go of the buffer.
    pub fn new(producer: Producer<'q, F, SHARED>, wait: &'q dyn Wait) -> Result<Self> {
        let (status, groups) =
            (producer.ring.status, (producer.ring.replies.len() / 2 / PROBES).min(64));
        let take =
            |used: u64| ((used.trailing_ones() as usize) < groups).then(|| used | (used + 1));
        let used =
            status.reply_groups.fetch_update(AcqRel, Acquire, take).or(Err(Error::Limit {
                what: "endpoints on one ring",
                need: groups as u64 + 1,
                limit: groups as u64,
                remedy: "drop one, or give the ring more reply slots",
            }))?;
        let (group, losses) = (used.trailing_ones() as usize, status.losses.load(Acquire));
        Ok(Self {
            producer,
            wait,
            group,
            probes: [None; PROBES],
            last: 0,
            last_with_buffer: 0,
            complete: 0,
            fence: None,
            losses,
        })
    }

    /// It is inlined into each caller, so that the encoding is specialised for that kind of action.
    #[inline(always)]
    fn send(&mut self, action: Action, ticket: Ticket, has_buffer: bool) -> Result<Start> {
        let started = self.producer.push(&action.into())?;
        if started == Start::Started {
            (self.last, self.last_with_buffer) =
                (ticket, if has_buffer { ticket } else { self.last_with_buffer });
        }
        Ok(started)
    }

    fn check_running(&self) -> Result<()> {
        self.producer.ring.status.fault().map_or(Ok(()), |fault| Err(fault.error))
    }

    /// Records the replies that have arrived. The proxy also answers a quiet for a failed peer,
    /// once it has released that peer's buffers.
    fn collect(&mut self) {
        self.producer.ring.flush();
        for probe in self.probes.iter_mut().flatten() {
            probe.awaited =
                probe.awaited.filter(|&token| F::answer(&self.producer.ring, token).is_none());
            if probe.awaited.is_none() && probe.peers == Peers::All {
                self.complete = self.complete.max(probe.ticket);
            }
        }
    }

    /// Whether the proxy has finished the operations to `peers` up to `ticket`. It sends a quiet to
    /// find out, unless one is already in flight.
    fn is_done(&mut self, peers: Peers, ticket: Ticket) -> Result<bool> {
        self.collect();
        let mut asked = self
            .probes
            .iter()
            .flatten()
            .filter(|probe| probe.peers == peers && probe.ticket >= ticket)
            .peekable();
        if ticket <= self.complete || asked.peek().is_some() {
            return Ok(ticket <= self.complete || asked.any(|probe| probe.awaited.is_none()));
        }
        // Reuses the slot with the oldest answer, which is the least likely to be needed again.
        let free = (0..PROBES)
            .filter(|&slot| self.probes[slot].is_none_or(|probe| probe.awaited.is_none()));
        if let Some(slot) = free.min_by_key(|&slot| self.probes[slot].map(|probe| probe.ticket)) {
            let awaited = Some(F::expect(&self.producer.ring, self.group * PROBES + slot));
            if self.producer.push(&Command::new(Action::Quiet(peers), awaited))? == Start::Started {
                self.probes[slot] = Some(Probe { peers, ticket: self.last, awaited });
            }
        }
        Ok(false)
    }
}

// SAFETY: the proxy answers a quiet only when the operations before it are complete or abandoned,
// and records a fault only when it has abandoned all. `drop` waits for one or the other.
unsafe impl<F: Encode, const SHARED: bool> Endpoint for RingEndpoint<'_, F, SHARED> {
    unsafe fn start(
        &mut self,
        &Operation { pe, offset, transfer, ticket, .. }: &Operation,
    ) -> Result<Start> {
        if self.producer.ring.status.fault.load(Relaxed) != status::OK {
            self.check_running()?;
        }
        if let Some(peers) = self.fence
            && self.producer.push(&Action::Fence(peers).into())? == Start::Busy
        {
            return Ok(Start::Busy);
        }
        self.fence = None;
        let address = |buffer: core::ptr::NonNull<u8>| buffer.as_ptr().expose_provenance() as u64;
        match transfer {
            Transfer::Store { value, len } => {
                self.send(Action::Store { pe, offset, value, len }, ticket, false)
            }
            Transfer::Put { source, len } => {
                let (source, len) = (address(source), len as u64);
                self.send(Action::Put { pe, offset, source, len, signal: None }, ticket, true)
            }
            Transfer::Get { destination, len } => {
                let (destination, len) = (address(destination), len as u64);
                self.send(Action::Get { pe, offset, destination, len }, ticket, true)
            }
            Transfer::Atomic { atomic, result } => {
                let result = result.map(address);
                self.send(Action::Atomic { pe, offset, atomic, result }, ticket, result.is_some())
            }
        }
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, _level: Completion) -> Result<bool> {
        self.check_running()?;
        let done = self.is_done(peers, ticket.min(self.last))?;
        // The proxy records a loss before it replies, so losses are read after the reply.
        let status = self.producer.ring.status;
        let losses = status.losses.load(Acquire);
        if core::mem::replace(&mut self.losses, losses) != losses {
            return Err(Error::PeerFailed { pe: status.lost_pe.load(Relaxed) as usize });
        }
        Ok(done)
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        if self.last_with_buffer <= self.complete || self.check_running().is_err() {
            return true;
        }
        if peers == Peers::All {
            self.producer.ring.status.halt.store(1, Release);
            self.producer.ring.flush();
            self.producer.wake();
            return false;
        }
        self.is_done(peers, self.last_with_buffer) == Ok(true)
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        self.fence = Some(if self.fence.is_none_or(|earlier| earlier == peers) {
            peers
        } else {
            Peers::All
        });
        Ok(())
    }
}

impl<F: Encode, const SHARED: bool> Drop for RingEndpoint<'_, F, SHARED> {
    fn drop(&mut self) {
        let mut rounds = 0_u32;
        while self.last_with_buffer > self.complete
            && self.check_running().is_ok()
            && self.is_done(Peers::All, self.last_with_buffer) != Ok(true)
        {
            // The proxy normally needs a moment. If a peer stalls it, it is told to give up.
            if rounds > 10_000 {
                self.abandon(Peers::All);
            }
            self.wait.pause(rounds);
            rounds += u32::from(rounds <= 10_000);
        }
        self.collect();
        // Frees the slots only if no reply is pending, since a late reply could mislead their next
        // owner.
        if self.probes.iter().flatten().all(|probe| probe.awaited.is_none()) {
            self.producer.ring.status.reply_groups.fetch_and(!(1 << self.group), Release);
        }
    }
}
