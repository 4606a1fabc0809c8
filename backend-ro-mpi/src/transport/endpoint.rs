//! One context's record of what it has in flight.

use farput_core::{Bootstrap, Completion, Endpoint, Operation, Peers, Result, Start, Ticket};

use super::Shared;
use super::engine::CONTROL;
use super::ledger::Ledger;
use super::library::Guard;

/// It takes a turn in MPI only to start an operation or to make a flush that is owed.
pub(super) struct Port<'a> {
    shared: &'a Shared,
    /// Operations whose buffers MPI has.
    lent: Ledger,
    /// Operations that may not have changed their targets yet.
    unflushed: Ledger,
    /// The target of the last flush for one PE alone, until the next operation.
    fenced: Option<usize>,
}

impl<'a> Port<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        let ledger = || Ledger::new(shared.ranks.size());
        Self { shared, lent: ledger(), unflushed: ledger(), fenced: None }
    }
}

// SAFETY: MPI is given only the bytes that an operation names. A buffer that it keeps is in `lent`
// until a flush has returned, and `test`, `abandon` and `drop` all wait for that.
unsafe impl Endpoint for Port<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        let Some(turn) = Guard::soon() else { return Ok(Start::Busy) };
        let mut engine = self.shared.engine(&turn)?;
        // SAFETY: the caller's promise is passed on.
        let issued = unsafe { engine.issue(operation) }?;
        if issued.lent {
            self.lent.record(operation.pe, issued.window, operation.ticket);
        }
        if issued.writes {
            self.unflushed.record(operation.pe, issued.window, operation.ticket);
        }
        // A library may hold small writes back until the next progress, which makes streams fast.
        // But someone is waiting for a collective's word, and for a signal, which follows a fence.
        let awaited = self.fenced.take() == Some(operation.pe) || issued.window == CONTROL;
        if awaited && !issued.lent && !operation.more {
            // The operation has started, so an error is left for the next flush to report.
            let _ = engine.flush(operation.pe, 1 << issued.window, Completion::Local);
        }
        Ok(Start::Started)
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        let remote = level == Completion::Remote && self.unflushed.owes(peers, ticket);
        if !remote && !self.lent.owes(peers, ticket) {
            return Ok(true);
        }
        let Some(turn) = Guard::soon() else { return Ok(false) };
        let mut engine = self.shared.engine(&turn)?;
        if remote {
            self.fenced = if let Peers::One(pe) = peers { Some(pe) } else { None };
            self.unflushed.settle(peers, ticket, |pe, windows| engine.flush(pe, windows, level))?;
        }
        self.lent
            .settle(peers, ticket, |pe, windows| engine.flush(pe, windows, Completion::Local))?;
        Ok(true)
    }

    /// MPI cannot take an operation back, so this waits for the buffers.
    fn abandon(&mut self, peers: Peers) -> bool {
        if self.test(peers, Ticket::MAX, Completion::Local) == Ok(false) {
            return false;
        }
        // After a failed flush there is nothing more to ask of the library.
        for ledger in [&mut self.lent, &mut self.unflushed] {
            let _ = ledger.settle(peers, Ticket::MAX, |_, _| Ok(()));
        }
        true
    }

    fn progress(&mut self) -> Result<()> {
        // Whoever has the turn is making progress already.
        Guard::now().map_or(Ok(()), |turn| self.shared.engine(&turn)?.progress())
    }
}

impl Drop for Port<'_> {
    fn drop(&mut self) {
        while !self.abandon(Peers::All) {}
    }
}
