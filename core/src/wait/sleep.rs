//! Sleeping until a mapped peer sends a collective's message, or passes on a lock.
//!
//! Each PE has a few doorbells in its control segment. Waits that share one only wake each other
//! needlessly. No sleep is long, so deadlines and dead peers end these waits as they end any other.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use super::doorbell;
use crate::World;

/// How long a sleeper takes at most to notice what no doorbell announces. A timer that is due
/// before the scheduler's next tick would cost more to set than the rest of the sleep.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// From this many PEs for each core on, a machine is *crowded*. The longest sleep grows in step with
/// their number, up to `MOST_STRETCH` times, so that the sleepers' timers cost a fixed share of a core.
const CROWDED: u32 = 16;
const MOST_STRETCH: u32 = 16;

/// How many pauses [`World::spin_before_sleep`] makes: about a microsecond's worth of spinning.
const EAGER_ROUNDS: u32 = 32;

/// Partners in a collective are powers of two apart, so a prime number keeps them from sharing.
const FOR_MESSAGES: u32 = 31;
const FOR_LOCKS: u32 = 32;
/// The size of a PE's doorbells.
pub(crate) const DOORBELL_BYTES: u64 = 4 * (FOR_MESSAGES + FOR_LOCKS) as u64;

/// Names one doorbell of one PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Doorbell {
    pe: u32,
    index: u32,
}

impl Doorbell {
    /// The one that announces a collective's message.
    #[inline(always)]
    pub(crate) fn of_message(sender: usize, receiver: usize) -> Self {
        Self { pe: receiver as u32, index: sender as u32 % FOR_MESSAGES }
    }

    /// The one that announces a turn of a lock. Turns that follow each other have different ones.
    #[inline(always)]
    pub(crate) fn of_turn(home: usize, turn: u64) -> Self {
        Self { pe: home as u32, index: FOR_MESSAGES + turn as u32 % FOR_LOCKS }
    }
}

impl World<'_> {
    /// Its word, unless waits must keep polling because they also serve a network. On a crowded
    /// machine that costs more than it gains, so collectives sleep there even so.
    #[inline(always)]
    fn doorbell_word(&self, Doorbell { pe, index }: Doorbell) -> Option<&AtomicU32> {
        if self.is_networked() && (index >= FOR_MESSAGES || self.wait.pes_per_core() < CROWDED) {
            return None;
        }
        let word = self.routes.mapped(pe as usize, self.control.doorbell(index), 4)?;
        // SAFETY: an aligned word of a control segment, which stays mapped as long as the world.
        Some(unsafe { AtomicU32::from_ptr(word.cast().as_ptr()) })
    }

    /// Whether this PE and `pe` wake each other when they send a collective's message.
    #[inline]
    pub(crate) fn shares_doorbells_with(&self, pe: usize) -> bool {
        self.doorbell_word(Doorbell::of_message(self.pe, pe)).is_some()
    }

    /// Wakes whoever sleeps on `doorbell`. The caller has just stored what they wait for.
    #[inline(always)]
    pub(crate) fn ring(&self, doorbell: Doorbell) {
        if let Some(word) = self.doorbell_word(doorbell)
            && doorbell::ring(word)
        {
            self.wait.wake(word);
        }
    }

    /// The start of a wait that a doorbell can end. The news is often so near that building a
    /// future would delay seeing it. It gives up soon, and at once if there is other work to do.
    #[inline(always)]
    pub(crate) fn spin_before_sleep<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        for rounds in 0..EAGER_ROUNDS {
            let outcome = poll();
            if outcome.is_some()
                || self.is_networked()
                || self.gone_count() > 0
                || !self.wait.pause_unless_sleepy(rounds)
            {
                return outcome;
            }
        }
        None
    }
}

/// What a blocking call needs in order to sleep between its polls.
#[derive(Debug, Default)]
pub(crate) struct Sleeper {
    /// The doorbell that announces what the last poll did not find.
    expected: Cell<Option<Doorbell>>,
    /// The doorbell that was armed before that poll, and the value that it then had.
    armed: Cell<Option<(Doorbell, u32)>>,
}

impl Sleeper {
    /// Lets the next pause be a sleep on `doorbell`. A poll calls it when it finds nothing.
    #[inline]
    pub(crate) fn expect(&self, doorbell: Doorbell) {
        self.expected.set(Some(doorbell));
    }

    /// Whether the next pause may be a sleep, beside which reading the clock costs nothing.
    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.armed.get().is_some()
    }

    /// Passes the time between two polls. A sleep lasts no longer than the `time_left`.
    #[inline]
    pub(crate) fn pause(&self, world: &World<'_>, rounds: u32, time_left: Duration) {
        let (expected, armed) = (self.expected.take(), self.armed.take());
        let Some((doorbell, word)) = expected.zip(expected.and_then(|it| world.doorbell_word(it)))
        else {
            return world.wait.pause(rounds);
        };
        match armed {
            Some((same, value)) if same == doorbell => {
                let stretch = (world.wait.pes_per_core() / CROWDED).clamp(1, MOST_STRETCH);
                world.wait.sleep(word, value, time_left.min(LONGEST_SLEEP * stretch))
            }
            _ if world.wait.pause_unless_sleepy(rounds) => {}
            _ => self.armed.set(Some((doorbell, doorbell::arm(word)))),
        }
    }
}
