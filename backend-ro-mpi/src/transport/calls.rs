//! The MPI calls that may wait for a peer, with all the memory that they touch.

use std::ptr::NonNull;

use farput_core::{Atomic, AtomicOp, Completion, Result, Transfer};
use mpi::ffi::MPI_Aint;

use super::ledger::Flushes;
use super::window::{Target, UNKNOWN, Window};

/// The index of the window over the core's own memory.
pub(super) const CONTROL: usize = 0;

/// The index of the dynamic window. The two segments that a job starts with have those before it.
pub(super) const DYNAMIC: usize = 2;

/// Staging memory is reused once this much of it is taken, so that it stays in the cache.
const STAGING: usize = 128 << 10;

/// The most bytes that one operation stages. There is room for that beyond [`STAGING`].
pub(super) const PIECE: usize = 1 << 20;

/// One bit for each window.
type Windows = u8;

/// One operation. Its buffers are in staging memory, unless the caller has lent its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub window: usize,
    pub target: Target,
    pub transfer: Transfer,
}

/// The state of the operations sent to one PE.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    /// Windows on which MPI may buffer operations, and use their buffers, until a local flush.
    unsent: Windows,
    /// Windows on which operations may not have reached their targets until a remote flush.
    undelivered: Windows,
    /// Windows on which MPI has completed an operation, and so has a connection.
    connected: Windows,
    /// The displacement of the last put since a remote flush, if this library's flush does not wait
    /// for puts by itself.
    last_put: [Option<MPI_Aint>; DYNAMIC + 1],
    /// Roughly how much memory the writes since the last remote flush may occupy, here or at the
    /// target.
    pub backlog: usize,
    /// The count of flushes for each level of [`Completion`].
    pub flushes: [Flushes; 2],
}

/// The state for making MPI calls. Its methods hold nothing that has a destructor, so they can be
/// [escaped](super::escape).
#[derive(Debug)]
pub(super) struct Calls {
    pub windows: [Option<Window>; DYNAMIC + 1],
    pub traffic: Box<[Traffic]>,
    /// The PEs that have unsent operations.
    unsent: Vec<usize>,
    /// The operations that the worker is to make.
    pub queue: Vec<Call>,
    /// A raw pointer, since MPI uses some parts while others are written. The first word receives
    /// results that nobody reads.
    staging: NonNull<[u64]>,
    staged: usize,
    by_libfabric: bool,
}

// SAFETY: the staging memory is its own.
unsafe impl Send for Calls {}

impl Drop for Calls {
    fn drop(&mut self) {
        // Operations that were never flushed may still use the staging memory.
        if self.unsent.is_empty() {
            // SAFETY: it came from a box, and nothing is in flight.
            drop(unsafe { Box::from_raw(self.staging.as_ptr()) });
        }
    }
}

impl Calls {
    pub(super) fn new(pes: usize, dynamic: Option<Window>) -> Self {
        Self {
            windows: [None, None, dynamic],
            traffic: vec![Traffic::default(); pes].into(),
            unsent: Vec::new(),
            queue: Vec::new(),
            staging: Box::leak(vec![0; (STAGING + PIECE) / 8].into_boxed_slice()).into(),
            staged: 8,
            by_libfabric: super::library::may_put_by_libfabric(),
        }
    }

    /// Whether an operation can be staged without a [`send_all`](Self::send_all) first. It keeps
    /// room for the words of queued atomics, which are staged only when their MPI call is made.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.staged + 32 * self.queue.len() < STAGING - 32
    }

    /// Takes `len` bytes of staging memory, aligned to 8.
    #[inline]
    pub(super) fn stage(&mut self, len: usize) -> NonNull<u8> {
        let first = self.staged;
        self.staged += len.next_multiple_of(8);
        assert!(self.staged <= STAGING + PIECE);
        // SAFETY: it is within the staging memory, as just checked.
        unsafe { self.staging.cast::<u8>().add(first) }
    }

    /// Copies `len` bytes into staging memory.
    ///
    /// # Safety
    ///
    /// `source` is valid for reads of that many.
    #[inline]
    pub(super) unsafe fn stage_copy(&mut self, source: NonNull<u8>, len: usize) -> NonNull<u8> {
        let copy = self.stage(len);
        // SAFETY: the caller vouches for the source, and nothing else uses the copy.
        unsafe { Transfer::Put { source, len }.execute(copy) };
        copy
    }

    /// Copies the low `len` bytes of `value` into staging memory.
    #[inline]
    fn stage_word(&mut self, value: u64, len: usize) -> *mut u8 {
        let place = self.stage(8);
        // SAFETY: the place is an aligned word that nothing else uses.
        unsafe { Transfer::Store { value, len }.execute(place) };
        place.as_ptr()
    }

    /// Whether nothing is waiting for a [`send_all`](Self::send_all).
    #[inline]
    pub(super) fn is_sent(&self) -> bool {
        self.queue.is_empty() && self.unsent.is_empty()
    }

    /// Lets staging memory be used again if [all is sent](Self::is_sent).
    #[inline]
    pub(super) fn reuse_staging(&mut self) {
        if self.is_sent() {
            self.staged = 8;
        }
    }

    /// Whether a flush would have to call MPI.
    #[inline]
    pub(super) fn needs_flush(&self, pe: usize, level: Completion) -> bool {
        !self.queue.is_empty() || self.traffic[pe].due(level) != 0
    }

    /// Whether an operation can start without blocking for a connection, or for the target's list
    /// of attached memory.
    pub(super) fn is_connected(&self, pe: usize, window: usize) -> bool {
        window != DYNAMIC && self.traffic[pe].connected >> window & 1 == 1
    }

    /// Records a put, so that the next remote flush completes it.
    #[inline]
    pub(super) fn note_put(&mut self, window: usize, target: Target) {
        let traffic = &mut self.traffic[target.rank as usize];
        traffic.undelivered |= 1 << window;
        if self.by_libfabric {
            traffic.last_put[window] = Some(target.displacement);
        }
    }

    /// Forgets puts into the `len` bytes at each PE's base, which are about to be detached.
    pub(super) fn forget_puts(&mut self, bases: &[MPI_Aint], len: usize) {
        for (traffic, &base) in self.traffic.iter_mut().zip(bases) {
            traffic.last_put[DYNAMIC].take_if(|at| (base..base + len as MPI_Aint).contains(at));
        }
    }

    /// Hands an operation to MPI. With `copies`, a put's source is staged, and so is free on
    /// return.
    ///
    /// # Safety
    ///
    /// The caller may call MPI. The target is in an open window, and the transfer's buffer is valid
    /// until the next flush.
    #[inline(always)]
    pub(super) unsafe fn make(
        &mut self,
        target: Target,
        window: usize,
        transfer: &Transfer,
        copies: bool,
    ) -> Result<()> {
        let (pe, len) = (target.rank as usize, transfer.bytes());
        let traffic = &mut self.traffic[pe];
        if traffic.unsent == 0 {
            self.unsent.push(pe);
        }
        traffic.unsent |= 1 << window;
        if !matches!(transfer, Transfer::Get { .. }) {
            traffic.undelivered |= 1 << window;
        }
        // SAFETY: the caller's promise; staged copies last as long.
        unsafe {
            match *transfer {
                Transfer::Store { value, .. } => {
                    let word = self.stage_word(value, len);
                    // MPI may copy a put of under 8 bytes one byte at a time, so those use an
                    // atomic swap. Open MPI and UCX write 8 bytes at once, and would only turn an
                    // accumulate into the same put under a lock.
                    if len == 1 || (len == 8 && !self.by_libfabric) {
                        self.note_put(window, target);
                        return self.window(window).put(target, word, len);
                    }
                    self.window(window).update(target, (AtomicOp::Swap, len), word, None)
                }
                Transfer::Put { source, .. } => {
                    let source = if copies { self.stage_copy(source, len) } else { source };
                    self.note_put(window, target);
                    self.window(window).put(target, source.as_ptr(), len)
                }
                Transfer::Get { destination, .. } => {
                    self.window(window).get(target, destination.as_ptr(), len)
                }
                Transfer::Atomic { atomic: Atomic { op, operand, comparand, .. }, result } => {
                    let operand = self.stage_word(operand, len);
                    // MPI has no form of these two operations that discards the old value.
                    let fetches = matches!(op, AtomicOp::Fetch | AtomicOp::CompareSwap);
                    match result.or_else(|| fetches.then(|| self.stage(8))).map(NonNull::as_ptr) {
                        Some(old) if op == AtomicOp::CompareSwap => {
                            let words = [operand, self.stage_word(comparand, len), old];
                            self.window(window).compare_swap(target, len, words)
                        }
                        old => self.window(window).update(target, (op, len), operand, old),
                    }
                }
                _ => Err(UNKNOWN),
            }
        }
    }

    /// Hands the queued operations to MPI.
    ///
    /// # Safety
    ///
    /// As for [`make`](Self::make).
    pub(super) unsafe fn make_queued(&mut self) -> Result<()> {
        let made = (0..self.queue.len()).try_for_each(|nth| {
            let Call { window, target, transfer } = self.queue[nth];
            // SAFETY: the caller's promise.
            unsafe { self.make(target, window, &transfer, false) }
        });
        self.queue.clear();
        made
    }

    /// Blocks until all operations started on `pe` have reached `level`.
    ///
    /// # Safety
    ///
    /// The caller may call MPI, unless no [flush is needed](Self::needs_flush).
    #[inline(always)]
    pub(super) unsafe fn flush(&mut self, pe: usize, level: Completion) -> Result<()> {
        let windows = self.traffic[pe].due(level);
        // In a flush, Open MPI's `pt2pt` sends only what it has buffered for `pe`, but then waits
        // for all of the window's gets. So what it has buffered for other targets must be sent
        // first.
        let others = self.unsent.iter().filter(|&&other| other != pe);
        let shared = windows & others.fold(0, |all, &other| all | self.traffic[other].unsent);
        each(shared).try_for_each(|window| self.window(window).flush_local_all())?;
        for window in each(windows) {
            if level == Completion::Remote
                && let Some(displacement) = self.traffic[pe].last_put[window].take()
            {
                // This library's flush skips small puts, but it does wait for a get, which follows
                // them.
                let target = Target { rank: pe as _, displacement };
                // SAFETY: a put went to that byte, and nobody reads the first word of staging.
                unsafe { self.window(window).get(target, self.staging.cast().as_ptr(), 1) }?;
            }
            self.window(window).flush(pe, level)?;
        }
        let traffic = &mut self.traffic[pe];
        // A write can complete locally before it is sent, so that does not prove a connection.
        let answered = if level == Completion::Remote { !0 } else { !traffic.undelivered };
        traffic.connected |= windows & answered;
        traffic.unsent = 0;
        traffic.flushes[Completion::Local as usize] += 1;
        if level == Completion::Remote {
            (traffic.undelivered, traffic.backlog) = (0, 0);
            traffic.flushes[Completion::Remote as usize] += 1;
        }
        for nth in (0..self.unsent.len()).rev() {
            let unsent = &mut self.traffic[self.unsent[nth]].unsent;
            *unsent &= !shared;
            if *unsent == 0 {
                self.unsent.swap_remove(nth);
            }
        }
        Ok(())
    }

    /// Sends what MPI has buffered, and blocks until it has released all buffers.
    ///
    /// # Safety
    ///
    /// The caller may call MPI.
    pub(super) unsafe fn send_all(&mut self) -> Result<()> {
        while let Some(&pe) = self.unsent.last() {
            // SAFETY: the caller's promise.
            unsafe { self.flush(pe, Completion::Local) }?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn window(&self, index: usize) -> &Window {
        self.windows[index].as_ref().expect("calls are made only while their window is open")
    }
}

impl Traffic {
    /// The windows that a flush to `level` must cover.
    #[inline]
    fn due(&self, level: Completion) -> Windows {
        self.unsent | if level == Completion::Remote { self.undelivered } else { 0 }
    }
}

#[inline]
fn each(windows: Windows) -> impl Iterator<Item = usize> {
    (0..=DYNAMIC).filter(move |index| windows >> index & 1 == 1)
}
