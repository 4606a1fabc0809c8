//! Jobs whose PEs are threads of this process.

use std::sync::OnceLock;
use std::thread;

use crate::{Builder, Error, Job, Result, ThreadSeat};

/// Runs `pe` on `count` threads, each a PE of one job, and returns their results in PE order.
///
/// See [`Builder::spawn`] for what happens when one fails.
pub fn spawn<T: Send>(count: usize, pe: impl Fn(&Job) -> Result<T> + Sync) -> Result<Vec<T>> {
    Builder::new().spawn(count, pe)
}

impl Builder {
    /// Runs `pe` on `count` threads, each a PE of one job, and returns their results in PE order.
    ///
    /// A PE that returns a value has finished, and the others go on without it.
    /// One that returns an error or panics counts as failed, so none waits for it in vain. The
    /// first such error is returned; a panic is resumed once all threads have ended.
    pub fn spawn<T: Send, E: From<Error> + Send>(
        &self,
        count: usize,
        pe: impl Fn(&Job) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        crate::bootstrap::check_size(count)?;
        let first_failed = OnceLock::new();
        let run = |seat: ThreadSeat| {
            let rank = seat.rank();
            let job = self.start_in_seat(seat).inspect_err(|error| {
                // An error that only names another PE is not the cause.
                if error.failed_peer().is_none() {
                    first_failed.get_or_init(|| rank);
                }
            })?;
            pe(&job).inspect(|_| job.mark_done()).inspect_err(|_| {
                first_failed.get_or_init(|| rank);
                job.fail();
            })
        };
        let mut outcomes = thread::scope(|scope| {
            let start = |seat: ThreadSeat| {
                thread::Builder::new()
                    .name(format!("PE {}", seat.rank()))
                    .spawn_scoped(scope, || run(seat))
            };
            let threads: std::io::Result<Vec<_>> =
                ThreadSeat::group(count).into_iter().map(start).collect();
            let ended: Vec<_> = threads
                .map_err(Error::os("start a PE's thread"))?
                .into_iter()
                .map(|thread| thread.join())
                .collect();
            Ok(ended
                .into_iter()
                .collect::<Result<Vec<_>, _>>()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        if let Some(&rank) = first_failed.get() {
            outcomes.swap(0, rank);
        }
        outcomes.into_iter().collect()
    }
}
