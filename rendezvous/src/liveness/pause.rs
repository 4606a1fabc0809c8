//! How a waiting thread passes the time.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Some tens of microseconds: longer than a reply from a peer that has a core.
const SPIN_ROUNDS: u32 = 1024;

/// A poll of a network takes about 100 ns, so this is some tens of microseconds too.
const AWAKE_ROUNDS: u32 = 256;

/// A poll of sockets takes as long as this many rounds of spinning. It divides `SPIN_ROUNDS`.
const SOCKET_POLL_ROUNDS: u32 = 16;

/// A yield that takes this long has given another thread a whole time slice.
const SLOW_YIELD: Duration = Duration::from_micros(500);

/// For how long a thread does not yield after its first slow yield, and after many in a row.
const BUSY_PERIODS: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(1)];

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

    /// The same for a core that this many PEs share. Each poll costs it some 10 µs, so a few hundred
    /// PEs that each woke every millisecond would leave it no time for the PE that they wait for.
    fn among(self, pes_per_core: u32) -> Self {
        let others = pes_per_core.saturating_sub(4).min(1000);
        let shortest = self.shortest.max(Duration::from_micros(5) * others);
        Self { shortest, longest: self.longest.max(Duration::from_micros(100) * others), ..self }
    }

    fn after(&self, idle: Duration) -> Duration {
        (idle / self.share).clamp(self.shortest, self.longest)
    }
}

thread_local! {
    /// When this thread's current wait stopped spinning.
    static SINCE: Cell<Instant> = Cell::new(Instant::now());
    /// How many rounds this thread has spun since its polls of sockets last moved bytes.
    static SINCE_TRAFFIC: Cell<u32> = const { Cell::new(u32::MAX) };
    /// When this thread's last slow yield ended, and for how long its core counts as busy from then.
    static BUSY: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

/// How long a core counts as busy after a slow yield, given the time since the one before and the
/// period after that. One slow yield may be chance, but each that soon follows costs another slice.
fn busy_period(last: Option<(Duration, Duration)>) -> Duration {
    match last {
        Some((since, period)) if since < 2 * period => (8 * period).min(BUSY_PERIODS[1]),
        _ => BUSY_PERIODS[0],
    }
}

/// Spins, then yields, then sleeps.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    spin_rounds: u32,
    /// How long to yield before the first sleep. With `None`, it never sleeps.
    spin: Option<Duration>,
    sleeps: Sleeps,
    pub(super) pes_per_core: u32,
}

impl Pause {
    /// Where `pes` outnumber their `cores`, the awaited PE may need this very core.
    pub fn new(spin: impl Into<Option<Duration>>, pes: usize, cores: usize) -> Self {
        let (spin, pes_per_core) = (spin.into(), (pes / cores.max(1)) as u32);
        let spin_rounds = if pes > cores { 0 } else { SPIN_ROUNDS };
        Self { spin_rounds, spin, sleeps: Sleeps::WAIT.among(pes_per_core), pes_per_core }
    }

    /// Has the calling thread's wait spin and yield for its whole time again before it sleeps, since its
    /// polls are serving peers.
    pub fn put_off_sleep() {
        SINCE.set(Instant::now());
        SINCE_TRAFFIC.set(0);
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

    /// The same for a wait that a peer will wake. Returns false if it should sleep instead: once it
    /// has yielded for long enough, or at once while other work competes for the core.
    #[inline]
    pub fn pause_unless_sleepy(&self, rounds: u32) -> bool {
        if rounds < self.spin_rounds {
            std::hint::spin_loop();
            return true;
        }
        self.yield_unless_sleepy(rounds)
    }

    /// A pause between polls that make system calls. Every operation over sockets waits, so on a
    /// busy core it sleeps: a yield would cost each of them a time slice.
    #[inline]
    pub(crate) fn pause_between_socket_polls(&self, rounds: u32) {
        let (rounds, spun) = (rounds.saturating_mul(SOCKET_POLL_ROUNDS), SINCE_TRAFFIC.get());
        if spun < self.spin_rounds && rounds > self.spin_rounds {
            SINCE_TRAFFIC.set(spun + SOCKET_POLL_ROUNDS);
        } else if !self.pause_unless_sleepy(rounds) {
            std::thread::sleep(self.sleeps.after(SINCE.get().elapsed()));
        }
    }

    #[cold]
    fn yield_unless_sleepy(&self, rounds: u32) -> bool {
        let before = Instant::now();
        if rounds == self.spin_rounds {
            SINCE.set(before);
        }
        let busy = BUSY.get().map(|(at, period)| (before - at, period));
        let is_busy = busy.is_some_and(|(since, period)| since < period);
        if self.spin.is_some_and(|spin| is_busy || before - SINCE.get() >= spin) {
            return false;
        }
        std::thread::yield_now();
        let after = Instant::now();
        if after - before >= SLOW_YIELD {
            BUSY.set(Some((after, busy_period(busy))));
        }
        true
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

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_wait_that_can_be_woken_sleeps_at_once_on_a_busy_core_unless_told_never_to() {
        let sleeps = |spin, pes| !Pause::new(spin, pes, 2).pause_unless_sleepy(0);
        assert!(!sleeps(Some(HOUR), 4));
        BUSY.set(Some((Instant::now(), HOUR)));
        assert!(sleeps(Some(HOUR), 4) && !sleeps(Some(HOUR), 2) && !sleeps(None, 4));
    }

    #[test]
    fn only_slow_yields_in_a_row_lengthen_the_busy_period() {
        let after = |since, period| {
            busy_period(Some(<_>::from([since, period].map(Duration::from_millis)))).as_millis()
        };
        assert_eq!([after(21, 20), after(200, 160), after(2001, 1000)], [160, 1000, 20]);
    }
}
