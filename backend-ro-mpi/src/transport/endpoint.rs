//! One context's record of what it has in flight.

use std::cell::RefMut;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use farput_core::{
    AtomicOp, Bootstrap, Completion, Endpoint, Operation, Peers, Result, Start, Ticket, Transfer,
};

use super::calls::CONTROL;
use super::engine::{Engine, Issued, Owner, touches};
use super::ledger::Ledger;
use super::shared::Shared;
use super::turn::Guard;

/// How many compare-and-swaps an endpoint has in flight to one PE. Open MPI's `pt2pt` answers each with a
/// blocking send from inside its progress loop, and two ranks that flood each other can deadlock there.
const MOST_SWAPS: u8 = 4;

/// An endpoint. It takes a turn in MPI only to start an operation or to make a flush that is
/// needed.
pub(super) struct Port<'a> {
    shared: &'a Shared,
    id: Owner,
    /// Operations whose buffers are in use.
    lent: Ledger,
    /// Operations that may not have changed their targets yet.
    unflushed: Ledger,
    /// The remainder of a put or get that is being copied piece by piece.
    rest: Option<Operation>,
    /// How many segments had been removed at `rest`'s offset when its last piece started.
    removals: u64,
    /// A private copy of `rest`'s source, made if the put's call has timed out.
    rescued: Vec<u8>,
    /// The PE that the last single-PE flush was for. The next operation clears it.
    fenced: Option<usize>,
    /// For each PE, how many compare-and-swaps it has started since it last completed them all.
    swaps: Vec<u8>,
}

impl<'a> Port<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let (id, ledger) = (OPENED.fetch_add(1, Relaxed), || Ledger::new(shared.ranks.size()));
        let (lent, unflushed) = (ledger(), ledger());
        Self {
            shared,
            id,
            lent,
            unflushed,
            rest: None,
            removals: 0,
            rescued: Vec::new(),
            fenced: None,
            swaps: vec![0; shared.ranks.size()],
        }
    }

    /// Borrows the engine. If calls have deadlines, it returns `None` until the engine has switched
    /// to a mode that keeps them.
    #[inline(always)]
    fn engine<'t>(&self, turn: &'t Guard) -> Result<Option<RefMut<'t, Engine>>>
    where
        'a: 't,
    {
        let mut engine = self.shared.engine.get(turn);
        let is_fit = !self.shared.has_deadlines.load(Relaxed) || engine.keep_deadlines(turn)?;
        Ok(is_fit.then_some(engine))
    }

    /// Starts as much of `operation` as the engine takes at once, and keeps the rest.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::start`].
    #[inline(always)]
    unsafe fn issue(
        &mut self,
        turn: &Guard,
        engine: &mut Engine,
        operation: &Operation,
    ) -> Result<Option<Issued>> {
        // SAFETY: the caller's promise is passed on.
        let Some(issued) = unsafe { engine.issue(turn, self.id, operation) }? else {
            return Ok(None);
        };
        let (&Operation { pe, ticket, .. }, [local, remote]) = (operation, issued.flushes);
        if issued.lent > 0 {
            self.lent.record(pe, ticket, local);
        }
        if !matches!(operation.transfer, Transfer::Get { .. }) {
            self.unflushed.record(pe, ticket, remote);
        }
        if issued.bytes < operation.transfer.bytes() {
            let rest = after(*operation, issued.bytes);
            (self.rest, self.removals) = (Some(rest), engine.removals_at(rest.offset));
        }
        Ok(Some(issued))
    }

    /// Starts the next piece of `rest`, and returns whether nothing is left.
    #[inline(never)]
    fn issue_rest(&mut self, turn: &Guard, engine: &mut Engine) -> Result<bool> {
        let Some(rest) = self.rest.take() else { return Ok(true) };
        // The segment has been removed, so the offset now names other memory, or none. Drop the
        // rest.
        if engine.removals_at(rest.offset) != self.removals {
            self.rescued = Vec::new();
            return Ok(true);
        }
        // SAFETY: it is part of a started operation, whose buffer has not been reported free.
        let issued = unsafe { self.issue(turn, engine, &rest) };
        if !matches!(issued, Ok(Some(_))) {
            self.rest = Some(rest);
        } else if self.rest.is_none() {
            self.rescued = Vec::new();
        }
        issued.map(|_| self.rest.is_none())
    }
}

/// A put or get without its first `done` bytes.
fn after(mut operation: Operation, done: usize) -> Operation {
    if let Transfer::Put { source: buffer, len } | Transfer::Get { destination: buffer, len } =
        &mut operation.transfer
    {
        // SAFETY: the buffer is longer than `done`.
        (*buffer, *len) = (unsafe { buffer.add(done) }, *len - done);
    }
    operation.offset += done as u64;
    operation
}

// SAFETY: MPI is given only the bytes that an operation names. A buffer is in `lent` or `rest` until
// the engine is done with it, or has given it back for `release_buffer` or `abandon`. `drop` abandons.
unsafe impl Endpoint for Port<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        let is_swap = matches!(operation.transfer, Transfer::Atomic { atomic, .. } if atomic.op == AtomicOp::CompareSwap);
        if is_swap && self.swaps[operation.pe] >= MOST_SWAPS {
            if !self.test(Peers::One(operation.pe), Ticket::MAX, Completion::Local)? {
                return Ok(Start::Busy);
            }
            self.swaps[operation.pe] = 0;
        }
        let Some(turn) = &Guard::soon() else { return Ok(Start::Busy) };
        let Some(mut engine) = self.engine(turn)? else { return Ok(Start::Busy) };
        if self.rest.is_some() && !self.issue_rest(turn, &mut engine)? {
            return Ok(Start::Busy);
        }
        // SAFETY: the caller's promise is passed on.
        let Some(issued) = unsafe { self.issue(turn, &mut engine, operation) }? else {
            return Ok(Start::Busy);
        };
        self.swaps[operation.pe] += u8::from(is_swap);
        // MPI may buffer small writes until the next progress, which makes streams fast. But a peer
        // is waiting for a collective's word, or for a signal (the write after a fence), so those
        // are sent at once.
        let awaited = self.fenced.take() == Some(operation.pe) || issued.window == CONTROL;
        if awaited && issued.lent == 0 && !operation.more {
            // The operation has started, so an error is left for the next flush to report.
            let _ = engine.flush(turn, operation.pe, Completion::Local, issued.flushes[0]);
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        let remote = level == Completion::Remote && self.unflushed.needs_flush(peers, ticket);
        let has_rest = self.rest.is_some_and(|it| peers.contains(it.pe) && it.ticket <= ticket);
        if !remote && !has_rest && !self.lent.needs_flush(peers, ticket) {
            return Ok(true);
        }
        let Some(turn) = &Guard::soon() else { return Ok(false) };
        let Some(mut engine) = self.engine(turn)? else { return Ok(false) };
        if has_rest && !self.issue_rest(turn, &mut engine)? {
            return Ok(false);
        }
        if level == Completion::Remote && (remote || has_rest) {
            self.fenced = if let Peers::One(pe) = peers { Some(pe) } else { None };
            let flush = |pe, flushes| engine.flush(turn, pe, level, flushes);
            if !self.unflushed.settle(peers, ticket, flush)? {
                return Ok(false);
            }
        }
        let flush = |pe, flushes| engine.flush(turn, pe, Completion::Local, flushes);
        self.lent.settle(peers, ticket, flush)
    }

    /// MPI cannot cancel an operation, so they all continue. This only reclaims their buffers.
    fn abandon(&mut self, peers: Peers) -> bool {
        if self.rest.take_if(|rest| peers.contains(rest.pe)).is_some() {
            self.rescued = Vec::new();
        }
        let reclaim = |turn: Guard| self.shared.engine.get(&turn).reclaim(&turn, self.id, peers);
        if self.lent.needs_flush(peers, Ticket::MAX) && !Guard::soon().is_some_and(reclaim) {
            return false;
        }
        for ledger in [&mut self.lent, &mut self.unflushed] {
            let _ = ledger.settle(peers, Ticket::MAX, |_, _| Ok(true));
        }
        true
    }

    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        if let Some(mut rest) = self.rest.take_if(|rest| touches(rest.transfer, &addresses))
            && let Transfer::Put { source, len } = &mut rest.transfer
        {
            self.rescued = vec![0; *len];
            let copy = NonNull::from(&mut self.rescued[..]).cast();
            // SAFETY: the source is still lent, and the copy is as long.
            unsafe { Transfer::Put { source: *source, len: *len }.execute(copy) };
            *source = copy;
            self.rest = Some(rest);
        }
        let release = |turn: Guard| self.shared.engine.get(&turn).release(self.id, &addresses);
        !self.lent.needs_flush(Peers::All, Ticket::MAX) || Guard::soon().is_some_and(release)
    }

    fn progress(&mut self) -> Result<()> {
        // If another thread has the turn, it is already making progress.
        let Some(turn) = &Guard::now() else { return Ok(()) };
        let Some(mut engine) = self.engine(turn)? else { return Ok(()) };
        if self.rest.is_some() {
            self.issue_rest(turn, &mut engine)?;
        }
        engine.progress(turn).map(drop)
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        while !self.abandon(Peers::All) {}
    }
}
