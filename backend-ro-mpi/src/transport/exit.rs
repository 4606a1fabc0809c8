//! The end of MPI.
//!
//! It cannot be started twice, so a library that farput initialised outlives every job and ends with the process.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use farput_core::{Error, Result};
use mpi::ffi;

use super::library::Guard;
use super::open::close_all;

/// The process that initialised MPI. A forked child inherits the exit handler, but not the duty.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(super) fn finalise_at_exit() -> Result<()> {
    OWNER.store(std::process::id(), Relaxed);
    // SAFETY: the handler is a plain function that does not unwind.
    match unsafe { libc::atexit(finalise) } {
        0 => Ok(()),
        _ => Err(Error::os("atexit", libc::ENOMEM)),
    }
}

pub(super) fn is_ours() -> bool {
    OWNER.load(Relaxed) != 0
}

/// `MPI_Finalize` waits for every rank, so a rank that leaves a job which others still run must not
/// call it. That rank just exits, and the launcher ends the others.
pub extern "C" fn finalise() {
    if OWNER.load(Relaxed) == std::process::id() && close_all() {
        let turn = Guard::wait();
        if turn.running().is_ok() {
            // SAFETY: MPI is running, and it is this thread's turn.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}
