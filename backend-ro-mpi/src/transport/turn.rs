//! The turn: a lock that lets one thread at a time call MPI.
//!
//! MPI is global to a process, so the right to call it is global too.

use std::cell::{Cell, RefCell, RefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farput_core::{Error, Result};
use farput_os::clock::Moment;
use mpi::ffi;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::failure::Failure;
use super::worker;

/// How long a non-blocking call queues for the turn. The lock hands over fairly about twice a
/// millisecond, so even a thread that calls MPI constantly cannot starve the others.
const QUEUE_FOR: Duration = Duration::from_millis(2);

/// How many more polls are skipped in favour of a thread that wants the turn. It counts down, since
/// that thread may never retry.
static STAND_BACK: AtomicU32 = AtomicU32::new(0);
const POLLS_TO_SKIP: u32 = 64;

/// For this long after MPI is lost, calls wait instead of failing. That lets calls which need the
/// failed PE end with an error that names it.
const WAIT_AFTER_LOSS: Duration = Duration::from_secs(1);

/// How often a thread that waits for the worker asks whether to give up.
const TICK: Duration = Duration::from_millis(10);

/// Given how long a wait has lasted, returns whether to give it up.
pub(super) type GiveUp<'a> = &'a dyn Fn(Duration) -> bool;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Unused,
    Running,
    /// An MPI call was abandoned at this time, so farput never enters the library again.
    Lost(Instant),
    Finalised,
}

static LIBRARY: ReentrantMutex<Cell<Stage>> = ReentrantMutex::new(Cell::new(Stage::Unused));

pub(super) const FINALISED: Error = Error::System {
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
/// The thread that holds it may still use farput, but must not wait for a proxy or for another
/// thread that uses farput.
#[derive(Debug)]
#[must_use = "farput's MPI calls resume when the guard is dropped"]
pub struct Guard(ReentrantMutexGuard<'static, Cell<Stage>>);

impl Guard {
    /// Takes the turn, however long that takes.
    pub(super) fn wait() -> Self {
        Self(LIBRARY.lock())
    }

    /// Takes the turn, unless another thread holds it for longer than `QUEUE_FOR`.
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

    /// Takes the turn for a poll, if nobody has it or wants it. MPI may yield the core inside a
    /// poll, so threads that poll constantly would otherwise starve one that has real work.
    #[inline]
    pub(super) fn now() -> Option<Self> {
        let skips = STAND_BACK.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        if skips.is_ok() { None } else { Self::try_take() }
    }

    /// Waits for a turn in which MPI is [ready](Self::ready).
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
            // Yields, because the worker may be waiting to run on this core.
            Stage::Running => std::thread::yield_now(),
            Stage::Lost(since) if since.elapsed() < WAIT_AFTER_LOSS => {}
            _ => self.running()?,
        }
        Ok(false)
    }

    /// Stops farput from ever calling MPI again. MPI moves data only within its calls, so the
    /// buffers that it was given are free from now on.
    pub(super) fn lose(&self) {
        if matches!(self.0.get(), Stage::Unused | Stage::Running) {
            log::error!("{LOST}");
            self.0.set(Stage::Lost(Instant::now()));
        }
    }

    /// Runs `task` on the idle worker, and treats threads that MPI starts meanwhile as farput's. If
    /// the wait is given up, MPI is lost.
    pub(super) fn on_worker<T: Send + 'static>(
        &self,
        failure: &Arc<Failure>,
        give_up: GiveUp<'_>,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (began, called) = (Moment::now(), Instant::now());
        let pending = worker::start(failure, || farput_os::thread::adopting(task))?;
        loop {
            if let Some(outcome) = pending.take_within(TICK) {
                return outcome;
            }
            let failed = failure.ends_wait(|| called);
            if failed.is_some() || give_up(began.elapsed()) {
                self.lose();
                return Err(failed.map_or(ABSENT, |pe| Error::PeerFailed { pe }));
            }
        }
    }

    /// Whether farput has not used MPI yet.
    pub(super) fn is_unused(&self) -> bool {
        self.0.get() == Stage::Unused
    }

    /// Notes that MPI is running.
    pub(super) fn begin(&self) {
        self.0.set(Stage::Running);
    }

    /// Notes that MPI is ending.
    pub(super) fn end(&self) {
        self.0.set(Stage::Finalised);
    }
}

/// A value that only the holder of the [`Guard`] can access.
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
