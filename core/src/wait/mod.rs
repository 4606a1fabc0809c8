//! How waits pass the time, and how they learn that a peer has gone.

mod custom;
mod doorbell;
mod sleep;

use core::sync::atomic::AtomicU32;
use core::time::Duration;

#[cfg(loom)]
pub use doorbell::modelled_doorbell;
pub(crate) use sleep::{DOORBELL_BYTES, Doorbell, Sleeper};

use crate::Observer;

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

/// How a peer has said that its operations are complete, and that it will start no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Farewell {
    /// It is waiting for the others to finish too, and can be reached meanwhile.
    Finishing,
    /// It has left on purpose, without waiting for the others.
    Ended,
    /// It has left without saying that its work was done.
    Dropped,
    /// The same, after a call of its own timed out. Errors say that it has failed.
    TimedOut,
}

impl Farewell {
    /// Whether the peer may have left undone what others wait for.
    pub fn is_early(self) -> bool {
        self >= Self::Dropped
    }
}

/// How many peers have stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Departures {
    /// Those that have failed, finished or said [`Farewell`].
    pub all: usize,
    /// Those whose farewell [is early](Farewell::is_early).
    pub early: usize,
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

    /// The pause of a wait that a mapped peer can end with [`wake`](Self::wake): one in a collective
    /// or for a lock. It either pauses and returns true, or returns false to have the caller
    /// [`sleep`](Self::sleep). By default such waits poll like all others.
    fn pause_unless_sleepy(&self, rounds: u32) -> bool {
        self.pause(rounds);
        true
    }

    /// Sleeps for at most `limit` if `word` still holds `value`, as a futex does. The word is in
    /// memory that peers map. It may return early.
    fn sleep(&self, word: &AtomicU32, value: u32, limit: Duration) {
        let _ = (word, value, limit);
    }

    /// Wakes all that [`sleep`](Self::sleep) on `word`, in any PE.
    fn wake(&self, word: &AtomicU32) {
        let _ = word;
    }

    /// How many PEs there are for each core of this machine. Where there are many, their polls
    /// would take all its time, so waits sleep longer. It is the same on PEs that map each other.
    fn pes_per_core(&self) -> u32 {
        1
    }

    /// The time since any fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// What is known of `pe`.
    fn peer(&self, pe: usize) -> PeerState {
        let _ = pe;
        PeerState::Running
    }

    /// How many peers are [`PeerState::Failed`]. It must rise only after [`peer`](Self::peer)
    /// reports the failure.
    fn failures(&self) -> usize {
        0
    }

    /// A count that rises with [`failures`](Self::failures), and with each farewell that
    /// [is early](Farewell::is_early). Every wait polls it, so it must be cheap.
    fn bad_news(&self) -> usize {
        self.failures()
    }

    /// The peer that failed first, if that is known. An error names it in preference to those that
    /// failed later, perhaps because of it.
    fn first_failure(&self) -> Option<usize> {
        None
    }

    /// What `pe` has said as it stopped. It may still be [`PeerState::Running`].
    fn farewell(&self, pe: usize) -> Option<Farewell> {
        (self.peer(pe) == PeerState::Finished).then_some(Farewell::Ended)
    }

    /// How many peers have stopped. Waits on variables poll it, so it must be cheap, and it must
    /// rise only after [`peer`](Self::peer) or [`farewell`](Self::farewell) reports the news.
    fn departures(&self) -> Departures {
        Departures { all: self.failures(), early: 0 }
    }

    /// If `pe` has stopped because another PE failed or left early, that other PE.
    fn cause(&self, pe: usize) -> Option<usize> {
        let _ = pe;
        None
    }

    /// Whether it is known that no other thread or kernel of this PE will act before the caller
    /// does. A wait that no peer can end asks again and again, once it has lasted a second.
    /// If it `has_deadline`, its own thread will act again, so others' waits must go on.
    fn is_only_active_thread(&self, has_deadline: bool) -> bool {
        let _ = has_deadline;
        false
    }

    /// Whether the calling thread's wait should end now, as it would at its deadline. A wait that lasts
    /// asks again and again, while it holds none of the core's locks.
    fn is_interrupted(&self) -> bool {
        false
    }

    /// Called after the program has acknowledged a peer's end, for an embedder whose kernels wait too.
    fn after_acknowledgement(&self) {}

    /// What is told of long waits, if anything is. It must be there before the first context is.
    fn observer(&self) -> Option<&dyn Observer> {
        None
    }
}

/// Measures how long a loop has polled, leaving out the time for which it was suspended.
///
/// A suspension shows as a gap between two readings that is far longer than the gap before it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    last_reading: Option<Duration>,
    last_gap: Duration,
    elapsed: Duration,
}

impl Stopwatch {
    /// A gap up to this always counts.
    const SHORT_GAP: Duration = Duration::from_millis(100);

    /// The time since the first reading, given the clock's time `now`.
    pub fn read(&mut self, now: Duration) -> Duration {
        let gap = now.saturating_sub(self.last_reading.replace(now).unwrap_or(now));
        let is_usual = gap <= Self::SHORT_GAP.max(2 * self.last_gap);
        self.elapsed += if is_usual { gap } else { self.last_gap };
        self.last_gap = gap;
        self.elapsed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elapsed(readings: &[u64]) -> u128 {
        let mut stopwatch = Stopwatch::default();
        let read = readings.iter().map(|&now| stopwatch.read(Duration::from_millis(now)));
        read.last().unwrap().as_millis()
    }

    #[test]
    fn a_suspension_does_not_count_but_slow_polls_do() {
        assert_eq!(elapsed(&[7, 8, 9, 59]), 52);
        assert_eq!(elapsed(&[7, 8, 9, 60_009, 60_010]), 4);
        assert_eq!(elapsed(&[0, 500, 1000, 1600, 2100]), 1600);
    }
}
