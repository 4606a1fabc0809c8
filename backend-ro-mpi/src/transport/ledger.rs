//! Tracks which target PEs need a flush to complete one endpoint's operations.

use farput_core::{Peers, Result, Ticket};

/// How many flushes of a target have ended. An operation is complete once the count differs from
/// what it was when the operation started.
pub(super) type Flushes = u64;

#[derive(Clone, Copy, Debug, Default)]
struct PendingFlush {
    /// The oldest operation not known to be complete, and the flush count when it started.
    oldest: Option<(Ticket, Flushes)>,
    listed: bool,
}

/// A record for each PE. A call's cost grows with the number of targets in use, not with the job.
#[derive(Debug)]
pub(super) struct Ledger {
    debts: Box<[PendingFlush]>,
    /// Every PE that needs a flush, and some that no longer do.
    listed: Vec<usize>,
}

impl Ledger {
    pub(super) fn new(pes: usize) -> Self {
        Self { debts: vec![PendingFlush::default(); pes].into(), listed: Vec::new() }
    }

    #[inline]
    pub(super) fn record(&mut self, pe: usize, ticket: Ticket, flushes: Flushes) {
        let debt = &mut self.debts[pe];
        if debt.oldest.is_none_or(|(_, then)| then != flushes) {
            debt.oldest = Some((ticket, flushes));
        }
        if !std::mem::replace(&mut debt.listed, true) {
            self.listed.push(pe);
        }
    }

    /// Whether one of `peers` needs a flush for an operation up to `ticket`.
    #[inline]
    pub(super) fn needs_flush(&self, peers: Peers, ticket: Ticket) -> bool {
        let needs_flush =
            |&pe: &usize| self.debts[pe].oldest.is_some_and(|(first, _)| first <= ticket);
        match peers {
            Peers::One(pe) => needs_flush(&pe),
            Peers::All => self.listed.iter().any(needs_flush),
        }
    }

    /// Calls `flush` for each of `peers` that [`needs_flush`](Self::needs_flush) would report, and returns
    /// whether all those calls returned true.
    #[inline(always)]
    pub(super) fn settle(
        &mut self,
        peers: Peers,
        ticket: Ticket,
        mut flush: impl FnMut(usize, Flushes) -> Result<bool>,
    ) -> Result<bool> {
        let mut settle = |pe: usize, debt: &mut PendingFlush| match debt.oldest {
            Some((first, flushes)) if first <= ticket => {
                flush(pe, flushes).inspect(|&done| debt.oldest = debt.oldest.filter(|_| !done))
            }
            _ => Ok(true),
        };
        if let Peers::One(pe) = peers {
            return settle(pe, &mut self.debts[pe]);
        }
        let mut outcome = Ok(true);
        self.listed.retain(|&pe| {
            let debt = &mut self.debts[pe];
            let settled = settle(pe, debt);
            outcome = outcome.and_then(|all| Ok(all & settled?));
            debt.listed = debt.oldest.is_some();
            debt.listed
        });
        outcome
    }
}

#[cfg(test)]
mod tests {
    use farput_core::Error;

    use super::*;

    fn flushed(ledger: &mut Ledger, peers: Peers, ticket: Ticket) -> Vec<usize> {
        let mut made = Vec::new();
        let note = |pe, _| {
            made.push(pe);
            Ok(true)
        };
        assert_eq!(ledger.settle(peers, ticket, note), Ok(true));
        made
    }

    #[test]
    fn only_targets_with_earlier_operations_are_flushed() {
        let mut ledger = Ledger::new(4);
        for (ticket, pe) in (1..).zip([1, 3, 1, 2]) {
            ledger.record(pe, ticket, 0);
        }
        assert_eq!(flushed(&mut ledger, Peers::One(0), 4), []);
        assert_eq!(flushed(&mut ledger, Peers::All, 3), [1, 3]);
        ledger.record(1, 5, 1);
        // The operations after a fence do not make it flush again.
        assert!(!ledger.needs_flush(Peers::One(1), 4) && ledger.needs_flush(Peers::All, 4));
        assert_eq!(flushed(&mut ledger, Peers::All, 5), [2, 1]);
        assert!(ledger.listed.is_empty());
    }

    #[test]
    fn a_stream_of_later_operations_does_not_starve_a_quiet() {
        let mut ledger = Ledger::new(1);
        ledger.record(0, 1, 0);
        assert_eq!(ledger.settle(Peers::All, 1, |_, _| Ok(false)), Ok(false));
        ledger.record(0, 2, 1);
        assert!(!ledger.needs_flush(Peers::All, 1) && ledger.needs_flush(Peers::All, 2));
    }

    #[test]
    fn a_failed_flush_is_still_owed_and_spares_no_other() {
        let mut ledger = Ledger::new(2);
        ledger.record(0, 1, 0);
        ledger.record(1, 2, 0);
        let flush = |pe, _| if pe == 0 { Err(Error::Stopped) } else { Ok(true) };
        assert_eq!(ledger.settle(Peers::All, 2, flush), Err(Error::Stopped));
        assert_eq!(flushed(&mut ledger, Peers::All, 2), [0]);
    }
}
