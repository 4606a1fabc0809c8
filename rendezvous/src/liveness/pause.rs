//! How a waiting thread passes the time.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Some tens of microseconds: longer than a reply from a peer that has a core.
const SPIN_ROUNDS: u32 = 1024;

/// A poll of a network takes about 100 ns, so this is some tens of microseconds too.
const AWAKE_ROUNDS: u32 = 256;

/// How a thread sleeps between polls: for a share of the time that it has been idle, within limits.
#[derive(Clone, Copy, Debug)]
struct Sleeps {
    share: u32,
    shortest: Duration,
    longest: Duration,
}

impl Sleeps {
    /// Oversleeping adds at most an eighth to a wait. Its longest sleeps cost about 1% of a core.
    const WAIT: Self =
        Self { share: 8, shortest: Duration::ZERO, longest: Duration::from_millis(1) };

    /// A kernel cannot wake its proxy. With the timer's own delay, a command after a pause is late
    /// by under 2% of that pause, and by under 1 ms.
    const PROXY: Self = Self {
        share: 80,
        shortest: Duration::from_micros(15),
        longest: Duration::from_micros(900),
    };

    fn after(&self, idle: Duration) -> Duration {
        (idle / self.share).clamp(self.shortest, self.longest)
    }
}

thread_local! {
    /// When this thread's current wait stopped spinning.
    static SINCE: Cell<Instant> = Cell::new(Instant::now());
}

/// Spins, then yields, then sleeps.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    spin_rounds: u32,
    /// How long to yield before the first sleep. With `None`, it never sleeps.
    spin: Option<Duration>,
    sleeps: Sleeps,
}

impl Pause {
    /// Where `pes` outnumber their `cores`, the awaited PE may need this very core.
    pub fn new(spin: impl Into<Option<Duration>>, pes: usize, cores: usize) -> Self {
        let spin = spin.into();
        Self { spin_rounds: if pes > cores { 0 } else { SPIN_ROUNDS }, spin, sleeps: Sleeps::WAIT }
    }

    /// The same with shorter sleeps, for the calling thread, which is a proxy's.
    pub fn for_this_proxy(self) -> Self {
        // By default Linux may end each sleep 50 µs late. If it refuses, that is all that is lost.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1000));
        Self { sleeps: Sleeps::PROXY, ..self }
    }

    /// A pause between polls that serve peers. It never sleeps, and with a core to itself it
    /// seldom yields, since a request that comes meanwhile waits for the system call.
    #[inline]
    pub fn pause_awake(&self, rounds: u32) {
        // The last of each run, so that a count which has stopped at `u32::MAX` still yields.
        if self.spin_rounds == 0 || rounds % AWAKE_ROUNDS == AWAKE_ROUNDS - 1 {
            std::thread::yield_now()
        }
    }

    /// Pauses between two polls of a wait that has made `rounds` of them.
    #[inline]
    pub fn pause(&self, rounds: u32) {
        if rounds < self.spin_rounds { std::hint::spin_loop() } else { self.give_way(rounds) }
    }

    /// Whether the pause after these `rounds` would be a sleep.
    pub fn is_sleepy(&self, rounds: u32) -> bool {
        rounds > self.spin_rounds
            && matches!(self.spin, Some(spin) if SINCE.get().elapsed() >= spin)
    }

    #[cold]
    fn give_way(&self, rounds: u32) {
        let Some(spin) = self.spin else { return std::thread::yield_now() };
        if rounds == self.spin_rounds {
            SINCE.set(Instant::now());
        }
        match SINCE.get().elapsed().checked_sub(spin) {
            None => std::thread::yield_now(),
            Some(idle) => std::thread::sleep(self.sleeps.after(idle)),
        }
    }
}
