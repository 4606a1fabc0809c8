//! Whether a call comes from a signal handler.

use std::ffi::{c_int, c_void};

type Step = unsafe extern "C" fn(frame: *mut c_void, argument: *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(step: Step, argument: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: *mut c_int) -> usize;
}

/// Whether a signal has interrupted any function on the caller's stack. That function may hold a
/// lock of the library's, of MPI's or of `malloc`'s.
pub(super) fn is_in_handler() -> bool {
    unsafe extern "C" fn step(frame: *mut c_void, found: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a frame, and `found` is the number below. To return any
        // other than 0 ends the walk.
        unsafe {
            _Unwind_GetIPInfo(frame, found.cast());
            *found.cast()
        }
    }
    let mut found: c_int = 0;
    // SAFETY: `step` gets the argument that it expects.
    unsafe { _Unwind_Backtrace(step, (&raw mut found).cast()) };
    found != 0
}
