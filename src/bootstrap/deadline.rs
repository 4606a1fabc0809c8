//! A moment by which something must have happened.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline {
    from: Instant,
    /// `Duration::MAX` never passes.
    pub limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { from: Instant::now(), limit }
    }

    pub fn left(&self) -> Duration {
        self.limit.saturating_sub(self.from.elapsed())
    }

    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }
}
