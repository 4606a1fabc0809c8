//! Jobs whose PEs are threads of this process.

use std::sync::OnceLock;
use std::thread;

use crate::error::{could_not, failed_peer};
use crate::{Builder, Error, Job, Loss, Result, ThreadSeat};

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
    ///
    /// For more than two PEs it sets `CUDA_DEVICE_MAX_CONNECTIONS`, unless that is set already or
    /// the process has other threads, so that no PE's kernel is queued behind another's that waits.
    pub fn spawn<T: Send, E: From<Error> + Send>(
        &self,
        count: usize,
        pe: impl Fn(&Job) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        farput_rendezvous::check_size(count).map_err(Error::from)?;
        #[cfg(feature = "cuda")]
        ask_for_hardware_queues(count);
        let first_failed = OnceLock::new();
        let run = |seat: ThreadSeat| {
            let rank = seat.rank();
            let job = self.start_in_seat(seat).inspect_err(|error| {
                // An error that only names another PE is not the cause.
                if failed_peer(*error).is_none() {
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
                .map_err(could_not("start a PE's thread", Loss::Instance))?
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

/// Has CUDA, when it starts, make enough hardware queues for the streams of `count` PEs.
///
/// ```standalone_crate
/// let before = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS");
/// let seen = farput::spawn(3, |_| Ok(std::env::var("CUDA_DEVICE_MAX_CONNECTIONS")))?;
/// assert_eq!(seen[0], before.or(Ok("16".into())));
/// # Ok::<(), farput::Error>(())
/// ```
#[cfg(feature = "cuda")]
fn ask_for_hardware_queues(count: usize) {
    const NAME: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    // CUDA makes 8 by default and 32 at most. A PE has two streams of farput's, and its own.
    let queues = (4 * count).next_power_of_two().min(32);
    let is_alone = || {
        let status = farput_os::descriptor::read_to_string("/proc/self/status").unwrap_or_default();
        status.lines().any(|line| line.split_whitespace().eq(["Threads:", "1"]))
    };
    if queues > 8 && std::env::var_os(NAME).is_none() && is_alone() {
        // SAFETY: the process has no other thread, so nothing else is using the environment.
        unsafe { std::env::set_var(NAME, queues.to_string()) };
    }
}
