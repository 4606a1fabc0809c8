//! What every section is given: its options, and the place for its rows.

use crate::report::{Outcome, Row};

/// What a section works with.
#[derive(Clone)]
pub struct Bench {
    /// Whether only the data matters, so that the section should do as little as it can.
    pub quick: bool,
    /// Whether a launcher started the PEs, so that each is a process.
    pub launched: bool,
    /// Never empty. Sibling hyperthreads come last.
    pub cores: Vec<usize>,
    #[cfg(feature = "cuda")]
    pub nvshmem_peer: Option<std::path::PathBuf>,
    pub outcome: Outcome,
}

impl Bench {
    /// The core for the section's `nth` busy thread.
    pub fn core(&self, nth: usize) -> usize {
        self.cores[nth % self.cores.len()]
    }

    pub fn add(&mut self, row: Row) {
        self.outcome.rows.push(row);
    }

    /// Says why the section, or a part of it, cannot run here.
    pub fn skip(&mut self, reason: impl Into<String>) {
        self.outcome.skipped.push(reason.into());
    }
}
