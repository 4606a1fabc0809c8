//! Queues of kernels, for programs that use no other GPU library.

use std::ffi::c_void;
use std::sync::Arc;

use farput_core::Result;

use super::{Arguments, Driver, Gpu, Program, Raw, StreamUse, c_string};
use crate::Grid;

/// A queue of kernels, which waits for no other. Dropping it waits for them.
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

    /// Queues the `extern "C"` kernel `name` on `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    ///
    /// `arguments` are the bytes of the kernel's parameters, and the kernel is sound with them. The
    /// program, and all that the arguments name, a device context too, outlive the kernel.
    pub unsafe fn launch(
        &self,
        program: &Program<D>,
        name: &str,
        (blocks, threads): (u32, u32),
        arguments: &[&[u8]],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_grid(program, name, Grid::new(blocks, threads), arguments) }
    }

    /// The same on a [`Grid`], which may have three dimensions and dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_grid(
        &self,
        program: &Program<D>,
        name: &str,
        grid: Grid,
        arguments: &[&[u8]],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { program.launch(self.stream, &c_string(name)?, grid, Arguments::Each(arguments)) }
    }

    /// The same for a kernel whose blocks wait for each other or for other PEs', where `pes` PEs of
    /// this process share the GPU. It refuses a grid that could not be resident all at once, and
    /// names the largest that could.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_resident(
        &self,
        program: &Program<D>,
        name: &str,
        grid: Grid,
        pes: usize,
        arguments: &[&[u8]],
    ) -> Result<()> {
        grid.check_resident(program.most_resident(&c_string(name)?, grid, pes)?)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_grid(program, name, grid, arguments) }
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
