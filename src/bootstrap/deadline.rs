//! A moment by which something must have happened.

use std::time::Duration;

use farput_os::clock::Moment;

/// How often start-up looks for what sends no signal, such as the end of a PE that never called.
pub(super) const TICK: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    from: Moment,
    /// `Duration::MAX` never passes.
    pub limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { from: Moment::now(), limit }
    }

    /// For what must succeed at once or not at all.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    /// This deadline, or `limit` from now if that is sooner.
    pub fn within(&self, limit: Duration) -> Self {
        Self::after(self.left().min(limit))
    }

    /// Sleeps before another try: briefly at first, since the others are usually about to be ready.
    pub fn back_off(&self) {
        let pause = (self.from.elapsed() / 8).clamp(Duration::from_micros(200), TICK);
        std::thread::sleep(pause.min(self.left()));
    }

    pub fn left(&self) -> Duration {
        self.limit.saturating_sub(self.from.elapsed())
    }

    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }
}
