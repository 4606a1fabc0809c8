//! What the PEs of one process know of each other: who is still running, and a first all-gather.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use farput_core::{Bootstrap, Error, PeerState, Result, Wait};

/// How a job's threads take turns.
pub(crate) trait Scheduler: Sync {
    /// As [`Wait::pause`].
    fn pause(&self, rounds: u32);
    /// As [`Wait::now`].
    fn now(&self) -> Duration;
    /// As [`Fixture::concurrently`](crate::Fixture::concurrently).
    fn concurrently(&self, count: usize, body: &(dyn Fn(usize) + Sync));
    /// Runs `helper` on another thread while this one runs `main`, and waits for both.
    fn beside(&self, helper: &(dyn Fn() + Sync), main: &mut dyn FnMut());
}

/// The state that a job's PEs share. It is their [`Wait`], and gives each a [`Bootstrap`].
pub(crate) struct Roster<'a> {
    pub(crate) scheduler: &'a dyn Scheduler,
    failed: Vec<AtomicBool>,
    failures: AtomicUsize,
    /// For each all-gather so far, its bytes and how many PEs have contributed.
    gathers: Mutex<Vec<(Vec<u8>, usize)>>,
    /// How many PEs need nothing more from the others.
    done: AtomicUsize,
}

impl<'a> Roster<'a> {
    pub(crate) fn new(scheduler: &'a dyn Scheduler, pes: usize) -> Self {
        let failed = (0..pes).map(|_| AtomicBool::new(false)).collect();
        Self { scheduler, failed, failures: 0.into(), gathers: Mutex::default(), done: 0.into() }
    }

    pub(crate) fn size(&self) -> usize {
        self.failed.len()
    }

    pub(crate) fn fail(&self, pe: usize) {
        if !self.failed[pe].swap(true, SeqCst) {
            self.failures.fetch_add(1, SeqCst);
        }
    }

    pub(crate) fn member(&self, pe: usize) -> Member<'_> {
        Member { roster: self, pe, gathers: 0, done: false }
    }

    fn gathers(&self) -> MutexGuard<'_, Vec<(Vec<u8>, usize)>> {
        self.gathers.lock().expect("all PEs gather the same length")
    }
}

impl Wait for Roster<'_> {
    fn pause(&self, rounds: u32) {
        self.scheduler.pause(rounds);
    }

    fn now(&self) -> Duration {
        self.scheduler.now()
    }

    fn peer(&self, pe: usize) -> PeerState {
        if self.failed[pe].load(SeqCst) { PeerState::Failed } else { PeerState::Running }
    }

    fn failures(&self) -> usize {
        self.failures.load(SeqCst)
    }
}

/// One PE of a [`Roster`]. It counts as failed if it is dropped before it [leaves](Self::leave).
pub(crate) struct Member<'a> {
    pub(crate) roster: &'a Roster<'a>,
    pe: usize,
    gathers: usize,
    done: bool,
}

impl Member<'_> {
    /// Calls `serve` until no PE needs this one's memory or its progress.
    pub(crate) fn leave(&mut self, mut serve: impl FnMut()) {
        self.done = true;
        self.roster.done.fetch_add(1, SeqCst);
        let mut rounds = 0_u32;
        while self.roster.done.load(SeqCst) < self.roster.size() {
            serve();
            self.roster.pause(rounds);
            rounds = rounds.saturating_add(1);
        }
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        if !self.done {
            self.roster.fail(self.pe);
            self.roster.done.fetch_add(1, SeqCst);
        }
    }
}

impl Bootstrap for Member<'_> {
    fn rank(&self) -> usize {
        self.pe
    }

    fn size(&self) -> usize {
        self.roster.size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (roster, nth) = (self.roster, self.gathers);
        self.gathers += 1;
        {
            let mut gathers = roster.gathers();
            if gathers.len() == nth {
                gathers.push((vec![0; all.len()], 0));
            }
            gathers[nth].0[self.pe * mine.len()..][..mine.len()].copy_from_slice(mine);
            gathers[nth].1 += 1;
        }
        let mut rounds = 0_u32;
        loop {
            // This is read first, so that a PE which fails just after contributing does not fail the call.
            let failures = roster.failures();
            match &roster.gathers()[nth] {
                (bytes, given) if *given == roster.size() => {
                    all.copy_from_slice(bytes);
                    return Ok(());
                }
                _ if failures > 0 => {
                    let pe = roster.failed.iter().position(|failed| failed.load(SeqCst));
                    return Err(Error::PeerFailed { pe: pe.expect("one has failed") });
                }
                _ => {}
            }
            roster.pause(rounds);
            rounds = rounds.saturating_add(1);
        }
    }
}
