//! Initialising MPI, or joining the application in it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use farput_core::{Error, Result};
use mpi::ffi;

use super::library::{call, output};
use super::turn::{FINALISED, Guard};
use super::{exit, open, open_mpi, worker};

/// Whether MPI has been initialised by the application, which may then be making calls of its own.
pub fn is_applications() -> bool {
    let _turn = Guard::wait();
    is_initialised() && !exit::is_ours()
}

pub(super) fn is_initialised() -> bool {
    let _turn = Guard::wait();
    // SAFETY: MPI allows this call at any time.
    unsafe { output(|flag| call!(MPI_Initialized(flag))) }.is_ok_and(|flag| flag != 0)
}

/// Initialises MPI unless the application has, and checks that farput can use it. If it `is_shared`,
/// the application may call it too without pausing farput.
pub(super) fn start(timeout: Duration, is_shared: bool) -> Result<Guard> {
    let too_long = |waited| waited > timeout;
    let turn = Guard::wait();
    if !turn.is_unused() {
        drop(turn);
        return Guard::idle(&too_long);
    }
    // Two copies of farput in one process would each have their own turn, and call MPI at once.
    let claim = farput_os::Claim::new("MPI").ok_or(Error::Invalid {
        rule: "another copy of farput in this process uses MPI: link both to libfarput.so",
    })?;
    // Keeps MPI's sockets off descriptors 0 to 2 for good, since it may connect at any time from
    // now on.
    std::mem::forget(farput_os::descriptor::hold_standard());
    // SAFETY: it is this thread's turn, each call is made in a state that allows it, and each
    // pointer is to a local.
    unsafe {
        if output(|flag| call!(MPI_Finalized(flag)))? != 0 {
            return Err(FINALISED);
        }
        if !is_initialised() {
            open_mpi::prepare();
            let level =
                if is_shared { ffi::RSMPI_THREAD_MULTIPLE } else { ffi::RSMPI_THREAD_SERIALIZED };
            exit::finalise_at_exit();
            turn.on_worker(&Arc::default(), &too_long, move || {
                call!(MPI_Init_thread(null_mut(), null_mut(), level, &mut 0))
            })?;
            exit::finalise_before_mpich_leaves();
        }
        if output(|level| call!(MPI_Query_thread(level)))? < ffi::RSMPI_THREAD_SERIALIZED {
            return Err(Error::Unsupported {
                what: "an MPI library at thread level MPI_THREAD_SINGLE or MPI_THREAD_FUNNELED",
                remedy: "initialise it with MPI_Init_thread and MPI_THREAD_SERIALIZED or higher",
            });
        }
        // Registers `stop` to run at the start of MPI_Finalize, which first deletes the attributes
        // of MPI_COMM_SELF.
        let key = output(|key| {
            call!(MPI_Comm_create_keyval(Some(never_copy), Some(stop), key, null_mut()))
        })?;
        call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()))?;
    }
    std::mem::forget(claim);
    turn.begin();
    Ok(turn)
}

unsafe extern "C" fn never_copy(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a flag to write to.
    unsafe { copied.write(0) };
    ffi::MPI_SUCCESS as c_int
}

/// Keeps the threads of a job that is still running out of a finalised library.
extern "C" fn stop(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    // If the worker is finalising, the thread that asked it to has done all this, and holds the
    // turn.
    if !worker::is_current() {
        // MPI still works here, and some libraries abort if they end with a window open.
        open::close_all();
        Guard::wait().end();
    }
    ffi::MPI_SUCCESS as c_int
}
