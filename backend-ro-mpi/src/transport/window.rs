//! An MPI window in one long passive-target epoch, and the calls that operations turn into.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use farput_core::{AtomicOp, Completion, Error, Result};
use mpi::ffi;

use super::communicator::Handle;
use super::library::{call, output, text};

unsafe extern "C" {
    safe fn farput_mpi_replace() -> ffi::MPI_Op;
    safe fn farput_mpi_no_op() -> ffi::MPI_Op;
    safe fn farput_mpi_unified() -> c_int;
}

const NO_WINDOW: Error = Error::Unsupported {
    what: "making an MPI window with this library's settings",
    remedy: "Open MPI 4 makes windows over TCP only with `mpirun --mca osc pt2pt`, and only at \
             MPI_THREAD_SERIALIZED rather than MPI_THREAD_MULTIPLE, so a program that needs the latter \
             needs Open MPI 5 or MPICH; FARPUT_LOG=error shows the library's own message",
};

/// Where an operation is aimed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub rank: c_int,
    pub displacement: ffi::MPI_Aint,
}

/// An MPI window. Only the thread that has the turn, or the worker, may call its methods.
#[derive(Debug)]
pub(super) struct Window(ffi::MPI_Win);

// SAFETY: a handle is only a name.
unsafe impl Send for Window {}

impl Window {
    /// A window over `memory`, or else a dynamic one. It is a blocking collective.
    ///
    /// # Safety
    ///
    /// The caller may call MPI, and the memory stays valid until the window is freed.
    pub(super) unsafe fn create(ranks: Handle, memory: Option<(usize, usize)>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let (info, ranks) = (ffi::RSMPI_INFO_NULL, ranks.raw());
            let window = output(|window| match memory {
                Some((base, len)) => {
                    call!(MPI_Win_create(base as _, len as _, 1, info, ranks, window))
                }
                None => call!(MPI_Win_create_dynamic(info, ranks, window)),
            })
            .or(Err(NO_WINDOW))?;
            call!(MPI_Win_set_errhandler(window, ffi::RSMPI_ERRORS_RETURN))?;
            let (mut model, mut known) = (null_mut::<c_int>(), 0);
            let key = ffi::MPI_WIN_MODEL as c_int;
            call!(MPI_Win_get_attr(window, key, (&raw mut model).cast(), &mut known))?;
            if known == 0 || *model != farput_mpi_unified() {
                return Err(Error::Unsupported {
                    what: "an MPI library whose windows are copies of memory (MPI_WIN_SEPARATE)",
                    remedy: "use one with the unified memory model, such as Open MPI or MPICH",
                });
            }
            // Nobody ever takes an exclusive lock, so there is nothing to check.
            call!(MPI_Win_lock_all(ffi::MPI_MODE_NOCHECK as c_int, window))?;
            Ok(Self(window))
        }
    }

    /// The window's name, which in Open MPI begins with the component that serves it.
    pub(super) fn name(&self) -> String {
        // SAFETY: the window is live, and the buffer has the size that MPI asks for.
        text(ffi::MPI_MAX_OBJECT_NAME as usize, |to, len| unsafe {
            ffi::MPI_Win_get_name(self.0, to, len)
        })
    }

    /// Adds memory to a dynamic window, and returns the displacement of its first byte.
    ///
    /// # Safety
    ///
    /// The memory stays valid until it is detached.
    pub(super) unsafe fn attach(&self, base: *mut c_void, len: usize) -> Result<ffi::MPI_Aint> {
        // SAFETY: the window is live, and the caller vouches for the memory.
        unsafe {
            let address = output(|address| call!(MPI_Get_address(base, address)))?;
            call!(MPI_Win_attach(self.0, base, len as _)).map(|()| address)
        }
    }

    pub(super) fn detach(&self, base: *mut c_void) -> Result<()> {
        // SAFETY: the window is live, and MPI only looks the address up.
        unsafe { call!(MPI_Win_detach(self.0, base)) }
    }

    /// Blocks until this process's operations on `pe` have reached `level`.
    #[inline(always)]
    pub(super) fn flush(&self, pe: usize, level: Completion) -> Result<()> {
        // SAFETY: the window is live and locked.
        unsafe {
            match level {
                Completion::Local => call!(MPI_Win_flush_local(pe as c_int, self.0)),
                Completion::Remote => call!(MPI_Win_flush(pe as c_int, self.0)),
            }
        }
    }

    /// Blocks until this process's operations on every PE have let go of their buffers.
    pub(super) fn flush_local_all(&self) -> Result<()> {
        // SAFETY: the window is live and locked.
        unsafe { call!(MPI_Win_flush_local_all(self.0)) }
    }

    /// Completes every rank's operations and frees the window. It is a blocking collective.
    pub(super) fn free(mut self, ranks: Handle) -> Result<()> {
        // SAFETY: the window is live and locked, and is not used again.
        unsafe {
            // Flushes explicitly, since an epoch that took no lock need not complete anything when
            // it ends.
            call!(MPI_Win_flush_all(self.0))?;
            call!(MPI_Win_unlock_all(self.0))?;
            call!(MPI_Barrier(ranks.raw()))?;
            call!(MPI_Win_free(&mut self.0))
        }
    }

    /// # Safety
    ///
    /// Here and below, the target range is in the window, `len` fits a C `int`, and each local
    /// buffer stays valid until the next flush.
    #[inline(always)]
    pub(super) unsafe fn put(&self, to: Target, source: *const u8, len: usize) -> Result<()> {
        let (Target { rank, displacement }, count) = (to, len as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            call!(MPI_Put(source.cast(), count, byte, rank, displacement, count, byte, self.0))
        }
    }

    /// # Safety
    ///
    /// As for [`put`](Self::put).
    #[inline(always)]
    pub(super) unsafe fn get(&self, from: Target, into: *mut u8, len: usize) -> Result<()> {
        let (Target { rank, displacement }, count) = (from, len as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            call!(MPI_Get(into.cast(), count, byte, rank, displacement, count, byte, self.0))
        }
    }

    /// Starts a put or a get of `len` bytes at `buffer`, which is free once the request is complete.
    ///
    /// # Safety
    ///
    /// As for [`put`](Self::put), but the buffer stays valid until then.
    pub(super) unsafe fn request(
        &self,
        Target { rank, displacement: at }: Target,
        is_put: bool,
        buffer: *mut u8,
        len: usize,
    ) -> Result<Request> {
        let (buffer, count, window) = (buffer.cast(), len as c_int, self.0);
        // SAFETY: the caller's promise.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            output(|new| match is_put {
                true => call!(MPI_Rput(buffer, count, byte, rank, at, count, byte, window, new)),
                false => call!(MPI_Rget(buffer, count, byte, rank, at, count, byte, window, new)),
            })
            .map(Request)
        }
    }

    /// Any integer atomic but compare-and-swap, on a word of `len` bytes.
    ///
    /// # Safety
    ///
    /// As for [`put`](Self::put).
    #[inline]
    pub(super) unsafe fn update(
        &self,
        Target { rank, displacement: at }: Target,
        (op, len): (AtomicOp, usize),
        operand: *const u8,
        result: Option<*mut u8>,
    ) -> Result<()> {
        // SAFETY: the caller's promise; MPI's constants never change.
        unsafe {
            let op = match op {
                AtomicOp::Fetch => farput_mpi_no_op(),
                AtomicOp::Swap => farput_mpi_replace(),
                AtomicOp::Add => ffi::RSMPI_SUM,
                AtomicOp::And => ffi::RSMPI_BAND,
                AtomicOp::Or => ffi::RSMPI_BOR,
                AtomicOp::Xor => ffi::RSMPI_BXOR,
                _ => return Err(UNKNOWN),
            };
            let (operand, kind) = (operand.cast(), integer(len));
            match result {
                Some(old) => {
                    call!(MPI_Fetch_and_op(operand, old.cast(), kind, rank, at, op, self.0))
                }
                None => call!(MPI_Accumulate(operand, 1, kind, rank, at, 1, kind, op, self.0)),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`put`](Self::put).
    #[inline]
    pub(super) unsafe fn compare_swap(
        &self,
        Target { rank, displacement: at }: Target,
        len: usize,
        [operand, comparand, old]: [*mut u8; 3],
    ) -> Result<()> {
        let (new, expected, kind) = (operand.cast(), comparand.cast(), integer(len));
        // SAFETY: the caller's promise.
        unsafe { call!(MPI_Compare_and_swap(new, expected, old.cast(), kind, rank, at, self.0)) }
    }
}

/// A request in flight. Only the thread that has the turn, or the worker, may call its methods.
#[derive(Debug)]
pub(super) struct Request(ffi::MPI_Request);

// SAFETY: a handle is only a name.
unsafe impl Send for Request {}

impl Request {
    /// Posts a receive that nothing matches. MPI has no call that only makes progress, and testing
    /// this request is the closest thing. A probe would not do: over UCX, Open MPI serves windows
    /// at only one probe in 100.
    ///
    /// # Safety
    ///
    /// The caller may call MPI, and the communicator is live until the request is cancelled.
    pub(super) unsafe fn standing(ranks: Handle, own_rank: usize) -> Result<Self> {
        // SAFETY: the caller's promise, and there is no buffer.
        unsafe {
            let (byte, from) = (ffi::RSMPI_UINT8_T, own_rank as c_int);
            output(|new| call!(MPI_Irecv(null_mut(), 0, byte, from, 0, ranks.raw(), new))).map(Self)
        }
    }

    /// Makes progress, and says whether the request is complete.
    #[inline]
    pub(super) fn test(&mut self) -> Result<bool> {
        // SAFETY: the request is live, or null once it has completed.
        unsafe { output(|done| call!(MPI_Test(&mut self.0, done, ffi::RSMPI_STATUS_IGNORE))) }
            .map(|done| done != 0)
    }

    /// Cancels a [standing](Self::standing) receive.
    pub(super) fn cancel(mut self) -> Result<()> {
        // SAFETY: the request is live, and the wait for a cancelled one needs no peer.
        unsafe {
            call!(MPI_Cancel(&mut self.0))?;
            call!(MPI_Wait(&mut self.0, ffi::RSMPI_STATUS_IGNORE))
        }
    }
}

pub(super) const UNKNOWN: Error =
    Error::Unsupported { what: "this operation over MPI", remedy: "use another backend" };

/// The datatype for all words of `len` bytes. MPI guarantees atomicity only among operations that
/// use the same datatype.
#[inline]
fn integer(len: usize) -> ffi::MPI_Datatype {
    // SAFETY: MPI's constants never change.
    unsafe {
        match len {
            2 => ffi::RSMPI_UINT16_T,
            4 => ffi::RSMPI_UINT32_T,
            _ => ffi::RSMPI_UINT64_T,
        }
    }
}
