//! The one way to block.

use core::time::Duration;

/// What this PE knows of a peer. A peer leaves `Running` once and never comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerState {
    /// Alive, however slow.
    Running,
    /// Ended in good order, after completing its operations.
    Finished,
    /// Died, panicked or cannot be reached.
    Failed,
}

/// How to pause, what time it is, and which peers have gone. The embedder supplies it.
///
/// ```
/// use farput_core::Wait;
/// use std::time::{Duration, Instant};
///
/// struct Yield(Instant);
///
/// impl Wait for Yield {
///     fn pause(&self, _rounds: u32) { std::thread::yield_now() }
///     fn now(&self) -> Duration { self.0.elapsed() }
/// }
///
/// let wait = Yield(Instant::now());
/// let before = wait.now();
/// wait.pause(0);
/// assert!(wait.now() >= before);
/// ```
pub trait Wait: Sync {
    /// Lets others run, and returns soon: nothing wakes the caller, who polls again.
    ///
    /// `rounds` counts the earlier pauses of this wait, so that it can spin first, then yield,
    /// then sleep.
    fn pause(&self, rounds: u32);

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// What is known of `pe`.
    fn peer(&self, pe: usize) -> PeerState {
        let _ = pe;
        PeerState::Running
    }

    /// How many peers are [`PeerState::Failed`]. Every wait polls it, so it must be cheap, and
    /// it must rise only after [`peer`](Self::peer) reports the failure.
    fn failures(&self) -> usize {
        0
    }

    /// The peer that failed first, if that is known. An error names it in preference to those that
    /// failed later, perhaps because of it.
    fn first_failure(&self) -> Option<usize> {
        None
    }
}
