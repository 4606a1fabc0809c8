//! The process's one MPI library: starting it, taking turns in it, and ending it.
//!
//! MPI is global to a process, so this is the one place where farput has global state.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farput_core::{Error, Result};
use farput_os::clock::Moment;
use mpi::ffi;
use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::failure::Failure;
use super::{exit, open, open_mpi, worker};

/// How long a call that should not wait queues for its turn. The lock hands over fairly about twice
/// a millisecond, so even a thread that calls MPI without a break cannot starve the others.
const QUEUE_FOR: Duration = Duration::from_millis(2);

/// How many polls are still to be skipped for a thread that wants the turn. It runs out, since that
/// thread may not come back.
static STAND_BACK: AtomicU32 = AtomicU32::new(0);
const POLLS_TO_SKIP: u32 = 64;

/// For this long after the loss of MPI, calls wait instead of failing. Those that need the failed PE
/// end meanwhile with an error that names it.
const NEWS: Duration = Duration::from_secs(1);

/// How often a thread that waits for the worker asks whether to give up.
const TICK: Duration = Duration::from_millis(10);

/// Whether to give up a wait that has lasted so long.
pub(super) type GiveUp<'a> = &'a dyn Fn(Duration) -> bool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Unused,
    Running,
    /// A call was left behind at this time, so farput never enters the library again.
    Lost(Instant),
    Finalised,
}

static LIBRARY: ReentrantMutex<Cell<Stage>> = ReentrantMutex::new(Cell::new(Stage::Unused));

const FINALISED: Error = Error::System {
    what: "MPI has been finalised (end farput's jobs before MPI_Finalize), so this call",
    source_name: "MPI",
    code: ffi::MPI_ERR_OTHER as i32,
};

pub(super) const LOST: Error = Error::os(
    "MPI is lost to this process, since one of its calls still waits for a PE that has failed \
     or does not answer (end the process, and start the job again): waiting for it",
    libc::ETIMEDOUT,
);

pub(super) const ABSENT: Error = Error::os(
    "waiting for every MPI rank to arrive (see that all start farput, with the same \
     FARPUT_BACKEND, or raise FARPUT_START_TIMEOUT)",
    libc::ETIMEDOUT,
);

/// The right to call MPI. While one thread has it, farput makes no MPI call on any other.
///
/// The thread that holds it may still use farput, but not wait for a proxy or another thread that does.
#[derive(Debug)]
#[must_use = "farput's MPI calls resume when the guard is dropped"]
pub struct Guard(ReentrantMutexGuard<'static, Cell<Stage>>);

impl Guard {
    /// A turn, however long that takes.
    pub(super) fn wait() -> Self {
        Self(LIBRARY.lock())
    }

    /// A turn, unless the holder keeps it for long.
    #[inline]
    pub(super) fn soon() -> Option<Self> {
        Self::try_take().or_else(Self::queue)
    }

    #[cold]
    fn queue() -> Option<Self> {
        STAND_BACK.store(POLLS_TO_SKIP, Relaxed);
        LIBRARY.try_lock_for(QUEUE_FOR).map(Self).inspect(|_| STAND_BACK.store(0, Relaxed))
    }

    #[inline]
    fn try_take() -> Option<Self> {
        LIBRARY.try_lock().map(Self)
    }

    /// A turn for a mere poll, if nobody has it or wants it. A library may yield the core within a
    /// poll, so threads that poll without a break would keep the turn from one that has work.
    #[inline]
    pub(super) fn now() -> Option<Self> {
        let skips = STAND_BACK.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        if skips.is_ok() { None } else { Self::try_take() }
    }

    /// A turn in which MPI is [ready](Self::ready).
    pub(super) fn idle(give_up: GiveUp<'_>) -> Result<Self> {
        let began = Moment::now();
        loop {
            if let Some(turn) = Self::soon() {
                turn.running()?;
                if turn.ready()? {
                    return Ok(turn);
                }
            }
            if give_up(began.elapsed()) {
                return Err(ABSENT);
            }
            std::thread::sleep(QUEUE_FOR / 20);
        }
    }

    /// Whether this thread has the turn already.
    pub(super) fn is_held() -> bool {
        LIBRARY.is_owned_by_current_thread()
    }

    /// `Ok` until MPI is finalised or lost.
    #[inline]
    pub(super) fn running(&self) -> Result<()> {
        match self.0.get() {
            Stage::Running => Ok(()),
            Stage::Lost(_) => Err(LOST),
            Stage::Unused | Stage::Finalised => Err(FINALISED),
        }
    }

    /// Whether MPI may be called in this turn. It may not while the worker is inside it.
    #[inline]
    pub(super) fn ready(&self) -> Result<bool> {
        if self.running().is_ok() && !worker::is_busy() { Ok(true) } else { self.not_ready() }
    }

    #[cold]
    fn not_ready(&self) -> Result<bool> {
        match self.0.get() {
            Stage::Running if worker::is_stuck() => self.lose(),
            // The worker may need this very core.
            Stage::Running => std::thread::yield_now(),
            Stage::Lost(since) if since.elapsed() < NEWS => {}
            _ => self.running()?,
        }
        Ok(false)
    }

    /// Keeps farput out of MPI for good. A library moves data only within its calls, so the buffers
    /// that it was given are free from now on.
    pub(super) fn lose(&self) {
        if matches!(self.0.get(), Stage::Unused | Stage::Running) {
            log::error!("{LOST}");
            self.0.set(Stage::Lost(Instant::now()));
        }
    }

    /// Has the idle worker run `task`, and treats the threads that MPI starts meanwhile as farput's.
    /// Giving up loses MPI.
    pub(super) fn on_worker<T: Send + 'static>(
        &self,
        failure: &Arc<Failure>,
        give_up: GiveUp<'_>,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (began, called) = (Moment::now(), Instant::now());
        let pending = worker::start(self, failure, || farput_os::thread::adopting(task))?;
        loop {
            if let Some(outcome) = pending.take_within(self, TICK) {
                return outcome;
            }
            let failed = failure.ends_wait(|| called);
            if failed.is_some() || give_up(began.elapsed()) {
                self.lose();
                return Err(failed.map_or(ABSENT, |pe| Error::PeerFailed { pe }));
            }
        }
    }

    /// Notes that MPI is ending.
    pub(super) fn end(&self) {
        self.0.set(Stage::Finalised);
    }
}

/// A value that belongs to whoever has the [`Guard`].
#[derive(Debug)]
pub(super) struct Guarded<T>(RefCell<T>);

// SAFETY: it is borrowed only for as long as the guard is, which one thread has at a time.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub(super) fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    pub(super) fn get<'a>(&'a self, _: &'a Guard) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }
}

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

/// What the library calls each class of error that it has given. It may be shown after MPI has ended.
static CLASSES: Mutex<BTreeMap<c_int, &str>> = Mutex::new(BTreeMap::new());

/// The error carries the class, which `mpi.h` names. The library's fuller account goes to the log.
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

/// All that the library says about itself.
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

/// Whether a put may go straight to libfabric, as in MPICH and its relatives. Its flush does not
/// wait for a small put there, and the provider `tcp` writes a put in whatever parts have arrived.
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

/// Whether MPI has been initialised by the application, which may then be making calls of its own.
pub fn is_applications() -> bool {
    let _turn = Guard::wait();
    is_initialised() && !exit::is_ours()
}

/// Whether MPI runs at `MPI_THREAD_MULTIPLE`. It must be running.
pub(super) fn allows_many_threads(_: &Guard) -> bool {
    // SAFETY: MPI allows this call on any thread, and the constant never changes.
    unsafe { output(|level| call!(MPI_Query_thread(level))) == Ok(ffi::RSMPI_THREAD_MULTIPLE) }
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
    if turn.0.get() != Stage::Unused {
        drop(turn);
        return Guard::idle(&too_long);
    }
    // Two copies would not take turns.
    let claim = farput_os::Claim::new("MPI").ok_or(Error::Invalid {
        rule: "another copy of farput in this process uses MPI: link both to libfarput.so",
    })?;
    // MPI opens a connection when it first needs one, which may be at any time from now on.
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
        // The first thing that MPI_Finalize does is to delete the attributes of MPI_COMM_SELF.
        let key = output(|key| {
            call!(MPI_Comm_create_keyval(Some(never_copy), Some(stop), key, null_mut()))
        })?;
        call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()))?;
    }
    std::mem::forget(claim);
    turn.0.set(Stage::Running);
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
    // The worker finalises only for a thread that has done all this, and that has the turn.
    if !worker::is_current() {
        // MPI still works here, and some libraries abort if they end with a window open.
        open::close_all();
        Guard::wait().end();
    }
    ffi::MPI_SUCCESS as c_int
}
