//! A clock that leaves out the time for which the process was suspended, for start-up's deadlines.
//!
//! Linux has no such clock. So while a [`Ticker`] lives, its thread keeps moving a ceiling that the
//! time cannot pass. A suspension stops that thread too, and what lies beyond the ceiling is dropped.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// The most of a suspension that counts.
const HEADROOM: Duration = Duration::from_millis(250);

static EPOCH: OnceLock<Instant> = OnceLock::new();
/// In nanoseconds: how much has been left out so far, and the most that the clock may show.
static LEFT_OUT: AtomicU64 = AtomicU64::new(0);
static CEILING: AtomicU64 = AtomicU64::new(u64::MAX);

/// The nanoseconds since the epoch, and how many of them count.
fn read() -> (u64, u64) {
    // The ceiling is read first: `set_ceiling` raises it only after it has left the time out.
    let (ceiling, left_out) = (CEILING.load(Acquire), LEFT_OUT.load(Acquire));
    let all = EPOCH.get_or_init(Instant::now).elapsed().as_nanos() as u64;
    (all, all.saturating_sub(left_out).min(ceiling))
}

fn set_ceiling(headroom: u64) {
    let (all, counted) = read();
    LEFT_OUT.fetch_max(all - counted, Release);
    CEILING.store(counted.saturating_add(headroom), Release);
}

/// A reading of the clock, used as an [`Instant`] is.
#[derive(Clone, Copy, Debug)]
pub struct Moment(u64);

impl Moment {
    /// The present.
    pub fn now() -> Self {
        Self(read().1)
    }

    /// The time since then, less the suspensions during which a [`Ticker`] lived.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(read().1.saturating_sub(self.0))
    }
}

/// Keeps suspensions out of the clock for as long as it lives.
#[derive(Debug)]
pub struct Ticker(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Ticker {
    /// If no thread can be started, suspensions count.
    pub fn start() -> Self {
        let (stop, stopped) = mpsc::channel();
        let thread = crate::thread::spawn("farput-clock", move || {
            set_ceiling(HEADROOM.as_nanos() as u64);
            while stopped.recv_timeout(TICK) == Err(mpsc::RecvTimeoutError::Timeout) {
                set_ceiling(HEADROOM.as_nanos() as u64);
            }
            // Another ticker, if there is one, sets it again at its next tick.
            set_ceiling(u64::MAX);
        });
        Self(thread.ok().map(|thread| (stop, thread)))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
