//! Leaving an Open MPI call that waits for a failed PE.
//!
//! Handing a call to the [worker](super::worker) costs two context switches when the PE has one
//! core. Open MPI offers a free alternative: while it waits, it calls the functions registered with
//! its progress engine, and ours jumps back to the caller. That leaves the library in the middle of
//! a call forever, so it suits a job that is lost anyway, but not a deadline.

use std::cell::{Cell, OnceCell};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::time::Instant;

use super::failure::Failure;
use super::library;
use super::turn::Guard;

unsafe extern "C" {
    fn farput_mpi_escapable(body: unsafe extern "C" fn(*mut c_void), argument: *mut c_void)
    -> bool;
    fn farput_mpi_escape() -> !;
}

struct Blocked<'a> {
    failure: &'a Failure,
    /// When the call first saw the failure.
    since: OnceCell<Instant>,
}

thread_local! {
    /// The call that this thread is making under [`escapable`], if any.
    static BLOCKED: Cell<*const Blocked<'static>> = const { Cell::new(ptr::null()) };
}

/// Whether [`escapable`] can cut a call short. MPI must be running, and idle.
pub(super) fn is_possible(turn: &Guard) -> bool {
    type Register = unsafe extern "C" fn(extern "C" fn() -> c_int) -> c_int;
    static IS_REGISTERED: OnceLock<bool> = OnceLock::new();
    *IS_REGISTERED.get_or_init(|| {
        // With `MPI_THREAD_MULTIPLE`, the application's other threads would hang on locks that the
        // abandoned call still holds.
        !library::allows_many_threads(turn)
            && library::is_open_mpi()
            // SAFETY: the function has had this signature since Open MPI 2, and our code stays loaded.
            && unsafe {
                let address = libc::dlsym(libc::RTLD_DEFAULT, c"opal_progress_register_lp".as_ptr());
                std::mem::transmute::<*mut c_void, Option<Register>>(address)
                    .is_some_and(|register| register(check) == 0)
            }
    })
}

/// Runs `body`, or returns `None` if `failure` cut its wait short. MPI must then not be called
/// again.
///
/// # Safety
///
/// `body` makes no nested call of this, and owns nothing that has a destructor while it calls MPI.
#[inline]
pub(super) unsafe fn escapable<T: Copy, F: FnMut() -> T>(
    _: &Guard,
    failure: &Failure,
    body: F,
) -> Option<T> {
    unsafe extern "C" fn enter<T, F: FnMut() -> T>(call: *mut c_void) {
        // SAFETY: it is the pair below.
        let (body, outcome) = unsafe { &mut *call.cast::<(F, Option<T>)>() };
        *outcome = Some(body());
    }
    let (blocked, mut call) = (Blocked { failure, since: OnceCell::new() }, (body, None));
    BLOCKED.set((&raw const blocked).cast());
    // SAFETY: this thread has the turn, and a jump skips no destructor, as the caller promises.
    let returned = unsafe { farput_mpi_escapable(enter::<T, F>, (&raw mut call).cast()) };
    BLOCKED.set(ptr::null());
    call.1.filter(|_| returned)
}

/// Open MPI calls this again and again while it waits.
extern "C" fn check() -> c_int {
    // SAFETY: the pointer is set only while `escapable` runs further up this thread's stack.
    if let Some(Blocked { failure, since }) = unsafe { BLOCKED.get().as_ref() }
        && failure.ends_wait(|| *since.get_or_init(Instant::now)).is_some()
    {
        // SAFETY: as above, and nothing in between has a destructor.
        unsafe { farput_mpi_escape() }
    }
    0
}
