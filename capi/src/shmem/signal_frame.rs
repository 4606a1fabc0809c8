//! What a signal has interrupted, for a call that may come from its handler.

use std::ffi::{c_int, c_void};
use std::ptr;

type Step = unsafe extern "C" fn(frame: *mut c_void, argument: *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(step: Step, argument: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: *mut c_int) -> usize;
}

/// What lies below a signal handler on a thread's stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interrupted {
    /// There is no handler on it.
    Nothing,
    /// The program's own code, which may hold a lock of `malloc`'s.
    Program,
    /// A call of the library, which may hold any of its locks. Where the library is linked
    /// statically, its code cannot be told from the program's, and all counts as this.
    Call,
}

/// Where the executable or library that holds `address` begins, or 0 if that is not known.
fn object_of(address: *const c_void) -> usize {
    // SAFETY: zeros are a valid record, which `dladdr` only fills in.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut found);
        found.dli_fbase.addr()
    }
}

/// What a signal has interrupted on the caller's thread.
pub(super) fn interrupted() -> Interrupted {
    /// Gives 0 to go on to the next frame.
    unsafe extern "C" fn step(frame: *mut c_void, found: *mut c_void) -> c_int {
        let mut is_interrupted = 0;
        // SAFETY: the unwinder passes a frame, and `found` is the variable below.
        let (code, found) = unsafe {
            (_Unwind_GetIPInfo(frame, &mut is_interrupted), &mut *found.cast::<Interrupted>())
        };
        if code != 0 && (is_interrupted != 0 || *found != Interrupted::Nothing) {
            let is_ours =
                object_of(ptr::without_provenance(code)) == object_of(step as *const c_void);
            *found = if is_ours { Interrupted::Call } else { Interrupted::Program };
        }
        (*found == Interrupted::Call).into()
    }
    let mut found = Interrupted::Nothing;
    // SAFETY: `step` gets the argument that it expects.
    unsafe { _Unwind_Backtrace(step, (&raw mut found).cast()) };
    found
}
