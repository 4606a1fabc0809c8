//! Launching kernels, for programs that use no other GPU library.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction, CUfunction_attribute, CUstream};
use farput_core::Result;

use super::{Cuda, Program, driver};
use crate::vendor::{c_string, packed, returned};
use crate::{Grid, Kernels};

/// `CU_LAUNCH_PARAM_END`.
const END: usize = 0;

/// A queue of kernels, which waits for no other. Dropping it waits for them.
#[derive(Debug)]
pub struct Stream {
    pub(super) cuda: Arc<Cuda>,
    pub(super) stream: CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Stream {}

impl Cuda {
    /// Makes a stream.
    pub fn stream(self: &Arc<Self>) -> Result<Stream> {
        Ok(Stream { cuda: self.clone(), stream: self.new_stream()? })
    }
}

impl Program {
    /// The most blocks of the kernel `name`, with `grid`'s threads and shared memory, that can be
    /// resident at once, if `pes` PEs each launch as many on this GPU and nothing else runs on it.
    pub fn resident_blocks(&self, name: &str, grid: Grid, pes: usize) -> Result<u64> {
        let (kernel, _current) = (self.kernel_for(&c_string(name)?, grid)?, self.gpu().enter()?);
        let shared = grid.shared_bytes as usize;
        grid.resident_blocks(pes, self.gpu().multiprocessors()?, |threads| {
            // SAFETY: the kernel is loaded.
            returned(|blocks| unsafe {
                driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks, kernel, threads, shared
                ))
            })
        })
    }

    /// The kernel, allowed `grid`'s shared memory: past 48 KiB it must be asked for.
    fn kernel_for(&self, name: &CStr, grid: Grid) -> Result<CUfunction> {
        let kernel = self.kernel(name)?;
        if grid.shared_bytes > 0 {
            let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let (_current, need) =
                (self.gpu().enter()?, grid.shared_bytes.try_into().unwrap_or(i32::MAX));
            // SAFETY: the kernel is loaded.
            unsafe {
                if returned(|allowed| driver!(cuFuncGetAttribute(allowed, most, kernel)))? < need {
                    driver!(cuFuncSetAttribute(kernel, most, need))?;
                }
            }
        }
        Ok(kernel)
    }

    /// # Safety
    ///
    /// One of `parameters` and `extra` gives the kernel's arguments, as for `cuLaunchKernel`.
    unsafe fn launch_on(
        &self,
        stream: CUstream,
        name: &CStr,
        grid: Grid,
        [parameters, extra]: [*mut *mut c_void; 2],
    ) -> Result<()> {
        let (kernel, _current) = (self.kernel_for(name, grid)?, self.gpu().enter()?);
        let Grid { blocks: [x, y, z], threads: [i, j, k], shared_bytes: shared } = grid;
        // SAFETY: the caller vouches for the arguments, which the driver only reads.
        unsafe {
            driver!(cuLaunchKernel(kernel, x, y, z, i, j, k, shared, stream, parameters, extra))
        }
    }
}

impl Kernels for Program {
    fn load_now(&self, name: &CStr) -> Result<()> {
        self.make_ready(name)
    }

    unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        packed(arguments, END, |extra| unsafe {
            self.launch_on(stream.cast(), name, grid, [ptr::null_mut(), extra])
        })
    }
}

impl Stream {
    /// Queues the `extern "C"` kernel `name` on `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    ///
    /// `arguments` are the bytes of the kernel's parameters, and the kernel is sound with them. The
    /// program, and all that the arguments name, a device context too, outlive the kernel.
    pub unsafe fn launch(
        &self,
        program: &Program,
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
        program: &Program,
        name: &str,
        grid: Grid,
        arguments: &[&[u8]],
    ) -> Result<()> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        let given = [pointers.as_mut_ptr(), ptr::null_mut()];
        // SAFETY: the caller's promise is passed on.
        unsafe { program.launch_on(self.stream, &c_string(name)?, grid, given) }
    }

    /// The same for a kernel whose blocks wait for each other or for other PEs', where `pes` PEs of
    /// this process share the GPU. It refuses a grid that could not be resident all at once, and
    /// names [the largest that could](Program::resident_blocks).
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_resident(
        &self,
        program: &Program,
        name: &str,
        grid: Grid,
        pes: usize,
        arguments: &[&[u8]],
    ) -> Result<()> {
        grid.check_resident(program.resident_blocks(name, grid, pes)?)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch_grid(program, name, grid, arguments) }
    }

    /// Waits for all that is queued.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.cuda.enter()?;
        // SAFETY: the stream is ours.
        unsafe { driver!(cuStreamSynchronize(self.stream)) }
    }

    /// Its `CUstream`, which is also its `cudaStream_t`, until it is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        self.stream.cast()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        // SAFETY: the stream is ours.
        self.cuda.tidy(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}
