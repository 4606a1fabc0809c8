//! The kernel behind the host's atomics.

use std::sync::Arc;

use cudarc::driver::sys;
use farput_core::Result;

use super::{Cuda, Program, Stream, driver};
use crate::vendor::{ATOMIC_KERNEL, returned};
use crate::{AtomicRequest, AtomicUnit, Grid, Kernels};

const PTX: &str = concat!(include_str!("atomic.ptx"), "\0");

#[derive(Debug)]
pub(super) struct AtomicKernel {
    stream: Stream,
    program: Program,
}

impl AtomicKernel {
    pub(super) fn load(cuda: &Arc<Cuda>) -> Result<Self> {
        // SAFETY: the text is whole, and ends with a NUL.
        let program = unsafe { cuda.load(PTX.as_bytes()) }?;
        program.load_now(ATOMIC_KERNEL)?;
        // The driver clamps this to its most urgent level, at which the kernel gets the first room
        // that a block of the application's leaves.
        let (flags, priority) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, -100);
        let _current = cuda.enter()?;
        // SAFETY: a context is current.
        let stream =
            returned(|new| unsafe { driver!(cuStreamCreateWithPriority(new, flags, priority)) })?;
        Ok(Self { stream: Stream { cuda: cuda.clone(), stream }, program })
    }
}

impl AtomicUnit for AtomicKernel {
    unsafe fn start(&self, request: &AtomicRequest) -> Result<()> {
        let (stream, arguments) = (self.stream.as_raw(), request.arguments());
        // SAFETY: the caller vouches for the addresses, and dropping the stream waits for the kernel.
        unsafe { self.program.enqueue(stream, ATOMIC_KERNEL, Grid::new(1, 1), &arguments) }
    }

    fn check(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.stream.cuda.has_ended(self.stream.as_raw()) }.map(drop)
    }
}
