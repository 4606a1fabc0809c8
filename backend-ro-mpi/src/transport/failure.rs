//! When a wait inside MPI is given up because a PE has failed.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// How long a wait may last once a PE has failed. MPI does not say which PE a call waits for, so
/// the wait may still succeed.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// The first PE of a job that is known to have failed, and since when.
#[derive(Debug, Default)]
pub(super) struct Failure(OnceLock<(usize, Instant)>);

impl Failure {
    pub(super) fn report(&self, pe: usize) {
        self.0.get_or_init(|| (pe, Instant::now()));
    }

    /// The failed PE, if a wait has outlasted `GRACE`. `began` is called only after a failure.
    pub(super) fn ends_wait(&self, began: impl FnOnce() -> Instant) -> Option<usize> {
        let &(pe, known) = self.0.get()?;
        (began().max(known).elapsed() > GRACE).then_some(pe)
    }
}
