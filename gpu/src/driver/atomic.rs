//! The kernel behind the host's atomics.

use std::ffi::CStr;
use std::sync::Arc;

use farput_core::{Atomic, Result};

use super::{Driver, Gpu, Program, Stream, StreamUse};
use crate::{AtomicRequest, AtomicUnit, Grid, Kernels};

const KERNEL: &CStr = c"farput_atomic";

#[derive(Debug)]
pub(super) struct AtomicKernel<D: Driver> {
    stream: Stream<D>,
    program: Program<D>,
}

impl<D: Driver> AtomicKernel<D> {
    pub(super) fn load(gpu: &Arc<Gpu<D>>) -> Result<Self> {
        // SAFETY: the driver's own image is whole.
        let program = unsafe { gpu.load(&gpu.with(D::atomic_image)?) }?;
        program.load_now(KERNEL)?;
        Ok(Self { stream: Stream::new(gpu, StreamUse::Atomics)?, program })
    }
}

impl<D: Driver> AtomicUnit for AtomicKernel<D> {
    unsafe fn start(&self, request: &AtomicRequest) -> Result<()> {
        let &AtomicRequest { word, atomic, reply, stamp } = request;
        let Atomic { op, width, operand, comparand, .. } = atomic;
        let arguments = [word, 2 * op as u64 + width as u64, operand, comparand, reply, stamp];
        // SAFETY: the caller vouches for the addresses, and dropping the stream waits for the kernel.
        unsafe { self.program.enqueue(self.stream.as_raw(), KERNEL, Grid::new(1, 1), &arguments) }
    }

    fn check(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        unsafe { self.program.gpu().has_ended(self.stream.as_raw()) }.map(drop)
    }

    fn finish(&self) {
        let _ = self.stream.synchronize();
    }
}
