//! Which peers are gone, and what that means for a wait.
//!
//! A peer has *failed* if it died or cannot be reached, and has *left early* if it dropped its job
//! without finishing it. Either ends every wait that the peer might have satisfied, until the program
//! *acknowledges* it. The embedder's [`Wait`](crate::Wait) brings the news, and this file acts on it.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};

use crate::{Error, Farewell, PeerState, Result, Segment, World};

/// For how many milliseconds `test` may return false after a peer has left early, before it gives an
/// error instead. A loop of tests must not spin forever, but a single test after the job's last
/// barrier is harmless.
const TESTING_MILLIS: u64 = 1000;

#[derive(Debug, Default)]
pub(super) struct Losses {
    /// How many peers are marked as gone. It is raised after the mark, so whoever sees it sees that.
    gone: AtomicUsize,
    /// The last value of `Wait::bad_news` that was acted on.
    noticed: AtomicUsize,
    /// How many peers had left early by then.
    early: AtomicUsize,
    /// The peer that was marked failed last.
    newest: AtomicUsize,
    /// The first unacknowledged peer that an error has named, plus 1. It is 0 if there is none.
    blamed: AtomicUsize,
    /// Whether a call has timed out since the last collective that all members completed.
    timed_out: AtomicBool,
    /// The millisecond, plus 1, at which a test first failed after a peer had left early, or 0.
    testing_since: AtomicU64,
    /// [`FORKED`] or [`LEFT`] once every call must fail, and 0 before.
    closed: AtomicU8,
}

const FORKED: u8 = 1;
const LEFT: u8 = 2;

impl World<'_> {
    /// Asks the [`Wait`](crate::Wait) who has failed, and closes the routes to them. Every wait
    /// does this. An embedder that calls it on hearing of a failure makes even a plain put to the
    /// dead peer an error.
    #[inline]
    pub fn notice_failures(&self) {
        let news = self.wait.bad_news();
        if news != self.losses.noticed.load(Acquire) {
            self.record_failures(news);
        }
    }

    #[cold]
    fn record_failures(&self, news: usize) {
        let failed = (0..self.size()).filter(|&pe| self.wait.peer(pe) == PeerState::Failed);
        failed.for_each(|pe| self.mark_gone(pe));
        self.losses.early.fetch_max(self.wait.departures().early, Release);
        self.losses.noticed.fetch_max(news, Release);
    }

    /// How many peers are known to have left early.
    #[inline]
    pub(crate) fn early_count(&self) -> usize {
        self.losses.early.load(Acquire)
    }

    #[cold]
    pub(crate) fn mark_gone(&self, pe: usize) {
        let Some(peer) = self.routes.peers.get(pe) else { return };
        let finished = self.wait.peer(pe) == PeerState::Finished;
        if !peer.gone.swap(true, SeqCst) {
            peer.close(0..Segment::WINDOWS);
            if !finished {
                self.losses.newest.store(pe, Relaxed);
            }
            self.losses.gone.fetch_add(1, Release);
        }
    }

    /// Makes every call an error, in a forked child of the PE. It only loads and stores, so a fork
    /// handler may call it.
    pub fn disown(&self) {
        self.close_as(FORKED);
    }

    /// Makes every call, and every wait that is under way, end with [`Error::Left`]. It is for a
    /// PE that has left its job while handles to this world remain.
    pub fn close(&self) {
        self.close_as(LEFT);
    }

    fn close_as(&self, reason: u8) {
        self.losses.closed.store(reason, Relaxed);
        (0..self.size()).for_each(|pe| self.mark_gone(pe));
    }

    /// `Ok` unless this world is closed, or is a forked child's copy.
    #[inline]
    pub(crate) fn check_owned(&self) -> Result<()> {
        match self.losses.closed.load(Relaxed) {
            0 => Ok(()),
            LEFT => Err(Error::Left),
            _ => Err(Error::Invalid { rule: "a forked child cannot use its parent's job" }),
        }
    }

    #[inline]
    pub(crate) fn gone_count(&self) -> usize {
        self.losses.gone.load(Acquire)
    }

    pub(crate) fn is_gone(&self, pe: usize) -> bool {
        self.routes.peers[pe].gone.load(Acquire)
    }

    /// The error of a call that needs `pe`, which has gone or said farewell.
    pub(crate) fn gone_error(&self, pe: usize) -> Error {
        match (self.wait.peer(pe), self.wait.farewell(pe)) {
            (PeerState::Failed, _) | (_, None | Some(Farewell::TimedOut)) => {
                Error::PeerFailed { pe }
            }
            _ => Error::PeerFinished { pe },
        }
    }

    /// The [`gone_error`](Self::gone_error) of `pe`, if it is gone or has announced that it is leaving.
    #[inline]
    pub(crate) fn absence(&self, pe: usize) -> Option<Error> {
        (self.is_gone(pe) || self.wait.farewell(pe).is_some()).then(|| self.gone_error(pe))
    }

    /// The state of `pe` as the program sees it.
    pub(crate) fn state_of(&self, pe: usize) -> PeerState {
        match (self.wait.peer(pe), self.wait.farewell(pe)) {
            (PeerState::Failed, _) | (_, Some(Farewell::TimedOut)) => PeerState::Failed,
            (PeerState::Finished, _) | (_, Some(Farewell::Ended | Farewell::Dropped)) => {
                PeerState::Finished
            }
            _ if self.is_gone(pe) => PeerState::Failed,
            _ => PeerState::Running,
        }
    }

    /// Prepares an error for the program. Every wait passes its error through this, and so should a
    /// wait that an embedder writes.
    ///
    /// If the error names a PE that only gave up because of another, the result names that other.
    /// The world remembers the error, for [`blamed`](Self::blamed) and
    /// [`has_timed_out`](Self::has_timed_out).
    #[cold]
    pub fn report(&self, error: Error) -> Error {
        if let Err(disowned) = self.check_owned() {
            return disowned;
        }
        let (Error::PeerFailed { pe } | Error::PeerFinished { pe }) = error else {
            self.losses.timed_out.fetch_or(matches!(error, Error::Timeout { .. }), Relaxed);
            return error;
        };
        let cause = self.wait.cause(pe).filter(|&pe| pe < self.size() && !self.is_acknowledged(pe));
        let named = cause.unwrap_or(pe);
        if named < self.size() && !self.is_acknowledged(named) {
            let _ = self.losses.blamed.compare_exchange(0, named + 1, Relaxed, Relaxed);
        }
        cause.map_or(error, |cause| self.gone_error(cause))
    }

    /// The first peer that an error has named, unless it has been acknowledged since. A PE that
    /// leaves because of it passes it on, so that the others name the first cause too.
    pub fn blamed(&self) -> Option<usize> {
        self.losses.blamed.load(Relaxed).checked_sub(1)
    }

    /// Whether an error has named `pe`. That can come before the [`Wait`](crate::Wait)'s news.
    pub(crate) fn blames(&self, pe: usize) -> bool {
        self.blamed() == Some(pe)
    }

    /// Whether a call has timed out, and no collective has succeeded since.
    pub fn has_timed_out(&self) -> bool {
        self.losses.timed_out.load(Relaxed)
    }

    /// Called when a collective succeeds, which shows that earlier timeouts did no lasting harm.
    #[inline(always)]
    pub(crate) fn forget_timeouts(&self) {
        if self.losses.timed_out.load(Relaxed) {
            self.losses.timed_out.store(false, Relaxed);
        }
    }

    pub(crate) fn acknowledge(&self, pe: usize) {
        self.routes.peers[pe].acknowledged.store(true, Relaxed);
        let _ = self.losses.blamed.compare_exchange(pe + 1, 0, Relaxed, Relaxed);
        self.losses.testing_since.store(0, Relaxed);
        self.wait.after_acknowledgement();
    }

    /// Of the PEs that the program has acknowledged, how many have failed and how many left early.
    pub fn acknowledged_counts(&self) -> (usize, usize) {
        self.notice_failures();
        let left_early = |&pe: &usize| self.wait.farewell(pe).is_some_and(Farewell::is_early);
        let acknowledged = |&pe: &usize| self.is_acknowledged(pe);
        let early = (0..self.size()).filter(acknowledged).filter(left_early);
        (self.failed().filter(acknowledged).count(), early.count())
    }

    /// A peer that has left early and has not been acknowledged.
    #[cold]
    pub(crate) fn early_leaver(&self) -> Option<usize> {
        let matters = |pe: usize| {
            self.wait.farewell(pe).is_some_and(Farewell::is_early) && !self.is_acknowledged(pe)
        };
        (0..self.size()).find(|&pe| matters(pe))
    }

    /// An error naming an [`early_leaver`](Self::early_leaver), if there is one.
    pub(crate) fn check_early_leavers(&self) -> Result<()> {
        self.early_leaver().map_or(Ok(()), |pe| Err(self.gone_error(pe)))
    }

    /// The same for `test`, which gives the error only after [`TESTING_MILLIS`].
    #[inline]
    pub(crate) fn check_early_leavers_for_test(&self) -> Result<()> {
        if self.early_count() == 0 { Ok(()) } else { self.check_time_spent_testing() }
    }

    #[cold]
    fn check_time_spent_testing(&self) -> Result<()> {
        self.check_early_leavers().or_else(|error| {
            let now = self.wait.now().as_millis() as u64 + 1;
            match self.losses.testing_since.compare_exchange(0, now, Relaxed, Relaxed) {
                Err(since) if now.saturating_sub(since) >= TESTING_MILLIS => Err(error),
                _ => Ok(()),
            }
        })
    }

    /// The error of a wait on a variable when no PE or thread is left that could change it.
    #[cold]
    pub(crate) fn nobody_left(&self) -> Error {
        let others = (0..self.size()).filter(|&pe| pe != self.pe);
        let rule = "this job has one PE, and that has no other thread to change the variable";
        let named = others.min_by_key(|&pe| self.is_acknowledged(pe));
        named.map_or(Error::Invalid { rule }, |pe| self.gone_error(pe))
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

    pub(crate) fn is_unacknowledged_failure(&self, pe: usize) -> bool {
        !self.is_acknowledged(pe) && self.wait.peer(pe) != PeerState::Finished
    }

    /// An error naming the first failed PE for which `matters` holds.
    #[inline]
    pub(crate) fn check_failures(&self, mut matters: impl FnMut(usize) -> bool) -> Result<()> {
        let Some(lowest) = self.failed().find(|&pe| matters(pe)) else { return Ok(()) };
        let first = self.wait.first_failure().filter(|&pe| pe < self.size() && matters(pe));
        Err(Error::PeerFailed { pe: first.unwrap_or(lowest) })
    }
}
