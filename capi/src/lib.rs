//! farput for C and C++.

mod native;
mod shmem;

use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A pointer through which a call gives a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A panic spoils no lock: it either aborts, or finds each change under the lock to be one step.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
