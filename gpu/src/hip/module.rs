//! Running kernels, for programs that use no other GPU library.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use farput_core::Result;
use hip_sys::hiprt::{hipFunction_t, hipModule_t, hipStream_t};

use super::{Hip, new_stream, runtime};
use crate::vendor::{may_free, packed, returned};
use crate::{Grid, Kernels};

/// `HIP_LAUNCH_PARAM_END`.
const END: usize = 3;

/// The kernels of one code object, with a stream to run them on.
#[derive(Debug)]
pub struct Module {
    module: hipModule_t,
    pub(super) stream: hipStream_t,
    gpu: Arc<Hip>,
}

// SAFETY: the runtime's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: the runtime is thread-safe.
unsafe impl Sync for Module {}

impl Hip {
    /// Loads a code object.
    ///
    /// # Safety
    ///
    /// `image` is the whole output of `hipcc --genco`.
    pub unsafe fn load(self: &Arc<Self>, image: &[u8]) -> Result<Module> {
        let (_current, stream) = (self.enter()?, new_stream(self.ordinal)?);
        let mut loaded = Module { module: ptr::null_mut(), stream, gpu: self.clone() };
        // SAFETY: the caller vouches for the image.
        unsafe { runtime!(hipModuleLoadData(&mut loaded.module, image.as_ptr().cast())) }?;
        Ok(loaded)
    }
}

impl Module {
    /// Runs a kernel to its end, on a grid of blocks and of threads in each.
    ///
    /// # Safety
    ///
    /// `arguments` are the kernel's, laid out as the fields of a C structure.
    pub unsafe fn run(&self, kernel: &CStr, grid: (u32, u32), arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_grid(kernel, Grid::new(grid.0, grid.1), arguments) }
    }

    /// The same on a [`Grid`], which may have three dimensions and dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub unsafe fn run_grid(&self, kernel: &CStr, grid: Grid, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller vouches for the arguments, and the kernel ends within this call.
        unsafe {
            self.enqueue(self.stream.cast(), kernel, grid, arguments)?;
            runtime!(hipStreamSynchronize(self.stream))
        }
    }

    /// The same for a kernel whose blocks wait for each other or for other PEs', where `pes` PEs
    /// share the GPU. It refuses a grid that could not be resident all at once, and names
    /// [the largest that could](Self::resident_blocks).
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub unsafe fn run_resident(
        &self,
        kernel: &CStr,
        grid: Grid,
        pes: usize,
        arguments: &[u64],
    ) -> Result<()> {
        grid.check_resident(self.resident_blocks(kernel, grid, pes)?)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_grid(kernel, grid, arguments) }
    }

    /// The most blocks of `kernel`, with `grid`'s threads and shared memory, that can be resident
    /// at once, if `pes` PEs each launch as many on this GPU and nothing else runs on it.
    pub fn resident_blocks(&self, kernel: &CStr, grid: Grid, pes: usize) -> Result<u64> {
        let (_current, function) = (self.gpu.enter()?, self.function(kernel)?);
        let shared = grid.shared_bytes as usize;
        grid.resident_blocks(pes, self.gpu.multiprocessors()?, |threads| {
            // SAFETY: the kernel is loaded, and the pointer is valid.
            returned(|blocks| unsafe {
                runtime!(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks, function, threads, shared
                ))
            })
        })
    }

    fn function(&self, name: &CStr) -> Result<hipFunction_t> {
        let _current = self.gpu.enter()?;
        // SAFETY: the module is loaded, and the pointer is valid.
        returned(|function| unsafe {
            runtime!(hipModuleGetFunction(function, self.module, name.as_ptr()))
        })
    }
}

impl Kernels for Module {
    fn load_now(&self, name: &CStr) -> Result<()> {
        self.function(name).map(drop)
    }

    unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> Result<()> {
        let (_current, function) = (self.gpu.enter()?, self.function(name)?);
        let Grid { blocks: [x, y, z], threads: [i, j, k], shared_bytes: shared } = grid;
        let (stream, none) = (stream.cast(), ptr::null_mut());
        // SAFETY: the caller's promise is passed on.
        packed(arguments, END, |extra| unsafe {
            runtime!(hipModuleLaunchKernel(function, x, y, z, i, j, k, shared, stream, none, extra))
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: both are ours, and no kernel runs after the wait. Nothing can be done about errors.
        unsafe {
            let _ = runtime!(hipStreamSynchronize(self.stream));
            let _ = runtime!(hipStreamDestroy(self.stream));
            if !self.module.is_null() && may_free() {
                let _ = runtime!(hipModuleUnload(self.module));
            }
        }
    }
}
