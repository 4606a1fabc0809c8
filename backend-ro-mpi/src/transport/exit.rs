//! The end of MPI.
//!
//! It cannot be started twice, so a library that farput initialised outlives every job and ends with
//! the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use mpi::ffi;

use super::failure::GRACE;
use super::library::{Guard, check};
use super::open::close_all;

/// The process that initialised MPI. A forked child inherits the destructor, but not the duty.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// A destructor with this priority runs after the program's exit handlers and global destructors,
/// which may still use a job, and before the MPI library's own.
#[used]
#[unsafe(link_section = ".fini_array.00100")]
static DESTRUCTOR: extern "C" fn() = finalise;

pub(super) fn finalise_at_exit() {
    // A static link leaves out what nothing refers to.
    std::hint::black_box(&DESTRUCTOR);
    OWNER.store(std::process::id(), Relaxed);
}

pub(super) fn is_ours() -> bool {
    OWNER.load(Relaxed) != 0
}

/// `MPI_Finalize` waits for every rank, so a rank that leaves a job which others still run must not
/// call it. That rank just exits, and the launcher ends the others.
pub extern "C" fn finalise() {
    // A thread that exits with the turn may be in a signal handler that interrupted an MPI call.
    if OWNER.load(Relaxed) != std::process::id() || Guard::is_held() || !close_all() {
        return;
    }
    if let Ok(turn) = Guard::idle(&|waited| waited > GRACE) {
        turn.end();
        // SAFETY: MPI is running, and the worker calls it in this thread's turn.
        let end = || check("MPI_Finalize", unsafe { ffi::MPI_Finalize() });
        // There is no limit, since other ranks may compute for long after their last job.
        let _ = turn.on_worker(&Arc::default(), &|_| false, end);
    }
}
