//! The kernel behind the host's atomics. Not run on hardware.

use std::sync::Arc;

use farput_core::{Error, Result};
use hip_sys::hiprt::{self as sys, hipError_t};

use super::{Hip, Module, check};
use crate::vendor::ATOMIC_KERNEL;
use crate::{AtomicRequest, AtomicUnit, CompileError, Grid, Kernels};

const SOURCE: &str = include_str!("atomic.hip");

#[derive(Debug)]
pub(super) struct AtomicKernel(Module);

impl AtomicKernel {
    pub(super) fn load(gpu: &Arc<Hip>) -> Result<Self> {
        let module = gpu.compile(SOURCE, &[]).map_err(|error| match error {
            CompileError::Driver(error) => error,
            _ => Error::Unsupported {
                what: "a host atomic on a device heap, whose kernel hipRTC cannot compile,",
                remedy: "install ROCm's device libraries, or set FARPUT_HEAP=host",
            },
        })?;
        module.load_now(ATOMIC_KERNEL).map(|()| Self(module))
    }
}

impl AtomicUnit for AtomicKernel {
    unsafe fn start(&self, request: &AtomicRequest) -> Result<()> {
        let (stream, arguments) = (self.0.stream.cast(), request.arguments());
        // SAFETY: the caller vouches for the addresses, and dropping the module waits for the kernel.
        unsafe { self.0.enqueue(stream, ATOMIC_KERNEL, Grid::new(1, 1), &arguments) }
    }

    fn check(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        match unsafe { sys::hipStreamQuery(self.0.stream) } {
            hipError_t::hipErrorNotReady => Ok(()),
            result => check("hipStreamQuery", result),
        }
    }
}
