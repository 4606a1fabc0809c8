//! What becomes of a job when its process exits without having finalised it.
//!
//! A PE that exits with status 0 has finished, and its peers go on. With any other it has failed.
//! The job lasts until the program's own exit handlers and destructors have run.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::call::Call;
use super::library::Library;
use super::signal_frame::{Interrupted, interrupted};
use super::state::{CLAIM_NAME, EXIT, HAS_LEFT, has_left, is_exiting, is_forked};
use super::{context, ending};

/// Whether leaving is a finalisation, which waits for all PEs.
static FINALIZES: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// Like `atexit`, but the handler learns the status.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// `exit` destroys its thread's locals before it runs any handler. So this can put [`at_exit`] ahead
/// of the program's handlers, which must not enter a call that a signal has interrupted.
struct GoFirst;

impl Drop for GoFirst {
    fn drop(&mut self) {
        if Library::get().is_some() && interrupted() == Interrupted::Call {
            register();
        }
    }
}

fn register() {
    // SAFETY: the handler does not unwind, and the library is never unloaded.
    unsafe { on_exit(at_exit, ptr::null_mut()) };
}

/// Call it when a job has started.
pub(super) fn prepare() {
    thread_local!(static GO_FIRST: GoFirst = const { GoFirst });
    static ONCE: Once = Once::new();
    ONCE.call_once(register);
    let _ = GO_FIRST.try_with(|_| {});
    FINALIZES.store(false, Relaxed);
}

/// Makes this job's exit a finalisation.
pub(super) fn finalize_too() {
    FINALIZES.store(true, Relaxed);
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    ending::give_way();
    if is_forked() || is_exiting() {
        return;
    }
    let interrupted = Library::get().map_or(Interrupted::Nothing, |_| interrupted());
    if EXIT.set((status, interrupted)).is_ok() && interrupted == Interrupted::Call {
        if status == 0 {
            leave_from_handler();
        }
        ending::withdraw_for_exit(status);
    }
}

/// Runs after the program's destructors.
#[unsafe(no_mangle)]
extern "C" fn farputi_unload() {
    let Some(&(status, interrupted)) = EXIT.get() else { return };
    if is_forked() || is_exiting() {
        return;
    }
    match (status, interrupted) {
        (0, Interrupted::Nothing) => {
            leave();
            return ending::stop_watching(CLAIM_NAME);
        }
        (0, _) => leave_from_handler(),
        _ => {}
    }
    ending::leave_to_caller(status);
}

/// Leaves the job as finished, and frees nothing: other threads may still be in calls.
fn leave() {
    let Some(library) = Library::get().filter(|_| !has_left()) else { return };
    let call = Call::named(c"exit");
    if FINALIZES.load(Relaxed) {
        context::complete_all(call, library);
    } else {
        context::quiet_all(call);
    }
    library.job.leave();
    HAS_LEFT.store(true, Relaxed);
}

/// A PE that cannot leave in good order from a signal handler ends as failed, which ends the job.
pub(super) fn leave_from_handler() {
    let Some(library) = Library::get().filter(|_| !has_left()) else { return };
    ending::run_for_handler(leave);
    if !HAS_LEFT.swap(true, Relaxed) {
        library.job.fail();
    }
}
