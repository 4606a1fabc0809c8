//! Keeps threads from putting work on idle streams at the same moment.
//!
//! CUDA gives a stream one of its hardware queues at the first launch, and again once other streams
//! have taken that queue over. Two threads that launch at the same moment can be given the same queue,
//! though others are free (seen with driver 580). One PE's second kernel then blocks the other's
//! first, for which its own first kernel waits.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

/// A launch can block, and may be waiting for the very kernel that the next thread is to launch.
/// So that thread waits only this long, by which time the first has long had its queue.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Turns {
    turn: Mutex<()>,
    /// Whether two threads have ever wanted a turn at once.
    is_contested: AtomicBool,
}

pub(super) static TURNS: Turns = Turns::new();

impl Turns {
    const fn new() -> Self {
        Self { turn: Mutex::new(()), is_contested: AtomicBool::new(false) }
    }

    /// Waits for a turn, which lasts until the result is dropped. A stream with work on it has its
    /// queue already, and its launch blocks when that is full, so it takes no turn. `is_idle` costs a
    /// driver call, which a program that launches from one thread is spared.
    pub fn take(&self, is_idle: impl FnOnce() -> bool) -> Option<MutexGuard<'_, ()>> {
        if self.is_contested.load(Relaxed) && !is_idle() {
            return None;
        }
        let mut since = None;
        loop {
            match self.turn.try_lock() {
                Ok(turn) => return Some(turn),
                Err(TryLockError::Poisoned(turn)) => return Some(turn.into_inner()),
                Err(TryLockError::WouldBlock) => self.is_contested.store(true, Relaxed),
            }
            if since.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT {
                return None;
            }
            std::thread::yield_now();
        }
    }
}

#[test]
fn a_blocked_launch_only_delays_others() {
    let turns = Turns::new();
    let blocked = turns.take(|| unreachable!("one thread asks the driver nothing"));
    assert!(blocked.is_some());
    assert!(turns.take(|| true).is_none());
    drop(blocked);
    assert!(turns.take(|| false).is_none(), "a busy stream would keep others from their turns");
    assert!(turns.take(|| true).is_some());
}
