//! Queues of kernels, for programs that use no other GPU library.

use std::ffi::c_void;
use std::sync::Arc;

use farput_core::Result;

use super::{Driver, Gpu, Raw, StreamUse};

/// A queue of kernels that synchronises with no other stream. Dropping it waits for its kernels.
#[derive(Debug)]
pub struct Stream<D: Driver> {
    gpu: Arc<Gpu<D>>,
    stream: Raw,
}

impl<D: Driver> Gpu<D> {
    /// Makes a stream.
    pub fn stream(self: &Arc<Self>) -> Result<Stream<D>> {
        Stream::new(self, StreamUse::Kernels)
    }

    /// Whether all that was queued on `stream` has ended. It does not wait.
    ///
    /// # Safety
    ///
    /// `stream` is one of this GPU's, or null for the default one.
    pub unsafe fn has_ended(&self, stream: *mut c_void) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        self.with(|driver| unsafe { driver.has_ended(Raw(stream)) })
    }
}

impl<D: Driver> Stream<D> {
    pub(super) fn new(gpu: &Arc<Gpu<D>>, purpose: StreamUse) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), stream: gpu.with(|driver| driver.create_stream(purpose))? })
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.gpu.with(|driver| unsafe { driver.synchronize(self.stream) })
    }

    /// Its `CUstream`, which is also its `cudaStream_t`, or its `hipStream_t`, until it is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        self.stream.0
    }
}

impl<D: Driver> Drop for Stream<D> {
    fn drop(&mut self) {
        let (_, stream) = (self.synchronize(), self.stream);
        // SAFETY: the stream is ours.
        self.gpu.release(move |driver| unsafe { driver.destroy_stream(stream) });
    }
}
