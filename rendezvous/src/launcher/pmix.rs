//! PMIx, through the system's client library, which is loaded only when it is needed.
//! Open MPI and `srun --mpi=pmix` offer it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{OnceLock, mpsc};

use libloading::Library;

use super::pmi::ID_KEY;
use super::program_mpi;
use crate::deadline::Deadline;

const LIBRARY: &str = "libpmix.so.2";
const STRING: u16 = 3;
const GLOBAL: u8 = 3;

/// `pmix_proc_t`.
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`, with the member of its union that holds a string.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
    rest_of_union: [usize; 2],
}

type Infos = *const c_void;

/// The process that has a session open, or 0. A forked child must not end its parent's.
static SESSION_OWNER: AtomicU32 = AtomicU32::new(0);
static FINALIZE: OnceLock<unsafe extern "C" fn(Infos, usize) -> c_int> = OnceLock::new();

struct Client {
    get_version: unsafe extern "C" fn() -> *const c_char,
    init: unsafe extern "C" fn(*mut Process, Infos, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    get:
        unsafe extern "C" fn(*const Process, *const c_char, Infos, usize, *mut *mut Value) -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, Infos, usize) -> c_int,
    finalize: unsafe extern "C" fn(Infos, usize) -> c_int,
}

/// Gives every rank the value that rank 0 has as `mine`. The error is `Unsupported` if the library
/// is missing or cannot talk to this launcher.
pub(super) fn share(mine: Option<String>, deadline: &Deadline) -> io::Result<String> {
    let client = Client::load().map_err(unsupported)?;
    // Not every server honours a timeout, so a thread waits in the caller's stead.
    let (answer, answered) = mpsc::channel();
    // The library starts a thread too, which must not keep the process alive.
    let share = move || answer.send(farput_os::thread::adopting(|| client.share(mine)));
    farput_os::thread::spawn("farput-pmix", share)?;
    loop {
        match answered.recv_timeout(deadline.next_look()) {
            // Time during which the process was suspended does not count.
            Err(mpsc::RecvTimeoutError::Timeout) if !deadline.has_passed() => {}
            answer => return answer.map_err(|_| deadline.as_late_error())?,
        }
    }
}

/// Whether MPI is known to start after farput has used PMIx. Open MPI 5 fails within an open
/// session, and across machines it often hangs in its first fence after a closed one. A client that
/// is not the server's own version suggests that MPI has another.
pub(super) fn leaves_mpi_working() -> bool {
    let (Ok(client), Ok(server)) = (Client::load(), std::env::var("PMIX_VERSION")) else {
        return false;
    };
    client.version().contains(&server) && !program_mpi::is_open_mpi_5()
}

/// Ends farput's session, if it is open. A launcher takes a process that exits within one for a
/// failure.
pub extern "C" fn end_session() {
    let is_open = SESSION_OWNER.compare_exchange(std::process::id(), 0, Acquire, Relaxed).is_ok();
    if let Some(finalize) = FINALIZE.get().filter(|_| is_open) {
        // SAFETY: it ends the session that `share` began, and only one caller gets here.
        unsafe { finalize(null(), 0) };
    }
}

fn unsupported(error: impl std::error::Error + Send + Sync + 'static) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, error)
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("{call} gave status {status}"))) }
}

impl Client {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library is the system's PMIx client, whose standard fixes these signatures.
        // It is never unloaded, so the pointers stay valid.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new(LIBRARY)?);
            Ok(Self {
                get_version: *library.get(b"PMIx_Get_version\0")?,
                init: *library.get(b"PMIx_Init\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
            })
        }
    }

    /// The library counts its users, so this leaves an application's own session as it is. For an
    /// MPI that comes later, the session stays open unless a new one can follow it.
    fn share(&self, mine: Option<String>) -> io::Result<String> {
        let key = CString::new(ID_KEY)?;
        let mut process = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: `process` is writable, and no infos are passed.
        check("PMIx_Init", unsafe { (self.init)(&mut process, null(), 0) }).map_err(unsupported)?;
        let shared = self.trade(&Process { rank: 0, ..process }, &key, mine);
        let _ = FINALIZE.set(self.finalize);
        SESSION_OWNER.store(std::process::id(), Release);
        let stays_open = shared.is_ok()
            && !self.can_restart()
            && !program_mpi::has_started()
            && !program_mpi::is_open_mpi_5();
        // SAFETY: the handler does not unwind, and its code stays loaded.
        if !stays_open || unsafe { libc::atexit(end_session) } != 0 {
            end_session();
        }
        shared
    }

    /// Such as "OpenPMIx 5.0.8 (PMIx Standard: 5.0)".
    fn version(&self) -> String {
        // SAFETY: it may be called at any time, and gives a string constant.
        unsafe { CStr::from_ptr((self.get_version)()) }.to_string_lossy().into_owned()
    }

    /// Whether the library works again after its last user has left.
    fn can_restart(&self) -> bool {
        let version = self.version();
        let major = version.split(|c: char| !c.is_ascii_digit()).find_map(|n| n.parse().ok());
        major.is_some_and(|major: u32| major >= 5)
    }

    /// A server may say "not found" both before the owner has published and after it has left, so
    /// the look-up stands between two fences.
    fn trade(&self, owner: &Process, key: &CStr, mine: Option<String>) -> io::Result<String> {
        // SAFETY: the session is open. With no processes named, the fence is the whole job's.
        let fence = || check("PMIx_Fence", unsafe { (self.fence)(null(), 0, null(), 0) });
        mine.iter().try_for_each(|text| self.publish(key, text))?;
        fence()?;
        let shared = mine.map_or_else(|| self.look_up(owner, key), Ok);
        fence().and(shared)
    }

    fn publish(&self, key: &CStr, text: &str) -> io::Result<()> {
        let text = CString::new(text)?;
        let mut value =
            Value { kind: STRING, string: text.as_ptr().cast_mut(), rest_of_union: [0; 2] };
        // SAFETY: the library copies the key and the string, and changes neither.
        check("PMIx_Put", unsafe { (self.put)(GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the session is open.
        check("PMIx_Commit", unsafe { (self.commit)() })
    }

    fn look_up(&self, owner: &Process, key: &CStr) -> io::Result<String> {
        let mut value = null_mut();
        // SAFETY: `owner` and `key` are readable, and `value` is writable.
        check("PMIx_Get", unsafe { (self.get)(owner, key.as_ptr(), null(), 0, &mut value) })?;
        // SAFETY: on success the caller owns the value, and its string if it is one. Both are from
        // `malloc`, and are not used after they are freed.
        unsafe {
            let found = value.as_ref().filter(|v| v.kind == STRING && !v.string.is_null());
            let string = found.ok_or_else(|| io::Error::other("PMIx_Get gave no string"))?.string;
            let text = CStr::from_ptr(string).to_string_lossy().into_owned();
            libc::free(string.cast());
            libc::free(value.cast());
            Ok(text)
        }
    }
}
