//! What a transport's endpoints share: the routes into its windows, and the choice of who calls MPI.
//!
//! A flush blocks until its target answers, and in some libraries so does an atomic. The caller's
//! own thread makes those calls as long as it could never need to abandon one. Otherwise the
//! [worker](super::worker) makes them, and the caller's buffers are copied.
//!
//! The caller's path is inlined into one stack frame, because after MPI's system calls the CPU
//! mispredicts every return.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farput_core::{Bootstrap, Completion, Error, Operation, Peers, Result, Segment, Transfer};
use mpi::ffi::MPI_Aint;

use super::calls::{Call, Calls, PIECE};
use super::failure::{Failure, GRACE};
use super::ledger::Flushes;
use super::turn::Guard;
use super::window::{Request, Target};
use super::worker::{self, Pending};
use super::{Communicator, escape};

/// A put up to this size is copied, so that its source is free without a flush.
const STAGED_PUT: usize = 1024;

/// The engine makes progress by itself after this many operations, so that peers are served even
/// while one thread keeps the turn.
const PROGRESS_EVERY: u32 = 1024;

/// Libraries queue writes without limit, here or at a target that is not keeping up. So once this
/// many bytes are on their way to a PE, the next operation first waits for them to arrive.
const BACKLOG: usize = 4 << 20;

/// Each write adds `HEADER` bytes to the backlog, plus its own bytes up to `EAGER_LIMIT`. MPI sends
/// a longer one only when the target is ready for it.
const HEADER: usize = 64;
const EAGER_LIMIT: usize = 64 << 10;

/// The most requests in flight. With too many, MPI's queues fill and starting one blocks.
const REQUESTS: usize = 32;

/// How long a caller waits for the worker before it goes back to check its deadline.
const HANDOVER: Duration = Duration::from_millis(1);

/// How to reach one segment.
#[derive(Debug)]
pub(super) struct Route {
    pub segment: Segment,
    pub window: usize,
    /// Where each PE's part begins in the dynamic window. For other windows it is empty, and parts
    /// begin at 0.
    pub bases: Box<[MPI_Aint]>,
}

/// Who makes the calls that may block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// The caller, which blocks until they return. This suits one machine, where a peer can only be
    /// lost by dying, and the launcher then ends the job.
    Direct,
    /// The caller, who can [escape](super::escape) after a peer has failed.
    Escapable {
        /// Whether the library only queues a write that lends no buffer, which then needs no escape.
        queues_writes: bool,
    },
    /// The worker. Gets and large puts still use the caller's buffer, as requests that can be tested.
    Worker,
    /// The worker, with every buffer copied, so that a call that times out can reclaim its buffer
    /// without losing data.
    Copying,
}

/// The part of an operation that has been started, and what it is waiting for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Issued {
    pub window: usize,
    pub bytes: usize,
    /// How many bytes of the caller's buffer are in use until a local flush.
    pub lent: usize,
    /// The target's count of flushes, by [`Completion`].
    pub flushes: [Flushes; 2],
}

/// Identifies an endpoint.
pub(super) type Owner = u64;

/// A staged result that is copied to a caller's buffer when the worker is done.
#[derive(Debug)]
struct Delivery {
    owner: Owner,
    pe: usize,
    staged: NonNull<u8>,
    /// A get whose destination is the caller's buffer.
    copy: Transfer,
}

/// A request that uses a caller's buffer.
#[derive(Debug)]
struct Loan {
    owner: Owner,
    pe: usize,
    request: Request,
    abandoned: Option<Instant>,
}

/// The state that a transport's endpoints share. It can be borrowed only with the turn.
#[derive(Debug)]
pub(super) struct Engine {
    rank: usize,
    failure: Arc<Failure>,
    mode: Mode,
    /// Each segment's route, indexed by the first of the core's offset windows that it occupies.
    pub routes: [Option<Route>; Segment::WINDOWS],
    /// How many segments have been removed from each of those offset windows.
    removals: [u64; Segment::WINDOWS],
    /// `None` while the worker has the calls, and once the transport is closed.
    calls: Option<Box<Calls>>,
    away: Option<Pending<(Box<Calls>, Result<()>)>>,
    standing: Option<Request>,
    deliveries: Vec<Delivery>,
    loans: Vec<Loan>,
    /// Whether a call made by the caller's own thread may still use a caller's buffer.
    has_lent: bool,
    issued: u32,
    /// MPI's first error. It may have affected any endpoint's operations, so all endpoints report
    /// it.
    error: Option<Error>,
}

// SAFETY: any thread may fill a lent buffer until its endpoint takes it back.
unsafe impl Send for Engine {}

impl Engine {
    pub(super) fn new(ranks: &Communicator, calls: Calls, standing: Request, mode: Mode) -> Self {
        Self {
            rank: ranks.rank(),
            failure: ranks.failure().clone(),
            mode,
            routes: Default::default(),
            removals: [0; Segment::WINDOWS],
            calls: Some(calls.into()),
            away: None,
            standing: Some(standing),
            deliveries: Vec::new(),
            loans: Vec::new(),
            has_lent: false,
            issued: 0,
            error: None,
        }
    }

    pub(super) fn remove_route(&mut self, segment: &Segment) -> Option<Route> {
        segment.windows().for_each(|window| self.removals[window] += 1);
        self.routes[Segment::window_of(segment.start)].take()
    }

    /// How many segments that held `offset` have been removed.
    pub(super) fn removals_at(&self, offset: u64) -> u64 {
        self.removals[Segment::window_of(offset)]
    }

    /// Whether MPI and `calls` can be used in this turn.
    #[inline(always)]
    fn ready(&mut self, turn: &Guard) -> Result<bool> {
        if !turn.ready()? {
            return Ok(false);
        }
        if self.away.is_some() {
            self.collect(turn);
        }
        if let Some(error) = &self.error { Err(*error) } else { Ok(self.calls.is_some()) }
    }

    /// Whether the windows have been freed, which completes everything.
    fn is_closed(&self, turn: &Guard) -> bool {
        self.standing.is_none() && turn.running().is_ok()
    }

    /// Borrows `calls`. The engine must have been found [ready](Self::ready).
    #[inline]
    fn calls(&mut self) -> &mut Calls {
        self.calls.as_mut().expect("the engine is ready")
    }

    /// Borrows `calls`, in a turn in which the worker is idle.
    pub(super) fn idle_calls(&mut self, turn: &Guard) -> Result<&mut Calls> {
        self.ready(turn)?;
        self.calls.as_deref_mut().ok_or(Error::Stopped)
    }

    /// Waits briefly for the worker. If it finishes, takes `calls` back and copies staged results
    /// to the callers' buffers.
    #[inline(never)]
    fn collect(&mut self, _: &Guard) -> bool {
        let done = self.away.as_ref().and_then(|away| away.take_within(HANDOVER));
        let Some((mut calls, outcome)) = done else { return false };
        for Delivery { staged, copy, .. } in self.deliveries.drain(..) {
            // SAFETY: the buffer is valid until its endpoint hears of this, or abandons it.
            unsafe { copy.execute(staged) };
        }
        calls.reuse_staging();
        (self.calls, self.away, self.error) = (Some(calls), None, outcome.err());
        true
    }

    /// Runs `step`, which may block, after the queued operations. False means that the step has not
    /// started or not ended, and that the engine is not ready.
    #[inline]
    fn block(
        &mut self,
        turn: &Guard,
        step: impl Fn(&mut Calls) -> Result<()> + Send + 'static,
    ) -> Result<bool> {
        let calls = self.calls.as_deref_mut().expect("the engine is ready");
        let outcome = match self.mode {
            Mode::Direct => Some(step(calls)),
            // SAFETY: a step only uses the calls, which have no destructors.
            Mode::Escapable { .. } => unsafe {
                escape::escapable(turn, &self.failure, || step(calls))
            },
            Mode::Worker | Mode::Copying => return self.hand_over(turn, step),
        };
        match outcome {
            Some(Ok(())) => return Ok(true),
            Some(Err(error)) => return Err(*self.error.insert(error)),
            None => turn.lose(),
        }
        Ok(false)
    }

    #[inline(never)]
    fn hand_over(
        &mut self,
        turn: &Guard,
        step: impl Fn(&mut Calls) -> Result<()> + Send + 'static,
    ) -> Result<bool> {
        // Requests must complete first, or the worker's MPI calls would also access their buffers.
        if !self.test_loans(Peers::All)? {
            return Ok(false);
        }
        let mut calls = self.calls.take().expect("the engine is ready");
        let task = move || {
            // SAFETY: the worker may call MPI, and queued operations use only staging memory.
            let outcome = unsafe {
                calls.make_queued().and_then(|()| step(&mut calls)).and_then(|()| calls.send_all())
            };
            (calls, outcome)
        };
        self.away = Some(worker::start(&self.failure, task)?);
        let is_done = self.collect(turn);
        self.error.map_or(Ok(is_done), Err)
    }

    /// Returns whether the requests to `peers` are complete.
    fn test_loans(&mut self, peers: Peers) -> Result<bool> {
        while let Some(nth) = self.loans.iter().position(|loan| peers.contains(loan.pe)) {
            if !self.loans[nth].request.test().inspect_err(|&error| self.error = Some(error))? {
                return Ok(false);
            }
            self.loans.remove(nth);
        }
        Ok(true)
    }

    /// Switches to `Mode::Copying`, which keeps callers and their buffers out of blocking calls.
    /// Returns whether the switch has happened.
    #[inline]
    pub(super) fn keep_deadlines(&mut self, turn: &Guard) -> Result<bool> {
        if self.mode != Mode::Copying && (!self.has_lent || self.send_held(turn)?) {
            self.mode = Mode::Copying;
        }
        Ok(self.mode == Mode::Copying)
    }

    /// Starts an operation, or the first piece of it, unless it has to wait.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::start`](farput_core::Endpoint::start).
    #[inline(always)]
    pub(super) unsafe fn issue(
        &mut self,
        turn: &Guard,
        owner: Owner,
        operation: &Operation,
    ) -> Result<Option<Issued>> {
        let &Operation { pe, offset, transfer, .. } = operation;
        if !self.make_room(turn, pe)? {
            return Ok(None);
        }
        let missing = || Error::NotSymmetric { pe, offset, len: transfer.bytes() as u64 };
        let first = self.routes[..=Segment::window_of(offset)].iter().rev().flatten().next();
        let &Route { ref segment, window, ref bases } = first.ok_or_else(missing)?;
        let displacement = bases.get(pe).unwrap_or(&0) + (offset - segment.start) as MPI_Aint;
        let target = Target { rank: pe as c_int, displacement };
        let flushes = self.calls().traffic[pe].flushes;
        let call = || Call { window, target, transfer };
        let mut lent = match transfer {
            Transfer::Put { len, .. } => len > STAGED_PUT,
            Transfer::Store { .. } | Transfer::Atomic { result: None, .. } => false,
            _ => true,
        };
        let mut bytes = transfer.bytes();
        // SAFETY: the core has checked the target, and the caller vouches for its buffer.
        unsafe {
            if matches!(self.mode, Mode::Direct | Mode::Escapable { .. }) {
                self.has_lent |= lent;
                if self.mode == Mode::Direct
                    || (!lent && self.mode == Mode::Escapable { queues_writes: true })
                {
                    self.calls()
                        .make(target, window, &operation.transfer, !lent)
                        .inspect_err(|&error| self.error = Some(error))?;
                } else if !self
                    .block(turn, move |calls| calls.make(target, window, &transfer, !lent))?
                {
                    return Ok(None);
                }
            } else if !(lent && self.lend(owner, call())?) {
                (bytes, lent) = self.enqueue(owner, call());
            }
        }
        if !matches!(transfer, Transfer::Get { .. }) {
            self.calls().traffic[pe].backlog += HEADER + bytes.min(EAGER_LIMIT);
        }
        self.issued += 1;
        Ok(Some(Issued { window, bytes, lent: if lent { bytes } else { 0 }, flushes }))
    }

    /// Does what must come before another operation to `pe`, and returns whether that can start
    /// now.
    #[inline(always)]
    fn make_room(&mut self, turn: &Guard, pe: usize) -> Result<bool> {
        if !self.ready(turn)? {
            return if self.is_closed(turn) { Err(Error::Stopped) } else { Ok(false) };
        }
        if self.calls().traffic[pe].backlog > BACKLOG
            && !self.flush_now(turn, pe, Completion::Remote)?
        {
            return Ok(false);
        }
        if self.issued >= PROGRESS_EVERY || !self.calls().has_room() {
            return self.progress(turn);
        }
        if pe == self.rank {
            // An operation on this PE itself may bypass MPI's progress loop. A PE that spins on its
            // own word would then never see the peer's write that it waits for, so make progress
            // here.
            self.admit()?;
        }
        Ok(self.loans.len() < REQUESTS || self.test_loans(Peers::All)?)
    }

    /// Starts a put or get as a request if that cannot block, and returns whether it did.
    ///
    /// # Safety
    ///
    /// As for [`issue`](Self::issue).
    #[inline(never)]
    unsafe fn lend(&mut self, owner: Owner, call: Call) -> Result<bool> {
        let (Call { window, target, transfer }, pe) = (call, call.target.rank as usize);
        let (is_put, buffer) = match transfer {
            Transfer::Put { source, .. } => (true, source),
            Transfer::Get { destination, .. } => (false, destination),
            _ => return Ok(false),
        };
        let (mode, calls) = (self.mode, self.calls());
        // The worker starts only once all requests are complete, so new ones could starve its
        // queue.
        if mode == Mode::Copying || !calls.is_connected(pe, window) || !calls.queue.is_empty() {
            return Ok(false);
        }
        if is_put {
            calls.note_put(window, target);
        }
        // SAFETY: the caller's promise; the buffer is lent until the request is complete.
        let request = unsafe {
            calls.window(window).request(target, is_put, buffer.as_ptr(), transfer.bytes())
        }?;
        self.loans.push(Loan { owner, pe, request, abandoned: None });
        Ok(true)
    }

    /// Queues an operation, or its first piece, with staging memory in place of the caller's buffer.
    /// Returns how many bytes that is, and whether a result is to be copied back.
    ///
    /// # Safety
    ///
    /// As for [`issue`](Self::issue).
    #[inline(never)]
    unsafe fn enqueue(&mut self, owner: Owner, mut call: Call) -> (usize, bool) {
        let (pe, len) = (call.target.rank as usize, call.transfer.bytes().min(PIECE));
        if let Transfer::Put { len: whole, .. } | Transfer::Get { len: whole, .. } =
            &mut call.transfer
        {
            *whole = len;
        }
        let has_result = match &mut call.transfer {
            Transfer::Get { destination, .. }
            | Transfer::Atomic { result: Some(destination), .. } => {
                let staged = self.calls().stage(len);
                let copy =
                    Transfer::Get { destination: std::mem::replace(destination, staged), len };
                self.deliveries.push(Delivery { owner, pe, staged, copy });
                true
            }
            Transfer::Put { source, .. } => {
                // SAFETY: the caller's promise.
                *source = unsafe { self.calls().stage_copy(*source, len) };
                false
            }
            _ => false,
        };
        self.calls().queue.push(call);
        (len, has_result)
    }

    /// Flushes `pe` if needed, and returns whether the operations that started when its flush count
    /// was `flushes` have reached `level`.
    #[inline(always)]
    pub(super) fn flush(
        &mut self,
        turn: &Guard,
        pe: usize,
        level: Completion,
        flushes: Flushes,
    ) -> Result<bool> {
        if !self.ready(turn)? {
            return Ok(self.is_closed(turn));
        }
        Ok(self.calls().traffic[pe].flushes[level as usize] != flushes
            || self.flush_now(turn, pe, level)?)
    }

    #[inline(always)]
    fn flush_now(&mut self, turn: &Guard, pe: usize, level: Completion) -> Result<bool> {
        if !self.loans.is_empty() && !self.test_loans(Peers::One(pe))? {
            return Ok(false);
        }
        // SAFETY: `block` runs it where MPI may be called.
        let flush = move |calls: &mut Calls| unsafe { calls.flush(pe, level) };
        if self.mode != Mode::Direct && self.calls().needs_flush(pe, level) {
            return self.block(turn, flush);
        }
        // SAFETY: either this thread may call MPI, or the flush calls nothing.
        unsafe { self.calls().flush(pe, level) }.inspect_err(|&error| self.error = Some(error))?;
        Ok(true)
    }

    /// Discards the results that `owner` awaits at these addresses, and returns whether MPI holds
    /// none of its buffers.
    pub(super) fn release(&mut self, owner: Owner, addresses: &Range<usize>) -> bool {
        self.deliveries.retain(|it| !(it.owner == owner && touches(it.copy, addresses)));
        !self.has_lent && self.loans.iter().all(|loan| loan.owner != owner)
    }

    /// Reclaims the buffers that `owner` has lent to operations on `peers`. Returns whether all are
    /// free.
    pub(super) fn reclaim(&mut self, turn: &Guard, owner: Owner, peers: Peers) -> bool {
        self.deliveries.retain(|it| !(it.owner == owner && peers.contains(it.pe)));
        // Even once MPI is lost, another job's call on the worker may go on moving this job's data.
        let moves_data = || turn.running().is_ok() || worker::is_busy();
        if self.has_lent && self.send_held(turn) != Ok(true) && self.error.is_none() && moves_data()
        {
            return false;
        }
        if self.ready(turn) == Ok(true) {
            let _ = self.test_loans(peers);
        }
        // MPI cannot cancel a request, so if one does not end, farput must stop using MPI
        // altogether.
        let mut loans =
            self.loans.iter_mut().filter(|it| it.owner == owner && peers.contains(it.pe));
        let Some(loan) = loans.next() else { return true };
        if loan.abandoned.get_or_insert_with(Instant::now).elapsed() > GRACE {
            turn.lose();
        }
        !moves_data()
    }

    /// Sends what MPI has buffered, and serves peers' operations. Returns whether all was sent.
    pub(super) fn progress(&mut self, turn: &Guard) -> Result<bool> {
        let is_sent = self.send_held(turn)?;
        if is_sent {
            self.admit()?;
        }
        Ok(is_sent)
    }

    /// Sends what MPI has buffered, and returns whether all was sent.
    pub(super) fn send_held(&mut self, turn: &Guard) -> Result<bool> {
        if !self.ready(turn)? {
            return Ok(self.is_closed(turn));
        }
        // SAFETY: `block` runs it where MPI may be called.
        if !self.calls().is_sent() && !self.block(turn, |calls| unsafe { calls.send_all() })? {
            return Ok(false);
        }
        self.calls().reuse_staging();
        (self.issued, self.has_lent) = (0, false);
        Ok(true)
    }

    fn admit(&mut self) -> Result<()> {
        self.standing.as_mut().map_or(Ok(()), |standing| standing.test().map(drop))
    }

    /// Hands over `calls`, so that their windows can be freed. The worker must be idle in this
    /// turn.
    pub(super) fn close(&mut self, turn: &Guard) -> Result<Box<Calls>> {
        self.idle_calls(turn)?;
        // These are set only if the process exits while other threads still use the job.
        if self.has_lent || !self.loans.is_empty() || !self.deliveries.is_empty() {
            return Err(Error::Stopped);
        }
        self.standing.take().map_or(Ok(()), Request::cancel)?;
        self.calls.take().ok_or(Error::Stopped)
    }
}

/// Whether the local buffer of a put or get has any of these addresses.
pub(super) fn touches(transfer: Transfer, addresses: &Range<usize>) -> bool {
    let (Transfer::Put { source: buffer, len } | Transfer::Get { destination: buffer, len }) =
        transfer
    else {
        return false;
    };
    buffer.addr().get() < addresses.end && addresses.start < buffer.addr().get() + len
}
