//! The layout of the control segment: the symmetric memory that the library uses itself.

use crate::emulate::{EXCHANGES, MAILBOX_BYTES};

/// Offsets within the control segment, which begins at offset 0.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Control {
    pes: u64,
    pub(crate) teams: usize,
    pub(crate) scratch: usize,
}

/// One team's part of the control segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TeamArea {
    /// Two words for each PE, which that PE writes in turn.
    pub(crate) arrivals: u64,
    /// Two bytes for each PE: messages sent to it and seen from it. Local.
    pub(crate) counts: u64,
    /// Two buffers of `Control::scratch` bytes, which members write in turn.
    pub(crate) scratch: u64,
    /// `Control::work` bytes that only this PE writes.
    pub(crate) work: u64,
}

impl Control {
    pub(crate) fn new(pes: usize, teams: usize, scratch: usize) -> Self {
        Self { pes: pes as u64, teams, scratch }
    }

    /// Where an emulated atomic's compare-and-swap leaves the value that it found. Local.
    pub(crate) fn exchange_cell(index: usize) -> u64 {
        8 * index as u64
    }

    /// Where `pe` leaves its requests and its answers.
    pub(crate) fn mailbox(pe: usize) -> u64 {
        Self::exchange_cell(EXCHANGES) + MAILBOX_BYTES * pe as u64
    }

    pub(crate) fn work(&self) -> usize {
        4 * self.scratch
    }

    #[inline]
    pub(crate) fn team(&self, slot: usize) -> TeamArea {
        // Pairs of cache lines, which CPUs fetch together.
        let line = |bytes: u64| bytes.next_multiple_of(128);
        let (arrivals, counts) = (line(16 * self.pes), line(2 * self.pes));
        let buffers = 2 * self.scratch as u64;
        let each = arrivals + counts + buffers + self.work() as u64;
        let start = line(Self::mailbox(self.pes as usize)) + slot as u64 * each;
        let scratch = start + arrivals + counts;
        TeamArea { arrivals: start, counts: start + arrivals, scratch, work: scratch + buffers }
    }

    pub(crate) fn len(&self) -> usize {
        self.team(self.teams).arrivals as usize
    }
}
