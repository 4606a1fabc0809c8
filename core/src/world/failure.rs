//! Which peers are gone, and what that means for a wait.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::{Error, PeerState, Result, Segment, World};

#[derive(Debug, Default)]
pub(super) struct Losses {
    /// How many peers are marked gone. It rises after the mark.
    gone: AtomicUsize,
    /// The last value of `Wait::failures` that was acted on.
    noticed: AtomicUsize,
    /// The peer that was marked failed last.
    newest: AtomicUsize,
}

impl World<'_> {
    /// Asks the [`Wait`](crate::Wait) who has failed, and closes the routes to them. Every wait
    /// does this. An embedder that calls it on hearing of a failure makes even a plain put to the
    /// dead peer an error.
    #[inline]
    pub fn notice_failures(&self) {
        let failures = self.wait.failures();
        if failures != self.losses.noticed.load(Acquire) {
            let failed = (0..self.size()).filter(|&pe| self.wait.peer(pe) == PeerState::Failed);
            failed.for_each(|pe| self.mark_gone(pe));
            self.losses.noticed.fetch_max(failures, Release);
        }
    }

    #[cold]
    pub(crate) fn mark_gone(&self, pe: usize) {
        let Some(peer) = self.routes.peers.get(pe) else { return };
        let finished = self.wait.peer(pe) == PeerState::Finished;
        if finished {
            peer.acknowledged.store(true, Relaxed);
        }
        if !peer.gone.swap(true, SeqCst) {
            peer.close(0..Segment::WINDOWS);
            if !finished {
                self.losses.newest.store(pe, Relaxed);
            }
            self.losses.gone.fetch_add(1, Release);
        }
    }

    #[inline]
    pub(crate) fn gone_count(&self) -> usize {
        self.losses.gone.load(Acquire)
    }

    pub(crate) fn is_gone(&self, pe: usize) -> bool {
        self.routes.peers[pe].gone.load(Acquire)
    }

    pub(crate) fn gone_error(&self, pe: usize) -> Error {
        match self.wait.peer(pe) {
            PeerState::Finished => Error::PeerFinished { pe },
            _ => Error::PeerFailed { pe },
        }
    }

    /// `Ok` if `pe` is a PE that can be reached.
    pub(crate) fn check_pe(&self, pe: usize) -> Result<()> {
        if pe >= self.size() {
            return Err(Error::BadPe { pe, size: self.size() });
        }
        if self.is_gone(pe) { Err(self.gone_error(pe)) } else { Ok(()) }
    }

    /// The PEs that have failed.
    pub(crate) fn failed(&self) -> impl Iterator<Item = usize> {
        let any = if self.gone_count() == 0 { 0 } else { self.size() };
        (0..any).filter(|&pe| self.is_gone(pe) && self.wait.peer(pe) != PeerState::Finished)
    }

    /// The PE that failed last, if any has.
    pub(crate) fn newest_failure(&self) -> Option<usize> {
        let newest = self.losses.newest.load(Relaxed);
        self.failed().find(|&pe| pe == newest).or_else(|| self.failed().last())
    }

    /// An error naming a PE whose failure has not been acknowledged, if there is one.
    #[inline]
    pub fn check_acknowledged(&self) -> Result<()> {
        self.check_failures(|pe| !self.is_acknowledged(pe))
    }

    pub(crate) fn is_acknowledged(&self, pe: usize) -> bool {
        self.routes.peers[pe].acknowledged.load(Relaxed)
    }

    /// An error naming the first failed PE for which `matters` holds.
    #[inline]
    pub(crate) fn check_failures(&self, mut matters: impl FnMut(usize) -> bool) -> Result<()> {
        let Some(lowest) = self.failed().find(|&pe| matters(pe)) else { return Ok(()) };
        let first = self.wait.first_failure().filter(|&pe| pe < self.size() && matters(pe));
        Err(Error::PeerFailed { pe: first.unwrap_or(lowest) })
    }
}
