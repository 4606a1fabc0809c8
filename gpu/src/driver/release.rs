//! Freeing GPU memory and unloading code, without waiting for other PEs' kernels.
//!
//! A driver makes those calls wait for every running kernel of the process. A PE that fails drops
//! what it holds before the others hear of its failure, and their kernels may be waiting for just
//! that news. So one thread makes all such calls, and callers wait for it only briefly.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::worker::Worker;

/// Longer than a release takes on an idle GPU.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Whether the release in progress has outlasted its caller's wait, so that later ones would too.
static OVERDUE: AtomicBool = AtomicBool::new(false);

static WORKER: OnceLock<Option<Worker>> = OnceLock::new();

/// Has `release` run after all earlier ones. Unless kernels hold it up, it is done on return.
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

/// Makes an allocation. If memory is short while some is yet to be freed, it waits for that.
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
