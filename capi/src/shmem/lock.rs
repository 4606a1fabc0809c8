//! Locks.

use std::ffi::{c_int, c_long, c_void};
use std::mem::ManuallyDrop;
use std::thread;

use farput::LockGuard;
use farput_os::sanitizer::Ordered;

use super::call::Call;
use crate::locked;

const _: () = assert!(size_of::<c_long>() == size_of::<u64>());

thread_local! {
    /// Asking for it each time would cost two atomics.
    static THREAD: thread::ThreadId = thread::current().id();
}

fn hold(call: Call, lock: *const c_void, guard: LockGuard<'static>) {
    let holder = (ManuallyDrop::new(guard), THREAD.with(|id| *id));
    locked(&call.library().locks).insert(lock.addr(), holder);
}

#[unsafe(no_mangle)]
extern "C" fn farputi_set_lock(call: Call, lock: *const c_void) {
    let _ordered = Ordered::begin();
    let library = call.library();
    let holder = locked(&library.locks).get(&lock.addr()).map(|(_, thread)| *thread);
    if holder == Some(THREAD.with(|id| *id)) {
        call.fail(format_args!(
            "the caller holds the lock at {lock:p} already, and would wait for ever"
        ));
    }
    hold(call, lock, call.check(library.context().lock(call.variable("lock", lock))));
}

#[unsafe(no_mangle)]
extern "C" fn farputi_test_lock(call: Call, lock: *const c_void) -> c_int {
    let _ordered = Ordered::begin();
    let guard = call.check(call.library().context().try_lock(call.variable("lock", lock)));
    guard.map(|guard| hold(call, lock, guard)).is_none().into()
}

#[unsafe(no_mangle)]
extern "C" fn farputi_clear_lock(call: Call, lock: *const c_void) {
    let _ordered = Ordered::begin();
    let held = locked(&call.library().locks).remove(&lock.addr());
    let (guard, _) = held
        .unwrap_or_else(|| call.fail(format_args!("this PE does not hold the lock at {lock:p}")));
    call.check(ManuallyDrop::into_inner(guard).unlock());
}
