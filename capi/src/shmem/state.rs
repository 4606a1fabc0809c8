//! How far this process has come: whether it has run a job, is a forked child, or is exiting.
//!
//! `lifecycle`, `exit` and `ending` set these flags. Calls read them to explain why there is no job.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use farput_os::Claim;

use super::signal_frame::Interrupted;

/// Held while a job starts or ends. While one runs, it keeps this process's [`CLAIM_NAME`].
pub(super) static CHANGING: Mutex<Option<Claim>> = Mutex::new(None);
/// Whether a job has ever been initialised.
pub(super) static HAS_RUN: AtomicBool = AtomicBool::new(false);
/// Whether this process was forked from a PE.
pub(super) static IS_FORKED: AtomicBool = AtomicBool::new(false);
/// The status given to `exit`, and what was interrupted if a signal handler called it.
pub(super) static EXIT: OnceLock<(c_int, Interrupted)> = OnceLock::new();
/// Whether the PE has left its job without closing the library.
pub(super) static HAS_LEFT: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The status with which this thread is ending the process, if it is.
    pub(super) static STATUS: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// A process may hold several copies of the library. Only the one that claims this name runs a job.
pub(super) const CLAIM_NAME: &str = "openshmem";
pub(super) const OTHER_COPY: &str = "another copy of the library in this process is initialised: \
    link the program and its plug-ins to the shared library, without -static-libfarput";

pub(super) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

pub(super) fn has_left() -> bool {
    HAS_LEFT.load(Relaxed)
}

/// Whether the caller is an exit handler, run by `shmem_global_exit`.
pub(super) fn is_exiting() -> bool {
    STATUS.get().is_some()
}

/// Whether the job is gone, so that a call that only cleans up does nothing. Exit handlers make such
/// calls.
pub(super) fn is_over() -> bool {
    is_forked() || has_left() || is_exiting()
}

pub(super) fn why_not_running() -> &'static str {
    if is_forked() {
        "this process is a forked child of the PE, and cannot use its job"
    } else if EXIT.get().is_some_and(|(_, interrupted)| *interrupted == Interrupted::Call) {
        "this exit handler cannot use the job: `exit` came from a signal that interrupted another call"
    } else if is_exiting() {
        "this exit handler cannot use the job, which has ended"
    } else if CHANGING.try_lock().is_ok_and(|claim| claim.is_none() && Claim::exists(CLAIM_NAME)) {
        OTHER_COPY
    } else if HAS_RUN.load(Relaxed) {
        "the library is not initialised: this call comes after shmem_finalize"
    } else {
        "the library is not initialised: call shmem_init first"
    }
}
