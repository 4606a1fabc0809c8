//! The MPI library that the program itself uses, if any.
//!
//! It is found among the process's symbols, so this works in builds that have no MPI of their own.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::time::Duration;

use farput_os::Executable;

use crate::deadline::Deadline;

/// `MPI_THREAD_MULTIPLE`, in Open MPI and in MPICH.
const THREAD_MULTIPLE: c_int = 3;

const POLL_PAUSE: Duration = Duration::from_micros(100);

static BACKEND: OnceLock<fn() -> bool> = OnceLock::new();

/// Notes that farput has an MPI backend, so that a call of MPI need not be the program's own.
/// `is_programs` says whether the program, and not that backend, has initialised MPI.
pub fn note_backend(is_programs: fn() -> bool) {
    BACKEND.get_or_init(|| is_programs);
}

fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: it only looks up.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|at| !at.is_null())
}

/// # Safety
///
/// `F` is a pointer to a function with the signature that `name` has.
unsafe fn function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// The answer of an MPI function that takes one `int *`.
fn query(name: &CStr) -> Option<c_int> {
    let mut answer = 0;
    // SAFETY: the standard gives the three functions that are named here this signature, and lets
    // any thread call them.
    let status =
        unsafe { function::<unsafe extern "C" fn(*mut c_int) -> c_int>(name)?(&mut answer) };
    (status == 0).then_some(answer)
}

/// Whether the process has an MPI library, for the program or for farput.
pub(crate) fn is_loaded() -> bool {
    symbol(c"PMPI_Initialized").is_some()
}

pub(crate) fn is_open_mpi() -> bool {
    symbol(c"ompi_mpi_comm_world").is_some()
}

/// Whether that library is Open MPI, of the first version that has sessions or a later one.
pub(crate) fn is_open_mpi_5() -> bool {
    is_open_mpi() && symbol(c"PMPI_Session_init").is_some()
}

/// Whether the program, and not farput, has initialised MPI. It may have finalised it since.
pub(crate) fn has_started() -> bool {
    match BACKEND.get() {
        Some(is_programs) => is_programs(),
        None => query(c"PMPI_Initialized").is_some_and(|flag| flag != 0),
    }
}

/// Whether the program has initialised MPI, or its executable has a call that does.
pub fn is_called() -> bool {
    has_started() || is_loaded() && (imports("MPI_Init") || imports_alone("MPI_Init_thread"))
}

/// Whether the executable will initialise MPI without asking if that has been done.
pub(crate) fn will_start_unasked() -> bool {
    !has_started() && is_called() && !imports("MPI_Initialized")
}

/// Whether the executable imports `name` other than for a copy of farput within it.
fn imports_alone(name: &str) -> bool {
    let holds_backend = BACKEND.get().is_some() && Executable::get().holds(is_loaded as *const ());
    !holds_backend && imports(name)
}

fn imports(name: &str) -> bool {
    let names = Executable::get().dynamic_names();
    // The linker lets a name share the end of a longer one, such as its `PMPI_` form.
    names.split(|byte| *byte == 0).any(|known| known.ends_with(name.as_bytes()))
}

/// The two binary interfaces that MPI libraries follow. They differ in their handles.
#[derive(Clone, Copy)]
enum Interface {
    OpenMpi(Handles<*mut c_void>),
    Mpich(Handles<c_int>),
}

#[derive(Clone, Copy)]
struct Handles<H> {
    world: H,
    byte: H,
}

/// The program's `MPI_COMM_WORLD`.
pub(crate) struct ProgramMpi {
    pub rank: usize,
    pub size: usize,
    /// Whether any thread may call MPI at any time.
    pub allows_threads: bool,
    interface: Interface,
}

impl ProgramMpi {
    /// `None` unless the program has MPI running, in a library whose interface is known.
    pub fn running() -> Option<Self> {
        if !has_started() || query(c"PMPI_Finalized")? != 0 {
            return None;
        }
        let interface = match symbol(c"ompi_mpi_comm_world").zip(symbol(c"ompi_mpi_byte")) {
            Some((world, byte)) => Interface::OpenMpi(Handles { world, byte }),
            // Only libraries with MPICH's interface export this function.
            None => symbol(c"MPIR_Dup_fn")
                .map(|_| Interface::Mpich(Handles { world: 0x4400_0000, byte: 0x4c00_010d }))?,
        };
        let number = |name| match interface {
            Interface::OpenMpi(handles) => handles.number(name),
            Interface::Mpich(handles) => handles.number(name),
        };
        let (rank, size) = (number(c"PMPI_Comm_rank")?, number(c"PMPI_Comm_size")?);
        let allows_threads = query(c"PMPI_Query_thread")? == THREAD_MULTIPLE;
        Some(Self { rank, size, allows_threads, interface })
    }
}

/// Gives every rank the text of `len` bytes that rank 0 has as `mine`.
pub(crate) fn share(mine: Option<String>, len: usize, deadline: &Deadline) -> io::Result<String> {
    let mut text = mine.unwrap_or_default().into_bytes();
    text.resize(len, 0);
    let text = match ProgramMpi::running().ok_or(io::ErrorKind::Unsupported)?.interface {
        Interface::OpenMpi(handles) => handles.broadcast(text, deadline),
        Interface::Mpich(handles) => handles.broadcast(text, deadline),
    };
    Ok(String::from_utf8_lossy(&text?).into())
}

impl<H: Copy> Handles<H> {
    /// The rank or the size.
    fn number(self, name: &CStr) -> Option<usize> {
        let mut number = 0;
        // SAFETY: both functions have this signature, and MPI is running.
        let status = unsafe {
            function::<unsafe extern "C" fn(H, *mut c_int) -> c_int>(name)?(self.world, &mut number)
        };
        (status == 0).then_some(number as usize)
    }

    fn broadcast(self, bytes: Vec<u8>, deadline: &Deadline) -> io::Result<Vec<u8>> {
        type Broadcast<H> = unsafe extern "C" fn(*mut u8, c_int, H, c_int, H, *mut H) -> c_int;
        type Barrier<H> = unsafe extern "C" fn(H, *mut H) -> c_int;
        // A broadcast cannot be cancelled, so its buffer is leaked unless it completes.
        let mut bytes = ManuallyDrop::new(bytes);
        let (start, len) = (bytes.as_mut_ptr(), bytes.len() as c_int);
        // SAFETY: these are the standard's signatures, MPI is running, and the buffer stays valid.
        unsafe {
            let found = function(c"PMPI_Ibcast").zip(function(c"PMPI_Ibarrier"));
            let (broadcast, barrier): (Broadcast<H>, Barrier<H>) =
                found.ok_or(io::ErrorKind::Unsupported)?;
            self.complete(
                |request| broadcast(start, len, self.byte, 0, self.world, request),
                deadline,
            )?;
            // MPI may hold a message back until its sender calls again, so all stay until it is in.
            self.complete(|request| barrier(self.world, request), deadline)?;
        }
        Ok(ManuallyDrop::into_inner(bytes))
    }

    /// Polls the request that `begin` starts.
    fn complete(self, begin: impl FnOnce(*mut H) -> c_int, deadline: &Deadline) -> io::Result<()> {
        type Test<H> = unsafe extern "C" fn(*mut H, *mut c_int, *mut [u64; 8]) -> c_int;
        let (mut request, mut done, mut status) = (self.world, 0, [0; 8]);
        let mut code = begin(&mut request);
        while code == 0 && done == 0 {
            if deadline.has_passed() {
                return Err(deadline.as_late_error());
            }
            std::thread::sleep(POLL_PAUSE);
            // SAFETY: this is the standard's signature. In both interfaces a request is a handle
            // like any other, and a status is smaller than 64 bytes.
            code = unsafe {
                let test = function::<Test<H>>(c"PMPI_Test").ok_or(io::ErrorKind::Unsupported)?;
                test(&mut request, &mut done, &mut status)
            };
        }
        if code == 0 { Ok(()) } else { Err(io::Error::other(format!("MPI gave error {code}"))) }
    }
}
