//! The end of MPI.
//!
//! It cannot be started twice, so a library that farput initialised outlives every job and ends with the process.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use farput_core::{Error, Result};
use mpi::ffi;
use parking_lot::Mutex;

use super::Shared;
use super::library::pause;

/// How long a process that exits in the middle of a job waits for the other ranks to end theirs.
const GRACE: Duration = Duration::from_secs(1);

/// The process that initialised MPI. A forked child inherits the exit handler, but not the duty.
static OWNER: AtomicU32 = AtomicU32::new(0);

static TRANSPORTS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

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

/// Has the transport closed as MPI ends, if it is still open then.
pub(super) fn remember(transport: &Arc<Shared>) {
    let mut transports = TRANSPORTS.lock();
    transports.retain(|known| known.strong_count() > 0);
    transports.push(Arc::downgrade(transport));
}

/// Closes the transports that are still open, and says whether their other ranks did so too.
pub(super) fn close_all() -> bool {
    let open: Vec<_> = TRANSPORTS.lock().iter().filter_map(Weak::upgrade).collect();
    open.iter().all(|transport| transport.close(&|waited| waited > GRACE).is_ok())
}

/// `MPI_Finalize` waits for every rank, so a rank that leaves a job which others still run must not
/// call it. That rank just exits, and the launcher ends the others.
extern "C" fn finalise() {
    if OWNER.load(Relaxed) == std::process::id() && close_all() {
        let turn = pause();
        if turn.running().is_ok() {
            // SAFETY: MPI is running, and it is this thread's turn.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}
