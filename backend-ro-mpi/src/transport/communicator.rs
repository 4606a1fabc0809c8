//! farput's own copy of a communicator, and collectives on it that leave MPI to other threads
//! while they wait.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use farput_core::{Bootstrap, Error, Result};
use mpi::ffi;
use parking_lot::Mutex;

use super::library::{self, Guard, call, output};

/// A wait yields for this long, and then naps between polls.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

/// Whether to give up a wait that has lasted so long.
pub(super) type GiveUp<'a> = &'a dyn Fn(Duration) -> bool;

/// Held by the one thread of this process that may make a blocking collective call.
static BLOCKING: Mutex<()> = Mutex::new(());

#[derive(Debug)]
struct Owned {
    handle: ffi::MPI_Comm,
    /// It is the application's, and is used only to agree on duplicating it.
    lent: bool,
    /// A collective was given up, so the ranks are out of step for good.
    broken: AtomicBool,
}

// SAFETY: a handle is only a name, and is passed to MPI only by the thread whose turn it is.
unsafe impl Send for Owned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        let turn = Guard::wait();
        if turn.running().is_ok() && !self.lent && !self.broken.load(Relaxed) {
            // SAFETY: the communicator is ours, and nothing is pending on it.
            unsafe { ffi::MPI_Comm_free(&mut self.handle) };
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
    /// If nobody has initialised MPI, it does, and finalises it when the process exits.
    pub fn world(timeout: Duration) -> Result<Self> {
        drop(library::start()?);
        // SAFETY: MPI is running, so its world is valid.
        unsafe { Self::duplicate(ffi::RSMPI_COMM_WORLD, timeout) }
    }

    /// Duplicates the application's communicator, given as the integer from `MPI_Comm_c2f`, which
    /// has the same type in every MPI library. The application may free its own afterwards.
    ///
    /// # Safety
    ///
    /// `handle` names a live communicator or `MPI_COMM_NULL`.
    pub unsafe fn from_handle(handle: i32, timeout: Duration) -> Result<Self> {
        if !library::is_initialised() {
            return Err(Error::Invalid {
                rule: "call MPI_Init_thread before passing a communicator",
            });
        }
        let turn = library::start()?;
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
        // Not `MPI_Comm_idup`: while one is pending, Open MPI holds back the ids that another job's
        // windows need, and that job keeps the turn that a peer needs to join this one.
        // SAFETY: the caller vouches for the handle, and the duplicate is ours.
        unsafe {
            let lent = Self::around(theirs, true, timeout)?;
            lent.together(&lent.too_long(), |_| {
                let ours = Self::around(
                    output(|ours| call!(MPI_Comm_dup(theirs, ours)))?,
                    false,
                    timeout,
                )?;
                call!(MPI_Comm_set_errhandler(ours.handle(), ffi::RSMPI_ERRORS_RETURN))
                    .map(|()| ours)
            })
        }
    }

    /// # Safety
    ///
    /// `handle` is a live intra-communicator, which is the result's to free unless it is `lent`.
    unsafe fn around(handle: ffi::MPI_Comm, lent: bool, timeout: Duration) -> Result<Self> {
        let owned = Arc::new(Owned { handle, lent, broken: AtomicBool::new(false) });
        let turn = Guard::wait();
        turn.running()?;
        // SAFETY: it is this thread's turn, and the caller vouches for the handle.
        unsafe {
            let rank = output(|rank| call!(MPI_Comm_rank(handle, rank)))? as usize;
            let size = output(|size| call!(MPI_Comm_size(handle, size)))? as usize;
            Ok(Self { owned, rank, size, timeout })
        }
    }

    pub(super) fn handle(&self) -> ffi::MPI_Comm {
        self.owned.handle
    }

    /// Gives up at the timeout.
    pub(super) fn too_long(&self) -> impl Fn(Duration) -> bool {
        |waited| waited > self.timeout
    }

    /// Every rank's `mine`, in rank order.
    fn gather(&self, mine: &[u8], give_up: GiveUp<'_>) -> Result<Vec<u8>> {
        if self.owned.broken.load(Relaxed) {
            return Err(ABSENT);
        }
        let too_long = Error::Invalid { rule: "an all-gather over MPI carries less than 2 GiB" };
        let count = c_int::try_from(mine.len()).or(Err(too_long))?;
        let buffers = Box::new((mine.to_vec(), vec![0_u8; mine.len() * self.size]));
        // SAFETY: both buffers are in the box, and are as long as the call needs.
        let gathered = unsafe {
            complete(buffers, give_up, |(mine, all), request| {
                let (from, to, byte) = (mine.as_ptr(), all.as_mut_ptr(), ffi::RSMPI_UINT8_T);
                let ranks = self.handle();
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

    /// Gives every rank an error if one has: its own, or the news of another's.
    pub(super) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let all = self.gather(&[outcome.is_ok().into()], &self.too_long());
        let value = outcome?;
        all?.iter()
            .position(|&ok| ok == 0)
            .map_or(Ok(value), |pe| Err(Error::FailedElsewhere { pe }))
    }

    /// Runs `blocking`, which makes blocking collective calls, once every rank is ready to.
    ///
    /// Those calls keep the turn. Two jobs that made theirs in different orders on different ranks
    /// would deadlock, so the ranks first agree that none of them is doing so for another job.
    pub(super) fn together<T>(
        &self,
        give_up: GiveUp<'_>,
        blocking: impl FnOnce(&Guard) -> Result<T>,
    ) -> Result<T> {
        self.gather(&[0], give_up)?;
        loop {
            let claim = BLOCKING.try_lock();
            if !self.gather(&[claim.is_some().into()], give_up)?.contains(&0) {
                let turn = Guard::wait();
                return turn.running().and_then(|()| blocking(&turn));
            }
            drop(claim);
            // A random pause, so that two jobs which each hold some ranks do not meet again.
            let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
            std::thread::sleep(NAP * (random % 64) as u32);
        }
    }

    /// Whether MPI has all ranks on one machine. It is a blocking collective.
    pub(super) fn is_one_machine(&self, _: &Guard) -> Result<bool> {
        // SAFETY: it is this thread's turn, and the new communicator is freed after its one use.
        unsafe {
            let (kind, info) = (ffi::RSMPI_COMM_TYPE_SHARED, ffi::RSMPI_INFO_NULL);
            let mut near =
                output(|to| call!(MPI_Comm_split_type(self.handle(), kind, 0, info, to)))?;
            let size = output(|size| call!(MPI_Comm_size(near, size)));
            call!(MPI_Comm_free(&mut near))?;
            Ok(size? as usize == self.size)
        }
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

const ABSENT: Error = Error::System {
    what: "waiting for every rank of the communicator (see that all start farput, \
           or raise FARPUT_START_TIMEOUT)",
    source_name: "OS",
    code: libc::ETIMEDOUT,
};

/// Starts a request on `buffers` and polls it. A collective cannot be cancelled, so if it does not
/// complete, the buffers are leaked.
///
/// # Safety
///
/// `begin` starts a request that touches nothing but `buffers`.
unsafe fn complete<T>(
    buffers: Box<T>,
    give_up: GiveUp<'_>,
    begin: impl FnOnce(&mut T, *mut ffi::MPI_Request) -> Result<()>,
) -> Result<Box<T>> {
    let (buffers, began) = (Box::into_raw(buffers), Instant::now());
    let mut request = {
        let turn = Guard::wait();
        turn.running()?;
        // SAFETY: the box is live, and `begin` writes the request.
        unsafe { output(|request| begin(&mut *buffers, request)) }?
    };
    loop {
        if let Some(turn) = Guard::soon() {
            turn.running()?;
            // SAFETY: the request is live, and once it is complete MPI has let go of the buffers.
            unsafe {
                if output(|done| call!(MPI_Test(&mut request, done, ffi::RSMPI_STATUS_IGNORE)))?
                    != 0
                {
                    return Ok(Box::from_raw(buffers));
                }
            }
        }
        match began.elapsed() {
            waited if give_up(waited) => return Err(ABSENT),
            waited if waited < EAGER => std::thread::yield_now(),
            _ => std::thread::sleep(NAP),
        }
    }
}
