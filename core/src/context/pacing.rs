//! How often tests poll a network.
//!
//! A loop of tests must keep the transport running, but a poll takes a hundred times as long as a
//! test. So tests that come in quick succession share one poll. Tests that are far apart, and the
//! first after any operation on the link, always poll.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU64};

use super::Context;
use crate::Result;

/// The time between two polls that it aims for, and so the most that it adds to a message's delay.
const BETWEEN_POLLS_NANOS: u64 = 1000;

/// The most tests that share a poll. It bounds the delay when a program's tests slow down.
const MOST_TESTS: u64 = 64;

/// Threads that race on it only move a poll by a few tests.
#[derive(Default)]
pub(super) struct Pacing {
    /// How many more tests may skip the poll, and how many could after the last one.
    left: AtomicU8,
    allowed: AtomicU8,
    /// When the last poll ended, in nanoseconds.
    polled_at: AtomicU64,
}

impl Pacing {
    #[inline(always)]
    pub(super) fn poll_next_time(&self) {
        self.left.store(0, Relaxed);
    }

    /// Counts a test, and says whether it may skip the poll.
    #[inline(always)]
    pub(super) fn skips(&self) -> bool {
        let left = self.left.load(Relaxed).checked_sub(1);
        left.inspect(|&left| self.left.store(left, Relaxed)).is_some()
    }
}

/// How many tests may skip the next poll, if the last run of `skipped` ones took `nanos`.
fn next_allowance(skipped: u8, nanos: u64) -> u8 {
    let tests = u64::from(skipped) + 1;
    let fitting = tests * BETWEEN_POLLS_NANOS / nanos.max(1);
    fitting.min(2 * tests).min(MOST_TESTS).saturating_sub(1) as u8
}

impl Context<'_> {
    /// The [`progress`](Self::progress) of a test that may not skip it.
    pub(super) fn progress_for_test(&self) -> Result<()> {
        // A test that skips its poll is not counted, so with a profiler none does.
        if !self.world.is_networked() || self.state.profiler.is_some() {
            return self.progress();
        }
        let (pacing, now) = (&self.state.pacing, || self.world.wait.now().as_nanos() as u64);
        let since = now().saturating_sub(pacing.polled_at.load(Relaxed));
        self.progress()?;
        let allowed = next_allowance(pacing.allowed.load(Relaxed), since);
        pacing.allowed.store(allowed, Relaxed);
        pacing.left.store(allowed, Relaxed);
        pacing.polled_at.store(now(), Relaxed);
        Ok(())
    }
}

#[test]
fn only_tests_in_quick_succession_share_a_poll() {
    let after_polls = |polls, nanos_for_each: u64| {
        (0..polls).fold(0, |skipped, _| {
            next_allowance(skipped, (u64::from(skipped) + 1) * nanos_for_each)
        })
    };
    assert_eq!([1, 2, 3, 100].map(|polls| after_polls(polls, 3)), [1, 3, 7, 63]);
    assert_eq!([0, 100, 600, 1_000_000].map(|nanos| after_polls(100, nanos)), [63, 9, 0, 0]);
    assert_eq!(next_allowance(63, 1_000_000), 0);
}
