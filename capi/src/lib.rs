//! farput for C and C++.

mod allocator;
mod handle;
mod native;
mod out;
mod shmem;

use std::sync::{Mutex, MutexGuard, PoisonError};

use handle::Handle;
use out::Out;

/// A panic spoils no lock: it either aborts, or finds each change under the lock to be one step.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Finishes `job`. Where the other C interface holds it too, the job goes on after a barrier.
fn finish(job: &std::sync::Arc<farput::Job>) -> Result<(), farput::CoreError> {
    match std::sync::Arc::strong_count(job) {
        1 => job.finish_shared(),
        _ => job.context().barrier_all(),
    }
}
