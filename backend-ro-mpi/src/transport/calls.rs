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

/// One operation, whose buffers are staging memory unless they are lent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub window: usize,
    pub target: Target,
    pub transfer: Transfer,
}

/// What has been aimed at one PE.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traffic {
    /// The library may hold operations on these back, and use their buffers, until a local flush.
    unsent: Windows,
    /// Operations on these may not have changed their targets until a full flush.
    undelivered: Windows,
    /// The library has completed an operation on these, so it is connected.
    connected: Windows,
    /// Where the last put since a full flush went, if that flush will not wait for it by itself.
    last_put: [Option<MPI_Aint>; DYNAMIC + 1],
    /// Roughly how much memory the writes since a full flush may take, here or at the target.
    pub backlog: usize,
    /// By [`Completion`].
    pub flushes: [Flushes; 2],
}

/// Nothing in its methods has a destructor, so they can be [escaped](super::escape).
#[derive(Debug)]
pub(super) struct Calls {
    pub windows: [Option<Window>; DYNAMIC + 1],
    pub traffic: Box<[Traffic]>,
    /// The PEs that have unsent operations.
    unsent: Vec<usize>,
    /// The operations that the worker is to make.
    pub queue: Vec<Call>,
    /// Raw, since MPI uses parts of it while others are written. The first word takes what nobody reads.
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

    /// Whether an operation can be staged without a [`send_all`](Self::send_all) first. That leaves
    /// room for the words of queued atomics, which are staged only as they are made.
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

    /// A copy of `len` bytes.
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

    /// A copy of the low `len` bytes of `value`.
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

    /// Whether starting an operation cannot wait for a connection, or for the target's list of
    /// attached memory.
    pub(super) fn is_connected(&self, pe: usize, window: usize) -> bool {
        window != DYNAMIC && self.traffic[pe].connected >> window & 1 == 1
    }

    /// Notes a put, for the next full flush.
    #[inline]
    pub(super) fn note_put(&mut self, window: usize, target: Target) {
        let traffic = &mut self.traffic[target.rank as usize];
        traffic.undelivered |= 1 << window;
        if self.by_libfabric {
            traffic.last_put[window] = Some(target.displacement);
        }
    }

    /// Forgets the puts to `len` bytes that each PE is about to detach at its base.
    pub(super) fn forget_puts(&mut self, bases: &[MPI_Aint], len: usize) {
        for (traffic, &base) in self.traffic.iter_mut().zip(bases) {
            traffic.last_put[DYNAMIC].take_if(|at| (base..base + len as MPI_Aint).contains(at));
        }
    }

    /// Hands an operation to MPI. If it `copies`, a put's source is free on return.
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
                    // A put of less than 8 bytes may be copied a byte at a time. Open MPI and UCX
                    // write 8 at once, and would turn an accumulate into the same put under a lock.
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
                    // MPI has no form of these two that drops the old value.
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

    /// Makes the queued operations.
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

    /// Blocks until all that has been made to `pe` has reached `level`.
    ///
    /// # Safety
    ///
    /// The caller may call MPI, unless no [flush is needed](Self::needs_flush).
    #[inline(always)]
    pub(super) unsafe fn flush(&mut self, pe: usize, level: Completion) -> Result<()> {
        let windows = self.traffic[pe].due(level);
        // Open MPI's `pt2pt` sends only what it holds for `pe`, but then waits for the whole
        // window's gets, so what it holds for other targets must leave first.
        let others = self.unsent.iter().filter(|&&other| other != pe);
        let shared = windows & others.fold(0, |all, &other| all | self.traffic[other].unsent);
        each(shared).try_for_each(|window| self.window(window).flush_local_all())?;
        for window in each(windows) {
            if level == Completion::Remote
                && let Some(displacement) = self.traffic[pe].last_put[window].take()
            {
                // The flush does wait for a get, which follows the puts.
                let target = Target { rank: pe as _, displacement };
                // SAFETY: a put went to that byte, and nobody reads the first word of staging.
                unsafe { self.window(window).get(target, self.staging.cast().as_ptr(), 1) }?;
            }
            self.window(window).flush(pe, level)?;
        }
        let traffic = &mut self.traffic[pe];
        // A write is complete locally before it has left.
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

    /// Sends what the library holds back, and blocks until it has let go of all buffers.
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
