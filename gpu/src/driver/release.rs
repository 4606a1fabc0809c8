//! Freeing GPU memory and unloading code, without waiting for other PEs' kernels.
//!
//! A driver makes those calls wait for every running kernel of the process. A PE that fails frees
//! its resources before the others hear of the failure, and their kernels may be waiting for
//! exactly that news, which would deadlock. So a worker thread makes all such calls, and callers
//! wait for it only briefly.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::worker::Worker;

/// Longer than a release takes on an idle GPU.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Set once a caller has timed out on the release in progress, so that later callers do not wait.
static OVERDUE: AtomicBool = AtomicBool::new(false);

static WORKER: OnceLock<Option<Worker>> = OnceLock::new();

/// Runs `release` after all earlier releases. It is done on return, unless running kernels delay
/// it.
pub(super) fn soon(release: impl FnOnce() + Send + 'static) {
    let Some(worker) = WORKER.get_or_init(|| Worker::start("farput-free").ok()) else {
        return release();
    };
    let is_held_up = OVERDUE.load(Relaxed);
    let done = worker.run(move || {
        release();
        OVERDUE.store(false, Relaxed);
    });
    if !is_held_up && done.recv_timeout(LONGEST_WAIT).is_err() {
        OVERDUE.store(true, Relaxed);
    }
}

/// Makes an allocation. If that fails, it waits for pending releases and tries once more.
pub(crate) fn allocating<T>(
    allocate: impl Fn() -> farput_core::Result<T>,
) -> farput_core::Result<T> {
    allocate().or_else(|error| match WORKER.get() {
        Some(Some(worker)) => {
            let _ = worker.run(|| ()).recv();
            allocate()
        }
        _ => Err(error),
    })
}
