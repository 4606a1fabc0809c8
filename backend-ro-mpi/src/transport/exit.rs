//! Finalising MPI.
//!
//! MPI cannot be initialised twice, so if farput initialised it, it outlives every job and ends
//! with the process.

use std::env;
use std::io::Read;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use mpi::ffi;

use super::failure::GRACE;
use super::library::{check, is_open_mpi};
use super::open::{close_all, is_any_open};
use super::turn::Guard;

/// The process that initialised MPI. A forked child inherits the destructor, but must not finalise.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// A destructor with this priority runs after the program's exit handlers and global destructors,
/// which may still use a job, and before the MPI library's own.
#[used]
#[unsafe(link_section = ".fini_array.00100")]
static DESTRUCTOR: extern "C" fn() = finalise;

/// A duplicate of MPICH's socket to its launcher.
static LAUNCHER: OnceLock<UnixStream> = OnceLock::new();

pub(super) fn finalise_at_exit() {
    // Refers to the destructor, since a static link would otherwise drop it.
    std::hint::black_box(&DESTRUCTOR);
    OWNER.store(std::process::id(), Relaxed);
}

/// Call it once `MPI_Init` has returned.
///
/// From version 4.1 on, MPICH disconnects from its launcher in its own exit handler, and expects
/// `MPI_Finalize` to come first. Otherwise the launcher treats the exit as a crash, and kills the
/// other ranks. So this registers a handler after MPICH's, which therefore runs before it.
pub(super) fn finalise_before_mpich_leaves() {
    extern "C" fn finalise_if_unused() {
        if !is_any_open() {
            finalise_mpi();
        }
    }
    if is_open_mpi() {
        return;
    }
    // SAFETY: the handler does not unwind, and the library is never unloaded.
    unsafe { libc::atexit(finalise_if_unused) };
    let descriptor = env::var("PMI_FD").ok().and_then(|number| number.parse().ok());
    // SAFETY: MPI has just used the descriptor, and keeps it open.
    let copy = descriptor.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned());
    if let Some(Ok(socket)) = copy {
        LAUNCHER.get_or_init(|| socket.into());
    }
}

/// Tells the launcher that this rank has finished, in case a job outlived MPICH's exit handler. If
/// MPICH has told it already, the socket is shut down and nothing is sent.
fn take_leave_of_launcher() {
    let Some(mut socket) = LAUNCHER.get() else { return };
    let line = b"cmd=finalize\n";
    // SAFETY: the socket is open, and the bytes are those of `line`.
    let sent = unsafe {
        libc::send(socket.as_raw_fd(), line.as_ptr().cast(), line.len(), libc::MSG_NOSIGNAL)
    };
    // Reads the answer, since the launcher reports an error if nobody does.
    if sent > 0 && socket.set_read_timeout(Some(GRACE)).is_ok() {
        let _ = socket.read(&mut [0; 64]);
    }
}

pub(super) fn is_ours() -> bool {
    OWNER.load(Relaxed) != 0
}

/// Finalises MPI if farput initialised it. That happens by itself at exit, so this is only for a
/// process that ends by `_exit`.
///
/// `MPI_Finalize` waits for every rank, so a rank that leaves a job which others still run must not
/// call it. That rank just exits, and the launcher ends the others.
pub extern "C" fn finalise() {
    if finalise_mpi() {
        take_leave_of_launcher();
    }
}

/// Finalises MPI if it can, and returns whether it did.
fn finalise_mpi() -> bool {
    // A thread that exits while it has the turn may be in a signal handler that interrupted MPI.
    if OWNER.load(Relaxed) != std::process::id() || Guard::is_held() || !close_all() {
        return false;
    }
    let Ok(turn) = Guard::idle(&|waited| waited > GRACE) else { return false };
    turn.end();
    // SAFETY: MPI is running, and the worker calls it in this thread's turn.
    let end = || check("MPI_Finalize", unsafe { ffi::MPI_Finalize() });
    // There is no limit, since other ranks may compute for long after their last job.
    turn.on_worker(&Arc::default(), &|_| false, end).is_ok()
}
