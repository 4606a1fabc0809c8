//! Loading libfabric, and keeping it from changing the program's process.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use crate::lock;
use crate::sys::{Ptr, fi_fabric_attr, fi_info, fid_fabric, version};

/// Both 1.x and 2.x have this name.
const FILE: &str = "libfabric.so.1";

const OLDEST: u32 = version(1, 15);

/// The newest interface that this crate was written for. From 1.18 on, EFA uses its NIC's RDMA.
const NEWEST_INTERFACE: u32 = version(1, 20);

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// The functions that libfabric exports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Library {
    pub(crate) version: u32,
    pub(crate) getinfo: GetInfo,
    pub(crate) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(crate) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(crate) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Ptr) -> c_int,
}

impl Library {
    /// Loads it once. It is never unloaded, since providers leave threads and exit handlers behind.
    pub(crate) fn get() -> Result<Self, String> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        let library = LOADED.get_or_init(|| {
            contained(Self::load).map_err(|error| {
                format!("{error}: install libfabric, or add its folder to LD_LIBRARY_PATH")
            })
        });
        match library.clone()? {
            library if library.version >= OLDEST => Ok(library),
            old => Err(format!("libfabric {} is too old: install 1.15 or later", old.version())),
        }
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers are trusted, and these are its functions' types.
        unsafe {
            let file = Box::leak(Box::new(libloading::Library::new(FILE)?));
            Ok(Self {
                version: file.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?(),
                getinfo: *file.get(b"fi_getinfo")?,
                dupinfo: *file.get(b"fi_dupinfo")?,
                freeinfo: *file.get(b"fi_freeinfo")?,
                fabric: *file.get(b"fi_fabric")?,
            })
        }
    }

    pub(crate) fn interface(&self) -> u32 {
        self.version.min(NEWEST_INTERFACE)
    }

    pub(crate) fn version(&self) -> String {
        format!("{}.{}", self.version >> 16, self.version & 0xffff)
    }
}

/// Makes calls that set libfabric up. The threads that they start take none of the program's
/// signals, and the signal handlers that they install are removed again.
///
/// The PSM libraries, which Debian's libfabric links, install six handlers as they are loaded. The
/// `shm` provider installs four when it opens its first endpoint.
pub(crate) fn contained<T>(calls: impl FnOnce() -> T) -> T {
    // Otherwise one thread could take the handlers that another is about to remove for the program's.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    farput_os::thread::adopting(|| {
        let (_turn, _held) = (lock(&ONE_AT_A_TIME), farput_os::descriptor::hold_standard());
        let before: Vec<_> = (1..libc::SIGRTMIN()).map(|signal| (signal, action(signal))).collect();
        let outcome = calls();
        for (signal, old) in before {
            if action(signal).sa_sigaction != old.sa_sigaction {
                // SAFETY: this is the action that the program had.
                unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
            }
        }
        outcome
    })
}

pub(crate) fn action(signal: c_int) -> libc::sigaction {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: the call only fills in the record, and zeros are valid if it refuses the signal.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    }
}
