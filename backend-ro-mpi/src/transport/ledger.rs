//! Which targets are owed a flush, and on which windows.

use farput_core::{Peers, Result, Ticket};

/// One bit for each of a transport's windows.
pub(super) type Windows = u8;

#[derive(Clone, Copy, Debug, Default)]
struct Debt {
    /// The first operation since the last flush, if `windows` has any.
    oldest: Ticket,
    windows: Windows,
    listed: bool,
}

/// Its cost per call follows the number of targets in use, not the size of the job.
#[derive(Debug)]
pub(super) struct Ledger {
    debts: Box<[Debt]>,
    /// Every PE that is owed a flush, and some that were.
    listed: Vec<usize>,
}

impl Ledger {
    pub(super) fn new(pes: usize) -> Self {
        Self { debts: vec![Debt::default(); pes].into(), listed: Vec::new() }
    }

    #[inline]
    pub(super) fn record(&mut self, pe: usize, window: usize, ticket: Ticket) {
        let debt = &mut self.debts[pe];
        if debt.windows == 0 {
            debt.oldest = ticket;
        }
        debt.windows |= 1 << window;
        if !std::mem::replace(&mut debt.listed, true) {
            self.listed.push(pe);
        }
    }

    /// Whether one of `peers` is owed a flush for an operation up to `ticket`.
    #[inline]
    pub(super) fn owes(&self, peers: Peers, ticket: Ticket) -> bool {
        let owes = |&pe: &usize| self.debts[pe].is_due(ticket);
        match peers {
            Peers::One(pe) => owes(&pe),
            Peers::All => self.listed.iter().any(owes),
        }
    }

    /// Notes that `windows` have been flushed for `pe`.
    #[inline]
    pub(super) fn forgive(&mut self, pe: usize, windows: Windows) {
        self.debts[pe].windows &= !windows;
    }

    /// Notes that `windows` have been flushed for every PE.
    pub(super) fn forgive_all(&mut self, windows: Windows) {
        self.listed.iter().for_each(|&pe| self.debts[pe].windows &= !windows);
    }

    /// The windows on which some PE other than `pe` is owed a flush.
    #[inline]
    pub(super) fn of_others(&self, pe: usize) -> Windows {
        let others = self.listed.iter().filter(|&&other| other != pe);
        others.fold(0, |windows, &other| windows | self.debts[other].windows)
    }

    /// A PE that is owed a flush, and on which windows.
    #[inline]
    pub(super) fn any(&mut self) -> Option<(usize, Windows)> {
        while let Some(pe) = self.listed.pop_if(|pe| self.debts[*pe].windows == 0) {
            self.debts[pe].listed = false;
        }
        self.listed.last().map(|&pe| (pe, self.debts[pe].windows))
    }

    /// Calls `flush` for each of `peers` that [`owes`](Self::owes) would report.
    #[inline]
    pub(super) fn settle(
        &mut self,
        peers: Peers,
        ticket: Ticket,
        mut flush: impl FnMut(usize, Windows) -> Result<()>,
    ) -> Result<()> {
        let mut settle = |pe: usize, debt: &mut Debt| {
            if debt.is_due(ticket) {
                flush(pe, debt.windows)?;
                debt.windows = 0;
            }
            Ok(())
        };
        if let Peers::One(pe) = peers {
            return settle(pe, &mut self.debts[pe]);
        }
        let mut outcome = Ok(());
        self.listed.retain(|&pe| {
            let debt = &mut self.debts[pe];
            outcome = outcome.and(settle(pe, debt));
            debt.listed = debt.windows != 0;
            debt.listed
        });
        outcome
    }
}

impl Debt {
    #[inline]
    fn is_due(&self, ticket: Ticket) -> bool {
        self.windows != 0 && self.oldest <= ticket
    }
}

#[cfg(test)]
mod tests {
    use farput_core::Error;

    use super::*;

    fn flushes(ledger: &mut Ledger, peers: Peers, ticket: Ticket) -> Vec<(usize, Windows)> {
        let mut made = Vec::new();
        let note = |pe, windows| {
            made.push((pe, windows));
            Ok(())
        };
        ledger.settle(peers, ticket, note).unwrap();
        made
    }

    #[test]
    fn only_targets_and_windows_with_earlier_operations_are_flushed() {
        let mut ledger = Ledger::new(4);
        for (ticket, (pe, window)) in (1..).zip([(1, 0), (3, 1), (1, 2), (2, 1)]) {
            ledger.record(pe, window, ticket);
        }
        assert_eq!(flushes(&mut ledger, Peers::One(0), 4), []);
        assert_eq!(flushes(&mut ledger, Peers::All, 3), [(1, 0b101), (3, 0b010)]);
        ledger.record(1, 1, 5);
        // The operations after a fence do not make it flush again.
        assert!(!ledger.owes(Peers::One(1), 4) && ledger.owes(Peers::All, 4));
        assert_eq!(flushes(&mut ledger, Peers::All, 5), [(2, 0b010), (1, 0b010)]);
        assert!(ledger.listed.is_empty());
    }

    #[test]
    fn a_failed_flush_is_still_owed_and_spares_no_other() {
        let mut ledger = Ledger::new(2);
        ledger.record(0, 0, 1);
        ledger.record(1, 0, 2);
        let flush = |pe, _| if pe == 0 { Err(Error::Stopped) } else { Ok(()) };
        assert_eq!(ledger.settle(Peers::All, 2, flush), Err(Error::Stopped));
        assert_eq!(flushes(&mut ledger, Peers::All, 2), [(0, 1)]);
    }
}
