//! What peers have said about how and why they stop.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use farput_core::{Departures, Farewell};

/// Each in the place of its number, which is its code on the wire too. A later one replaces an
/// earlier.
const FAREWELLS: [Farewell; 4] =
    [Farewell::Finishing, Farewell::Ended, Farewell::Dropped, Farewell::TimedOut];

/// What a PE tells all its peers before it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// `pe` has said this. It is the sender, or a PE that the sender is about to name as a cause.
    Farewell { pe: usize, farewell: Farewell },
    /// If the sender stops, that is because `pe` has failed or left early.
    Cause { pe: usize },
}

impl Notice {
    /// The PE that it is about.
    pub fn pe(self) -> usize {
        let (Self::Farewell { pe, .. } | Self::Cause { pe }) = self;
        pe
    }

    /// What it says of that PE, as a byte.
    pub fn code(self) -> u8 {
        match self {
            Self::Cause { .. } => 0,
            Self::Farewell { farewell, .. } => code_of(farewell),
        }
    }

    /// The reverse of [`pe`](Self::pe) and [`code`](Self::code).
    pub fn decode(pe: usize, code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::Cause { pe }),
            _ => Some(Self::Farewell { pe, farewell: farewell_of(code)? }),
        }
    }
}

fn code_of(farewell: Farewell) -> u8 {
    farewell as u8 + 1
}

#[inline]
fn farewell_of(code: u8) -> Option<Farewell> {
    FAREWELLS.get(usize::from(code).checked_sub(1)?).copied()
}

#[derive(Default)]
struct Peer {
    /// Its farewell's code, or 0.
    farewell: AtomicU8,
    /// 1 more than the cause that it named last, or 0.
    named_cause: AtomicUsize,
    /// The cause that stood when it stopped.
    cause: OnceLock<usize>,
    is_counted: AtomicBool,
}

pub(super) struct Farewells {
    peers: Box<[Peer]>,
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
