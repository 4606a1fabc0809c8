//! A link wraps an endpoint, and adds what its transport lacks: routing, splitting, ordering and
//! atomics.
//!
//! Contexts and proxies both reach peers through a link. Nothing in it waits.

mod work;

use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};

use crate::emulate::Request;
use crate::lent::Lent;
use crate::route::Place;
use crate::{
    Atomic, AtomicOp, Capabilities, Completion, Endpoint, Error, Operation, Peers, Result, Segment,
    Start, Ticket, Transfer, World,
};
pub(crate) use work::{Work, check_aligned};

pub(crate) struct Link {
    endpoint: Lent<dyn Endpoint>,
    capabilities: Capabilities,
    /// Whether mapped peers are reached by loads and stores.
    direct: bool,
    id: usize,
    /// The newest ticket issued, the newest before the latest fence, and the newest known complete.
    last: Ticket,
    fenced: Ticket,
    complete: Ticket,
    /// The newest ticket of anything but the library's own messages to a control segment.
    last_for_program: Ticket,
    /// The newest ticket that the endpoint's fence does not order: one for an emulated atomic or an
    /// orphan.
    emulated: Ticket,
    /// Whether there may be an orphan: a scatter request whose call ended before the answer came.
    has_orphans: bool,
    /// Bit `pe % 64` is set if an operation to `pe` may be in flight.
    touched: u64,
    /// How many failed or finished peers have had their operations abandoned.
    abandoned: usize,
    /// A peer that left with operations in flight. It stays set until `take_lost` reads it.
    lost: Option<usize>,
    /// Why the link stopped, and whether the endpoint has since released all buffers.
    stopped: Option<(Error, bool)>,
}

impl Link {
    pub(crate) fn new(
        world: &World<'_>,
        endpoint: Lent<dyn Endpoint>,
        capabilities: Capabilities,
        direct: bool,
    ) -> Self {
        Self {
            endpoint,
            capabilities,
            direct,
            id: world.links.fetch_add(1, Ordering::Relaxed),
            last: 0,
            fenced: 0,
            complete: 0,
            last_for_program: 0,
            emulated: 0,
            has_orphans: false,
            touched: 0,
            abandoned: 0,
            lost: None,
            stopped: None,
        }
    }

    /// A number that is unique among the world's links.
    pub(crate) fn id(&self) -> usize {
        self.id
    }

    pub(crate) fn last(&self) -> Ticket {
        self.last
    }

    /// Whether a mapped target may be accessed directly, because no fence is pending and the link
    /// has not stopped.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.direct && self.fenced <= self.complete && self.stopped.is_none()
    }

    /// Whether there is nothing in flight and nothing to report.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.last == self.complete && self.lost.is_none() && self.stopped.is_none()
    }

    /// The same, but collectives' messages may be in flight.
    pub(crate) fn is_idle_for_program(&self) -> bool {
        self.last_for_program <= self.complete && self.lost.is_none() && self.stopped.is_none()
    }

    pub(crate) fn take_lost(&mut self) -> Option<usize> {
        self.lost.take()
    }

    /// Starts as much of `work` as possible. After `Busy`, `work` holds the remainder. After an
    /// error, part of it may still be in flight, until [`reached`](Self::reached) says otherwise.
    ///
    /// # Safety
    ///
    /// `work` has been checked, and its buffer stays valid until `reached` gives true or an error.
    pub(crate) unsafe fn start(
        &mut self,
        world: &World<'_>,
        work: &mut Work,
        more: bool,
    ) -> Result<Start> {
        if !self.settle(world)? {
            return Ok(Start::Busy);
        }
        loop {
            let mapped = work.mapped(world).filter(|_| self.direct);
            let split = work.split(self.capabilities.max_transfer).filter(|_| mapped.is_none());
            let piece = Work { transfer: split.map_or(work.transfer, |(first, _)| first), ..*work };
            let more = more || split.is_some() || work.signal.is_some();
            // SAFETY: the piece is part of `work`, for which the caller vouches.
            if unsafe { self.start_piece(world, &piece, mapped, more) }? == Start::Busy {
                return self.progress(world).map(|()| Start::Busy);
            }
            *work = match (split, work.signal) {
                (Some((_, rest)), _) => rest,
                (None, Some(signal)) => {
                    self.fence(world, Peers::One(work.pe))?;
                    Work::signal(work.pe, signal)
                }
                (None, None) => return Ok(Start::Started),
            };
        }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start), and `mapped` is the piece's target.
    #[inline]
    unsafe fn start_piece(
        &mut self,
        world: &World<'_>,
        piece: &Work,
        mapped: Option<NonNull<u8>>,
        more: bool,
    ) -> Result<Start> {
        let Work { pe, offset, transfer, .. } = *piece;
        // Checked again, since a peer or a segment may have gone while the work waited.
        world.locate(pe, offset, transfer.bytes() as u64)?;
        if transfer.bytes() == 0 {
            return Ok(Start::Started);
        }
        let lacking = match transfer {
            Transfer::Atomic { atomic, result } if mapped.is_none() && !self.executes(&atomic) => {
                world.check_emulable(offset, atomic.width)?;
                Some((atomic, result))
            }
            _ => None,
        };
        // The endpoint's fence helps only if the operations before and after it all use the
        // endpoint.
        let ordered = self.capabilities.fences
            && mapped.is_none()
            && lacking.is_none()
            && self.emulated <= self.complete;
        let is_get = matches!(transfer, Transfer::Get { .. });
        if self.fenced > self.complete
            && !ordered
            && !is_get
            && !self.reached(world, Peers::One(pe), self.fenced, Completion::Remote)?
        {
            return Ok(Start::Busy);
        }
        if let Some(target) = mapped {
            // SAFETY: the target is checked symmetric memory, and the caller vouches for the buffer.
            unsafe { transfer.execute(target) };
            return Ok(Start::Started);
        }
        let ticket = self.last + 1;
        // SAFETY: `reached` covers both the agent and the endpoint, so the buffer outlives their use.
        let outcome = unsafe {
            match lacking {
                Some((atomic, result)) => {
                    self.emulated = ticket;
                    let request =
                        Request { pe, offset, atomic, result, owner: Some(self.id), ticket };
                    world.lock(&world.agent).submit(world, request)
                }
                None => self.endpoint.start(&Operation { pe, offset, transfer, ticket, more }),
            }
        };
        match outcome {
            Ok(Start::Started) if Segment::window_of(offset) == 0 => self.note_message(pe, ticket),
            Ok(Start::Started) => self.note_started(pe, ticket),
            Ok(Start::Busy) => self.emulated = self.emulated.min(self.last),
            // Only this operation was refused, so the link keeps running.
            Err(error @ Error::Unsupported { .. }) => return Err(error),
            Err(error) => return self.record_endpoint_error(world, error).map(|()| Start::Busy),
        }
        outcome
    }

    /// Whether a store may go straight to the endpoint: nothing must be abandoned or waited for
    /// first.
    #[inline]
    pub(crate) fn takes_stores(&self, world: &World<'_>) -> bool {
        let ordered = self.capabilities.fences && self.emulated <= self.complete;
        (ordered || self.fenced <= self.complete) && self.is_settled(world)
    }

    /// Tries to start an 8-byte store, with more to follow, and returns whether it did. If not,
    /// call [`start`](Self::start), which returns `Busy` or the error.
    ///
    /// # Safety
    ///
    /// The target is an aligned word of an unmapped segment, and the link
    /// [takes stores](Self::takes_stores).
    #[inline(always)]
    pub(crate) unsafe fn try_store(
        &mut self,
        world: &World<'_>,
        pe: usize,
        offset: u64,
        value: u64,
    ) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.offer(world, pe, offset, Transfer::Store { value, len: 8 }, true) }
    }

    /// A fast path that replaces checking and [starting](Self::start) `work`, for a single store or
    /// non-fetching atomic that can go straight to the endpoint. Returns whether it was started.
    #[inline(always)]
    pub(crate) fn try_post(&mut self, world: &World<'_>, work: &Work) -> bool {
        self.try_post_with(world, work, false)
    }

    /// Like `try_post`, but passes [`more`](Operation::more) on to the endpoint.
    #[inline(always)]
    pub(crate) fn try_post_with(&mut self, world: &World<'_>, work: &Work, more: bool) -> bool {
        let Work { pe, offset, transfer, signal } = *work;
        match transfer {
            Transfer::Store { .. } => {}
            Transfer::Atomic { atomic, result: None } if self.executes(&atomic) => {}
            _ => return false,
        }
        let len = transfer.bytes() as u64;
        let for_endpoint = match world.routes.find(pe, offset, len) {
            Place::Remote => true,
            Place::Mapped(_) => !self.direct,
            Place::Nowhere => false,
        };
        for_endpoint
            && signal.is_none()
            && offset & len.wrapping_sub(1) == 0
            && self.takes_stores(world)
            // SAFETY: the conditions above are those that `offer` requires, and there is no buffer.
            && unsafe { self.offer(world, pe, offset, transfer, more) }
    }

    /// Like `try_post`, for a single put to an unmapped peer that needs no splitting.
    ///
    /// # Safety
    ///
    /// Its source stays valid until [`reached`](Self::reached) gives true or an error.
    #[inline(always)]
    pub(crate) unsafe fn try_put(&mut self, world: &World<'_>, work: &Work) -> bool {
        let Work { pe, offset, transfer, signal: None } = *work else { return false };
        let Transfer::Put { len: len @ 1.., .. } = transfer else { return false };
        len <= self.capabilities.max_transfer
            && world.routes.find(pe, offset, len as u64) == Place::Remote
            && self.takes_stores(world)
            // SAFETY: the put has just been checked, and the caller vouches for its source.
            && unsafe { self.offer(world, pe, offset, transfer, false) }
    }

    /// # Safety
    ///
    /// The operation is checked, and the link [takes stores](Self::takes_stores). A buffer stays
    /// valid until [`reached`](Self::reached) gives true or an error.
    #[inline(always)]
    unsafe fn offer(
        &mut self,
        world: &World<'_>,
        pe: usize,
        offset: u64,
        transfer: Transfer,
        more: bool,
    ) -> bool {
        let ticket = self.last + 1;
        // SAFETY: the caller vouches for the target and the buffer.
        match unsafe { self.endpoint.start(&Operation { pe, offset, transfer, ticket, more }) } {
            Ok(Start::Started) => {
                self.note_started(pe, ticket);
                return true;
            }
            Ok(Start::Busy) | Err(Error::Unsupported { .. }) => {}
            // The link remembers the error, and `start` gives it.
            Err(error) => drop(self.record_endpoint_error(world, error)),
        }
        false
    }

    #[inline(always)]
    fn note_started(&mut self, pe: usize, ticket: Ticket) {
        self.last_for_program = ticket;
        self.note_message(pe, ticket);
    }

    #[inline(always)]
    fn note_message(&mut self, pe: usize, ticket: Ticket) {
        (self.last, self.touched) = (ticket, self.touched | 1 << (pe % 64));
    }

    #[inline]
    fn executes(&self, atomic: &Atomic) -> bool {
        let declared = self.capabilities.atomics(atomic.width);
        declared.contains(atomic.op) && declared.contains(AtomicOp::CompareSwap)
    }

    /// Orders earlier puts and atomics to each of `peers` before later ones to the same PE.
    pub(crate) fn fence(&mut self, world: &World<'_>, peers: Peers) -> Result<()> {
        // Orders this thread's stores to mapped peers before its later ones, for those peers.
        fence(Ordering::Release);
        if self.last > self.complete && self.stopped.is_none() {
            self.fenced = self.last;
            if self.capabilities.fences
                && let Err(error) = self.endpoint.fence(peers)
            {
                // The fence may not have happened, so later operations wait, as they do after
                // emulated atomics.
                self.emulated = self.last;
                self.record_endpoint_error(world, error)?;
            }
        }
        Ok(())
    }

    /// A cheaper [`fence`](Self::fence) that orders only puts and stores to an unmapped `pe`, and
    /// delays nothing else. Returns false if the endpoint cannot fence, and the caller must then
    /// wait.
    pub(crate) fn fence_endpoint(&mut self, world: &World<'_>, pe: usize) -> Result<bool> {
        if !self.capabilities.fences || !self.is_settled(world) {
            return Ok(false);
        }
        match self.endpoint.fence(Peers::One(pe)) {
            Ok(()) => Ok(true),
            Err(error) => self.record_endpoint_error(world, error).map(|()| false),
        }
    }

    /// Counts an orphan at `pe` as an operation in flight, which the endpoint's fence does not order.
    #[cold]
    pub(crate) fn adopt_orphan(&mut self, pe: usize) {
        self.note_started(pe, self.last + 1);
        (self.emulated, self.has_orphans) = (self.last, true);
    }

    /// Returns the error that has stopped the link, if there is one.
    pub(crate) fn check_running(&mut self, world: &World<'_>) -> Result<()> {
        self.settle(world).map(drop)
    }

    /// Whether operations to `peers` up to `ticket` have reached `level`, or were lost with a peer.
    /// Asking about a single peer that has gone is an error. After any error, their buffers are
    /// free.
    pub(crate) fn reached(
        &mut self,
        world: &World<'_>,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        if !self.settle(world)? {
            return Ok(false);
        }
        if let Peers::One(pe) = peers
            && world.is_gone(pe)
        {
            // A peer is marked gone before it is counted, so `settle` may not have abandoned it.
            self.abandoned = usize::MAX;
            return if self.settle(world)? { Err(world.gone_error(pe)) } else { Ok(false) };
        }
        if ticket <= self.complete {
            return Ok(true);
        }
        let reached = match self.test(world, peers, ticket, level) {
            Ok(reached) => reached,
            Err(error) => {
                return self.record_endpoint_error(world, error).or(Ok(())).map(|()| false);
            }
        };
        if reached && peers == Peers::All && level == Completion::Remote {
            self.complete = ticket;
            if ticket == self.last {
                (self.touched, self.has_orphans) = (0, false);
            }
        }
        Ok(reached)
    }

    /// Whether operations to `pe` up to `ticket` no longer use `buffer`, or any of their buffers if
    /// it is `None`. Where possible it detaches `buffer` from them, and leaves them in flight.
    pub(crate) fn try_release_buffer(
        &mut self,
        world: &World<'_>,
        pe: usize,
        ticket: Ticket,
        buffer: &Option<Range<usize>>,
    ) -> bool {
        if let Some(addresses) = buffer {
            world.lock(&world.agent).release_buffer(addresses);
            if self.endpoint.release_buffer(addresses.clone()) {
                return true;
            }
        }
        self.touched >> (pe % 64) & 1 == 0
            || self.reached(world, Peers::One(pe), ticket, Completion::Local) != Ok(false)
    }

    fn test(
        &mut self,
        world: &World<'_>,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        let reached = self.endpoint.test(peers, ticket, level)?;
        Ok(!self.emulations_pending(world, peers, ticket, level)? && reached)
    }

    fn emulations_pending(
        &self,
        world: &World<'_>,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        if self.emulated <= self.complete {
            return Ok(false);
        }
        let mut agent = world.lock(&world.agent);
        agent.step(world)?;
        let awaits_orphans = self.has_orphans && level == Completion::Remote;
        Ok(agent.pending(self.id, peers, ticket, level)?
            || (awaits_orphans && world.has_unanswered_orphan(self.id, peers)))
    }

    /// Sends batched operations, collects completions, and advances emulated atomics.
    pub(crate) fn progress(&mut self, world: &World<'_>) -> Result<()> {
        if !self.settle(world)? {
            return Ok(());
        }
        let outcome = self.endpoint.progress().and_then(|()| {
            self.emulations_pending(world, Peers::All, self.last, Completion::Remote)
        });
        outcome.map(drop).or_else(|error| self.record_endpoint_error(world, error))
    }

    /// Records an endpoint's error. A peer's failure affects only that peer, and any other error
    /// stops the link.
    #[cold]
    fn record_endpoint_error(&mut self, world: &World<'_>, error: Error) -> Result<()> {
        match error {
            Error::PeerFailed { pe } | Error::PeerFinished { pe } if pe < world.size() => {
                world.mark_gone(pe);
                if self.touched >> (pe % 64) & 1 == 1 {
                    self.lost = Some(pe);
                }
                // Forces another pass of `abandon`, in case this error came after the first one.
                self.abandoned = usize::MAX;
                Ok(())
            }
            _ => {
                self.stop(error);
                Err(error)
            }
        }
    }

    /// Gives up on everything in flight. `reached` reports `error` once the buffers are free.
    pub(crate) fn stop(&mut self, error: Error) {
        self.stopped.get_or_insert((error, false));
    }

    /// Abandons operations to peers that have gone, or all of them if the link has stopped, and
    /// returns whether that is done. A stopped link then returns its error.
    #[inline]
    fn settle(&mut self, world: &World<'_>) -> Result<bool> {
        if self.is_settled(world) { Ok(true) } else { self.abandon(world) }
    }

    #[inline]
    fn is_settled(&self, world: &World<'_>) -> bool {
        self.stopped.is_none() && self.abandoned == world.gone_count()
    }

    #[cold]
    fn abandon(&mut self, world: &World<'_>) -> Result<bool> {
        if let Some((error, free)) = self.stopped {
            let free = free || self.release(world, Peers::All);
            self.stopped = Some((error, free));
            return if free { Err(error) } else { Ok(false) };
        }
        let (gone, mut free) = (world.gone_count(), true);
        for pe in (0..world.size()).filter(|&pe| world.is_gone(pe)) {
            let peer = Peers::One(pe);
            if self.touched >> (pe % 64) & 1 == 1
                && self.test(world, peer, self.last, Completion::Remote) != Ok(true)
            {
                self.lost = Some(pe);
            }
            free &= self.release(world, peer);
        }
        if free {
            self.abandoned = gone;
        }
        Ok(free)
    }

    fn release(&mut self, world: &World<'_>, peers: Peers) -> bool {
        self.disown(world, peers);
        self.endpoint.abandon(peers)
    }

    /// Leaves this link's emulated atomics and orphans to finish by themselves.
    pub(crate) fn disown(&mut self, world: &World<'_>, peers: Peers) {
        if self.emulated > self.complete {
            world.lock(&world.agent).disown(self.id, peers);
        }
        if self.has_orphans {
            world.forget_orphans(self.id, peers);
        }
    }
}
