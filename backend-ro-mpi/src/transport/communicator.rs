//! farput's own duplicate of a communicator, and collectives on it that let other threads use MPI
//! while they wait.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farput_core::{Bootstrap, Error, Result};
use farput_os::clock::Moment;
use mpi::ffi;
use parking_lot::Mutex;

use super::failure::{Failure, GRACE};
use super::library::{call, output};
use super::start;
use super::turn::{ABSENT, GiveUp, Guard};

/// A wait yields for this long, and then naps between polls.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

/// Held by the one thread of this process that may make a blocking collective call.
static BLOCKING: Mutex<()> = Mutex::new(());

/// MPI's name for a communicator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handle(ffi::MPI_Comm);

// SAFETY: a handle is only a name, and is passed to MPI only in a turn.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) fn raw(self) -> ffi::MPI_Comm {
        self.0
    }

    /// How many ranks MPI has on this machine. It is a blocking collective.
    ///
    /// # Safety
    ///
    /// The communicator is live, and the caller may call MPI.
    pub(super) unsafe fn local_size(self) -> Result<usize> {
        // SAFETY: the caller's promise, and the new communicator is freed after its one use.
        unsafe {
            let (kind, info) = (ffi::RSMPI_COMM_TYPE_SHARED, ffi::RSMPI_INFO_NULL);
            let mut near = output(|to| call!(MPI_Comm_split_type(self.0, kind, 0, info, to)))?;
            let size = output(|size| call!(MPI_Comm_size(near, size)));
            call!(MPI_Comm_free(&mut near))?;
            Ok(size? as usize)
        }
    }
}

#[derive(Debug)]
struct Owned {
    handle: Handle,
    /// Whether the handle is the application's. It is then used only to agree on duplicating it.
    lent: bool,
    /// Set once a collective has been given up, which leaves the ranks permanently out of step.
    broken: AtomicBool,
    failure: Arc<Failure>,
}

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.lent
            && !self.broken.load(Relaxed)
            && let Ok(_turn) = Guard::idle(&|waited| waited > GRACE)
        {
            // SAFETY: the communicator is ours, and nothing is pending on it.
            unsafe { ffi::MPI_Comm_free(&mut self.handle.0) };
        }
    }
}

/// The ranks of a job: a private duplicate of an MPI communicator. It is the job's [`Bootstrap`].
///
/// Making one is collective. Its clones share the duplicate, so only one may gather at a time.
#[derive(Clone, Debug)]
pub struct Communicator {
    owned: Arc<Owned>,
    rank: usize,
    size: usize,
    timeout: Duration,
}

impl Communicator {
    /// Duplicates `MPI_COMM_WORLD`. Each wait for the other ranks ends after `timeout`.
    ///
    /// If MPI is not initialised yet, this initialises it, and finalises it when the process exits.
    pub fn world(timeout: Duration) -> Result<Self> {
        drop(start::start(timeout, false)?);
        // SAFETY: MPI is running, so its world is valid.
        unsafe { Self::duplicate(ffi::RSMPI_COMM_WORLD, timeout) }
    }

    /// As [`world`](Self::world), for a program that may go on to call MPI itself, `MPI_Finalize`
    /// included. If nobody has initialised MPI, it asks for `MPI_THREAD_MULTIPLE`.
    pub fn world_shared(timeout: Duration) -> Result<Self> {
        drop(start::start(timeout, true)?);
        Self::world(timeout)
    }

    /// Duplicates the application's communicator, given as the integer from `MPI_Comm_c2f`, which
    /// has the same type in every MPI library. The application may free its own afterwards.
    ///
    /// # Safety
    ///
    /// `handle` names a live communicator or `MPI_COMM_NULL`.
    pub unsafe fn from_handle(handle: i32, timeout: Duration) -> Result<Self> {
        if !start::is_initialised() {
            return Err(Error::Invalid {
                rule: "call MPI_Init_thread before passing a communicator",
            });
        }
        let turn = start::start(timeout, false)?;
        // SAFETY: it is this thread's turn, and the caller vouches for the handle.
        unsafe {
            let theirs = ffi::RSMPI_Comm_f2c(handle);
            if theirs == ffi::RSMPI_COMM_NULL
                || output(|flag| call!(MPI_Comm_test_inter(theirs, flag)))? != 0
            {
                return Err(Error::Invalid {
                    rule: "a job needs an intra-communicator that this rank is in, \
                           not MPI_COMM_NULL or an inter-communicator",
                });
            }
            drop(turn);
            Self::duplicate(theirs, timeout)
        }
    }

    /// # Safety
    ///
    /// `theirs` is a live intra-communicator.
    unsafe fn duplicate(theirs: ffi::MPI_Comm, timeout: Duration) -> Result<Self> {
        // `MPI_Comm_idup` could deadlock. While one is pending, Open MPI holds back the ids that
        // another job's windows need, and that job holds the turn that a peer needs to join this
        // one.
        // SAFETY: the caller vouches for the handle, and the duplicate is ours.
        unsafe {
            let theirs = Handle(theirs);
            let lent = Self::around(theirs, true, timeout)?;
            let ours = lent.together(&lent.too_long(), |turn| {
                lent.on_worker(turn, move || {
                    let ours = output(|ours| call!(MPI_Comm_dup(theirs.raw(), ours)))?;
                    call!(MPI_Comm_set_errhandler(ours, ffi::RSMPI_ERRORS_RETURN))?;
                    Ok(Handle(ours))
                })
            })?;
            Self::around(ours, false, timeout)
        }
    }

    /// # Safety
    ///
    /// `handle` is a live intra-communicator, which is the result's to free unless it is `lent`.
    unsafe fn around(handle: Handle, lent: bool, timeout: Duration) -> Result<Self> {
        let (broken, failure) = (AtomicBool::new(false), Arc::default());
        let owned = Arc::new(Owned { handle, lent, broken, failure });
        let _turn = Guard::idle(&|waited| waited > timeout)?;
        // SAFETY: it is this thread's turn, and the caller vouches for the handle.
        unsafe {
            let rank = output(|rank| call!(MPI_Comm_rank(handle.0, rank)))? as usize;
            let size = output(|size| call!(MPI_Comm_size(handle.0, size)))? as usize;
            Ok(Self { owned, rank, size, timeout })
        }
    }

    /// Returns a function that reports a failed PE, which MPI would otherwise wait for forever.
    /// After a report, any wait in MPI that lasts 2 s is given up, and the process may be unable to
    /// use MPI again.
    pub fn failure_reporter(&self) -> impl Fn(usize) + Send + Sync + use<> {
        let failure = self.failure().clone();
        move |pe| failure.report(pe)
    }

    pub(super) fn failure(&self) -> &Arc<Failure> {
        &self.owned.failure
    }

    pub(super) fn handle(&self) -> Handle {
        self.owned.handle
    }

    /// A `GiveUp` function that gives up at this communicator's timeout.
    pub(super) fn too_long(&self) -> impl Fn(Duration) -> bool {
        |waited| waited > self.timeout
    }

    /// Gathers every rank's `mine`, in rank order.
    fn gather(&self, mine: &[u8], give_up: GiveUp<'_>) -> Result<Vec<u8>> {
        if self.owned.broken.load(Relaxed) {
            return Err(ABSENT);
        }
        let too_long = Error::Invalid { rule: "an all-gather over MPI carries less than 2 GiB" };
        let count = c_int::try_from(mine.len()).or(Err(too_long))?;
        let buffers = Box::new((mine.to_vec(), vec![0_u8; mine.len() * self.size]));
        // SAFETY: both buffers are in the box, and are as long as the call needs.
        let gathered = unsafe {
            complete(buffers, self.failure(), give_up, |(mine, all), request| {
                let (from, to, byte) = (mine.as_ptr(), all.as_mut_ptr(), ffi::RSMPI_UINT8_T);
                let ranks = self.handle().raw();
                call!(MPI_Iallgather(
                    from.cast(),
                    count,
                    byte,
                    to.cast(),
                    count,
                    byte,
                    ranks,
                    request
                ))
            })
        };
        self.owned.broken.store(gathered.is_err(), Relaxed);
        Ok(gathered?.1)
    }

    /// Fails on every rank if `outcome` is an error on any. A rank that did not fail gets an error
    /// that names one that did.
    pub(super) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let all = self.gather(&[outcome.is_ok().into()], &self.too_long());
        let value = outcome?;
        all?.iter()
            .position(|&ok| ok == 0)
            .map_or(Ok(value), |pe| Err(Error::FailedElsewhere { pe }))
    }

    /// Runs `blocking`, which makes blocking collective calls, once every rank is ready to.
    ///
    /// Those calls hold the turn while they block. Two jobs that made theirs in different orders on
    /// different ranks would deadlock, so the ranks first agree that none is in such a call for
    /// another job.
    pub(super) fn together<T>(
        &self,
        give_up: GiveUp<'_>,
        blocking: impl FnOnce(&Guard) -> Result<T>,
    ) -> Result<T> {
        let began = Moment::now();
        let give_up = &|_| give_up(began.elapsed());
        self.gather(&[0], give_up)?;
        loop {
            let claim = BLOCKING.try_lock();
            if !self.gather(&[claim.is_some().into()], give_up)?.contains(&0) {
                return blocking(&Guard::idle(give_up)?);
            }
            drop(claim);
            // Backs off for a random time, so that two jobs which each hold some ranks do not
            // collide again.
            let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
            std::thread::sleep(NAP * (random % 64) as u32);
        }
    }

    /// Has the worker make the blocking calls of [`together`](Self::together), until the timeout.
    pub(super) fn on_worker<T: Send + 'static>(
        &self,
        turn: &Guard,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        turn.on_worker(self.failure(), &self.too_long(), task)
    }
}

impl Bootstrap for Communicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        all.copy_from_slice(&self.gather(mine, &self.too_long())?);
        Ok(())
    }
}

/// Starts a request on `buffers` and polls it. A collective cannot be cancelled, so if it does not
/// complete, the buffers are leaked.
///
/// # Safety
///
/// `begin` starts a request that touches nothing but `buffers`.
unsafe fn complete<T>(
    buffers: Box<T>,
    failure: &Failure,
    give_up: GiveUp<'_>,
    begin: impl FnOnce(&mut T, *mut ffi::MPI_Request) -> Result<()>,
) -> Result<Box<T>> {
    let (buffers, began) = (Box::into_raw(buffers), Moment::now());
    let called = Instant::now();
    let mut request = {
        let _turn = Guard::idle(give_up)?;
        // SAFETY: the box is live, and `begin` writes the request.
        unsafe { output(|request| begin(&mut *buffers, request)) }?
    };
    loop {
        if let Some(turn) = Guard::soon()
            && turn.ready()?
        {
            // SAFETY: the request is live, and once it is complete MPI has let go of the buffers.
            unsafe {
                if output(|done| call!(MPI_Test(&mut request, done, ffi::RSMPI_STATUS_IGNORE)))?
                    != 0
                {
                    return Ok(Box::from_raw(buffers));
                }
            }
        }
        if let Some(pe) = failure.ends_wait(|| called) {
            return Err(Error::PeerFailed { pe });
        }
        match began.elapsed() {
            waited if give_up(waited) => return Err(ABSENT),
            waited if waited < EAGER => std::thread::yield_now(),
            _ => std::thread::sleep(NAP),
        }
    }
}
