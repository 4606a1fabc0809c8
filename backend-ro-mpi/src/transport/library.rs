//! Calling the MPI library, and asking it about itself.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use farput_core::{Error, Result};
use mpi::ffi;
use parking_lot::Mutex;

use super::turn::Guard;

/// Calls an MPI function, and turns its status into a result that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::transport::library::check(stringify!($function), mpi::ffi::$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(what: &'static str, status: c_int) -> Result<()> {
    if status == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(failure(what, status)) }
}

/// The library's text for each error class seen so far. It is cached because an error may be
/// displayed after MPI has ended.
static CLASSES: Mutex<BTreeMap<c_int, &str>> = Mutex::new(BTreeMap::new());

/// Makes an error that carries the status's class, which `mpi.h` names. The library's full message
/// goes to the log.
#[cold]
fn failure(what: &'static str, status: c_int) -> Error {
    // SAFETY: the caller of `what` still has its turn, and the buffer has the size that MPI asks for.
    let words = |code| unsafe {
        text(ffi::MPI_MAX_ERROR_STRING as usize, |to, len| ffi::MPI_Error_string(code, to, len))
    };
    let mut code = status;
    // SAFETY: the caller of `what` still has its turn.
    unsafe { ffi::MPI_Error_class(status, &mut code) };
    CLASSES.lock().entry(code).or_insert_with(|| words(code).leak());
    Error::describe_codes(&("MPI", |code| CLASSES.lock().get(&code).copied()));
    log::error!("{what} failed: {}", words(status));
    Error::System { what, source_name: "MPI", code }
}

/// The value that `write` leaves behind a pointer.
///
/// # Safety
///
/// `write` initialises it if it succeeds.
pub(super) unsafe fn output<T>(write: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    write(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// The string that `write` leaves in a buffer of `room` bytes.
pub(super) fn text(room: usize, write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut buffer = vec![0_u8; room + 1];
    write(buffer.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// The library's full version string.
fn description() -> String {
    // SAFETY: MPI allows this call at any time and on any thread, and the buffer has the size that
    // it asks for.
    text(ffi::MPI_MAX_LIBRARY_VERSION_STRING as usize, |to, len| unsafe {
        ffi::MPI_Get_library_version(to, len)
    })
}

/// The MPI library's name and version, such as `Open MPI v4.1.4`. It does not start MPI.
pub fn library_version() -> String {
    let whole = description();
    let first = whole.split([',', '\n']).next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(super) fn is_open_mpi() -> bool {
    description().starts_with("Open MPI")
}

/// Whether a put may go straight to libfabric, as in MPICH and its relatives. There a flush does
/// not wait for a small put, and the provider `tcp` writes each part of a put as it arrives.
pub(super) fn may_put_by_libfabric() -> bool {
    let has_only_ucx = |line: &str| line.split_whitespace().eq(["MPICH", "Device:", "ch4:ucx"]);
    !is_open_mpi() && !description().lines().any(has_only_ucx)
}

/// Whether the library says that it reaches GPU memory. MPI must be running.
pub(super) fn reaches_gpus(_: &Guard) -> bool {
    [c"MPIX_Query_cuda_support", c"MPIX_Query_rocm_support", c"MPIX_Query_hip_support"]
        .into_iter()
        // SAFETY: where a library has one of these extensions, it has this signature.
        .any(|name| unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> c_int>>(address)
                .is_some_and(|query| query() == 1)
        })
}

/// Whether MPI runs at `MPI_THREAD_MULTIPLE`. It must be running.
pub(super) fn allows_many_threads(_: &Guard) -> bool {
    // SAFETY: MPI allows this call on any thread, and the constant never changes.
    unsafe { output(|level| call!(MPI_Query_thread(level))) == Ok(ffi::RSMPI_THREAD_MULTIPLE) }
}
