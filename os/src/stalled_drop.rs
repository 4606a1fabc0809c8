//! Drops that wait for work which may never end, such as a kernel that waits for a peer.
//!
//! A function that returns an error drops its locals before its caller learns of the error. If the
//! work would only end on that news, the drop would wait for ever. It cannot tell an error from a
//! success, and must go on waiting to keep the work's memory alive. So it tells the caller instead.

use std::cell::Cell;
use std::ptr::NonNull;
use std::time::Duration;

use crate::clock::Moment;

/// How long a drop waits before it counts as stalled.
const PATIENCE: Duration = Duration::from_secs(1);

type Handler<'a> = NonNull<dyn Fn() + 'a>;

thread_local! {
    static HANDLER: Cell<Option<Handler<'static>>> = const { Cell::new(None) };
}

/// Runs `body`, and calls `handler` whenever a drop within it stalls.
pub fn handling<T>(handler: &dyn Fn(), body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Handler<'static>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            HANDLER.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is taken back before this call ends.
    let handler = unsafe { std::mem::transmute::<Handler<'_>, Handler<'static>>(handler.into()) };
    let _restore = Restore(HANDLER.replace(Some(handler)));
    body()
}

/// A drop calls this before it blocks. If this thread has a handler, it is called unless the work
/// ends within a second. During a panic it is called without that delay.
pub fn watch(has_ended: impl Fn() -> bool) {
    let Some(handler) = HANDLER.get() else { return };
    let began = Moment::now();
    while !has_ended() {
        if std::thread::panicking() || began.elapsed() >= PATIENCE {
            // SAFETY: the call of `handling` that borrows it is further up this thread's stack.
            return unsafe { handler.as_ref() }();
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}
