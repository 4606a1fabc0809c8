//! A moment by which something must have happened.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use farput_os::clock::Moment;

use crate::Config;

/// How often start-up looks for what sends no signal, such as the end of a PE that never called.
pub(crate) const TICK: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Deadline {
    from: Moment,
    /// `Duration::MAX` never passes.
    pub limit: Duration,
    /// See [`Config::give_up`].
    give_up: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { from: Moment::now(), limit, give_up: None }
    }

    /// The deadline of a start-up that begins now.
    pub fn of_start(config: &Config) -> Self {
        Self { give_up: config.give_up.clone(), ..Self::after(config.start_timeout) }
    }

    /// For what must succeed at once or not at all.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    /// A deadline that is as long as this one was, counted from now.
    pub fn renewed(&self) -> Self {
        Self { from: Moment::now(), ..self.clone() }
    }

    /// This deadline, or `limit` from now if that is sooner.
    pub fn within(&self, limit: Duration) -> Self {
        Self { limit: self.left().min(limit), ..self.renewed() }
    }

    /// Sleeps before another try: briefly at first, since the others are usually about to be ready.
    pub fn back_off(&self) {
        let pause = (self.from.elapsed() / 8).clamp(Duration::from_micros(200), TICK);
        std::thread::sleep(pause.min(self.left()));
    }

    /// How long to sleep before asking [`has_passed`](Self::has_passed) again.
    pub fn next_look(&self) -> Duration {
        if self.give_up.is_some() { self.left().min(TICK) } else { self.left() }
    }

    fn left(&self) -> Duration {
        if self.give_up.as_ref().is_some_and(|give_up| give_up()) {
            return Duration::ZERO;
        }
        self.limit.saturating_sub(self.from.elapsed())
    }

    /// The error of a launcher's service that was still waiting for some ranks at this deadline.
    pub fn as_late_error(&self) -> io::Error {
        let text = format!("not every rank arrived within {:?}", self.limit);
        io::Error::new(io::ErrorKind::TimedOut, text)
    }

    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }
}
