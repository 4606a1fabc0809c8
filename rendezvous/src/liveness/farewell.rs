//! What peers have said about how and why they stop.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use farput_core::{Departures, Farewell};

use super::news::{code_of, farewell_of};

#[derive(Default)]
struct Peer {
    /// Its farewell's code, or 0.
    farewell: AtomicU8,
    /// One more than the number of the PE that it has last named as its cause, or 0 for none.
    named_cause: AtomicUsize,
    /// The PE that it had named as its cause when it stopped.
    cause: OnceLock<usize>,
    /// Whether `stopped` includes it.
    is_counted: AtomicBool,
}

pub(super) struct Farewells {
    peers: Box<[Peer]>,
    /// How many peers have said farewell or have gone, and how many of those left work undone.
    stopped: AtomicUsize,
    early: AtomicUsize,
}

impl Farewells {
    pub fn new(size: usize) -> Self {
        let peers = (0..size).map(|_| Peer::default()).collect();
        Self { peers, stopped: 0.into(), early: 0.into() }
    }

    #[inline]
    pub fn of(&self, pe: usize) -> Option<Farewell> {
        farewell_of(self.peers.get(pe)?.farewell.load(Acquire))
    }

    pub fn record(&self, pe: usize, farewell: Farewell) {
        let before = farewell_of(self.peers[pe].farewell.fetch_max(code_of(farewell), AcqRel));
        if farewell.is_early() && !before.is_some_and(Farewell::is_early) {
            // Release, here and in `count`: a waiter that sees a count rise also sees the news.
            self.early.fetch_add(1, Release);
        }
        self.count(pe);
    }

    /// Counts `pe` among those that have stopped, unless it is already.
    pub fn count(&self, pe: usize) {
        if !self.peers[pe].is_counted.swap(true, Relaxed) {
            self.stopped.fetch_add(1, Release);
        }
    }

    #[inline]
    pub fn departures(&self) -> Departures {
        Departures { all: self.stopped.load(Acquire), early: self.early.load(Acquire) }
    }

    pub fn note_cause(&self, pe: usize, cause: usize) {
        self.peers[pe].named_cause.store(cause + 1, Relaxed);
    }

    pub fn named_cause(&self, pe: usize) -> Option<usize> {
        self.peers[pe].named_cause.load(Relaxed).checked_sub(1)
    }

    /// Makes the cause that `pe` has named its cause for good, and returns it.
    pub fn confirm_cause(&self, pe: usize) -> Option<usize> {
        let named = self.named_cause(pe)?;
        Some(*self.peers[pe].cause.get_or_init(|| named))
    }

    pub fn cause(&self, pe: usize) -> Option<usize> {
        self.peers.get(pe)?.cause.get().copied()
    }
}
