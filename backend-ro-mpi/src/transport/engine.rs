//! What a transport's endpoints share: its windows, the routes into them, and staging memory.

use std::ffi::c_int;
use std::ptr::NonNull;

use farput_core::{
    Atomic, AtomicOp, Bootstrap, Completion, Error, Operation, Result, Segment, Transfer, Width,
};
use mpi::ffi;

use super::Communicator;
use super::ledger::{Ledger, Windows};
use super::library::call;
use super::window::{Target, UNKNOWN, Window};

/// The index of the window over the core's own memory.
pub(super) const CONTROL: usize = 0;

/// The index of the dynamic window. The two segments that a job starts with have those before it.
pub(super) const DYNAMIC: usize = 2;

/// A put up to this size is copied, so that its source is free without a flush.
const STAGED_PUT: usize = 1024;
const STAGING_WORDS: usize = 16 << 10;

/// After this many operations the engine makes progress unasked. That bounds what the library
/// queues, and serves peers while one thread keeps the turn.
const PROGRESS_EVERY: u32 = 1024;

/// How to reach one segment.
#[derive(Debug)]
pub(super) struct Route {
    pub segment: Segment,
    pub window: usize,
    /// Where each PE's part begins in the dynamic window. Elsewhere it is empty, and they begin at 0.
    pub bases: Box<[ffi::MPI_Aint]>,
}

/// What an operation that has been started is waiting for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Issued {
    pub window: usize,
    /// MPI has the caller's buffer until a local flush.
    pub lent: bool,
    /// It changes the target, which only a full flush completes.
    pub writes: bool,
}

/// Whoever borrows it has the turn, and has checked that MPI is running.
#[derive(Debug)]
pub(super) struct Engine {
    ranks: Communicator,
    pub windows: [Option<Window>; DYNAMIC + 1],
    /// By the first of the core's offset windows that the segment takes.
    pub routes: [Option<Route>; Segment::WINDOWS],
    /// The library may hold an operation back, and may read its staging, until a local flush.
    unsent: Ledger,
    /// Raw, since MPI uses parts of it while others are written.
    staging: NonNull<[u64]>,
    staged: usize,
    issued: u32,
}

// SAFETY: the staging memory is the engine's own.
unsafe impl Send for Engine {}

impl Drop for Engine {
    fn drop(&mut self) {
        // A window that could not be freed may still use the staging memory.
        if self.windows.iter().all(Option::is_none) {
            // SAFETY: it came from a box, and nothing is in flight.
            drop(unsafe { Box::from_raw(self.staging.as_ptr()) });
        }
    }
}

impl Engine {
    pub(super) fn new(ranks: Communicator, dynamic: Option<Window>) -> Self {
        Self {
            unsent: Ledger::new(ranks.size()),
            ranks,
            windows: [None, None, dynamic],
            routes: Default::default(),
            staging: Box::leak(vec![0; STAGING_WORDS].into_boxed_slice()).into(),
            staged: 0,
            issued: 0,
        }
    }

    /// Hands an operation to MPI.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::start`](farput_core::Endpoint::start).
    #[inline]
    pub(super) unsafe fn issue(&mut self, operation: &Operation) -> Result<Issued> {
        let &Operation { pe, offset, transfer, .. } = operation;
        let own = pe == self.ranks.rank();
        if self.issued >= PROGRESS_EVERY || self.staged + STAGED_PUT / 8 > STAGING_WORDS {
            self.progress()?;
        } else if own {
            // An operation on itself need not enter the library's progress loop, and a PE that
            // spins on its own word is waiting for a peer's.
            self.admit()?;
        }
        let missing = || Error::NotSymmetric { pe, offset, len: transfer.bytes() as u64 };
        let first = self.routes[..=Segment::window_of(offset)].iter().rev().flatten().next();
        let route = first.ok_or_else(missing)?;
        let window = self.windows[route.window].as_ref().ok_or_else(missing)?;
        let within = (offset - route.segment.start) as usize;
        let displacement = route.bases.get(pe).unwrap_or(&0) + within as ffi::MPI_Aint;
        let target = Target { rank: pe as c_int, displacement };
        let mut stage = Stage { memory: self.staging.cast(), used: &mut self.staged };
        // SAFETY: the core has checked the target, and the caller vouches for its buffer. There is
        // room to stage one operation, and staging is reused only after a flush.
        let (lent, writes) = unsafe { send(window, target, transfer, &mut stage) }?;
        self.unsent.record(pe, route.window, 0);
        self.issued += 1;
        Ok(Issued { window: route.window, lent, writes })
    }

    /// Blocks until all that any endpoint has aimed at `pe` on `windows` has reached `level`.
    #[inline]
    pub(super) fn flush(&mut self, pe: usize, windows: Windows, level: Completion) -> Result<()> {
        // Open MPI's `pt2pt` sends only what it holds for `pe`, but then waits for the whole
        // window's gets, so what it holds for other targets must leave first.
        let shared = windows & self.unsent.of_others(pe);
        if shared != 0 {
            each(&self.windows, shared).try_for_each(Window::flush_local_all)?;
            self.unsent.forgive_all(shared);
        }
        each(&self.windows, windows).try_for_each(|window| window.flush(pe, level))?;
        self.unsent.forgive(pe, windows);
        Ok(())
    }

    /// Sends what the library holds back, and lets peers' operations in.
    pub(super) fn progress(&mut self) -> Result<()> {
        self.send_held()?;
        self.admit()
    }

    /// Sends what the library holds back.
    pub(super) fn send_held(&mut self) -> Result<()> {
        while let Some((pe, windows)) = self.unsent.any() {
            self.flush(pe, windows, Completion::Local)?;
        }
        (self.staged, self.issued) = (0, 0);
        Ok(())
    }

    /// MPI has no call that only makes progress. A probe for a message that never comes is the nearest.
    fn admit(&self) -> Result<()> {
        let (rank, ranks) = (self.ranks.rank() as c_int, self.ranks.handle());
        // SAFETY: the communicator is live, and the flag is a local.
        unsafe { call!(MPI_Iprobe(rank, 0, ranks, &mut 0, ffi::RSMPI_STATUS_IGNORE)) }
    }
}

#[inline]
fn each(all: &[Option<Window>], windows: Windows) -> impl Iterator<Item = &Window> {
    let chosen = all.iter().enumerate().filter(move |(index, _)| windows >> index & 1 == 1);
    chosen.filter_map(|(_, window)| window.as_ref())
}

/// The free end of the staging memory, which has room for one operation.
struct Stage<'a> {
    memory: NonNull<u64>,
    used: &'a mut usize,
}

impl Stage<'_> {
    #[inline]
    fn take(&mut self, len: usize) -> NonNull<u8> {
        let first = *self.used;
        *self.used += len.div_ceil(8);
        assert!(*self.used <= STAGING_WORDS);
        // SAFETY: it is within the staging memory, as just checked.
        unsafe { self.memory.add(first).cast() }
    }

    /// A copy of the low `len` bytes of `value`.
    #[inline]
    fn word(&mut self, value: u64, len: usize) -> *mut u8 {
        let place = self.take(8);
        // SAFETY: the place is an aligned word that nothing else uses.
        unsafe { Transfer::Store { value, len }.execute(place) };
        place.as_ptr()
    }
}

/// Makes the MPI call. Returns whether it lent the caller's buffer, and whether it writes the target.
///
/// # Safety
///
/// The target is in the window, and the transfer's buffer is valid until the next flush.
#[inline]
unsafe fn send(
    window: &Window,
    target: Target,
    transfer: Transfer,
    stage: &mut Stage<'_>,
) -> Result<(bool, bool)> {
    // SAFETY: the caller's promise; staged copies last as long.
    unsafe {
        match transfer {
            // A put of less than a word may be copied a byte at a time.
            Transfer::Store { value, len: 4 } => {
                window.update(
                    target,
                    (AtomicOp::Swap, Width::Bits32),
                    stage.word(value, 4),
                    None,
                )?;
            }
            Transfer::Store { value, len } => window.put(target, stage.word(value, len), len)?,
            Transfer::Put { len, .. } if len <= STAGED_PUT => {
                let copy = stage.take(len);
                transfer.execute(copy);
                window.put(target, copy.as_ptr(), len)?;
            }
            Transfer::Put { source, len } => {
                return window.put(target, source.as_ptr(), len).map(|()| (true, true));
            }
            Transfer::Get { destination, len } => {
                return window.get(target, destination.as_ptr(), len).map(|()| (true, false));
            }
            Transfer::Atomic { atomic, result } => {
                let Atomic { op, width, .. } = atomic;
                let operand = stage.word(atomic.operand, width.bytes());
                // MPI has no form of these two that drops the old value.
                let fetches = matches!(op, AtomicOp::Fetch | AtomicOp::CompareSwap);
                match result.or_else(|| fetches.then(|| stage.take(8))).map(NonNull::as_ptr) {
                    Some(old) if op == AtomicOp::CompareSwap => {
                        let comparand = stage.word(atomic.comparand, width.bytes());
                        window.compare_swap(target, width, [operand, comparand, old])?;
                    }
                    old => window.update(target, (op, width), operand, old)?,
                }
                return Ok((result.is_some(), true));
            }
            _ => return Err(UNKNOWN),
        }
    }
    Ok((false, true))
}
