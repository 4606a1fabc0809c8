//! Compiling, loading and running kernels, for programs that use no other GPU library.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use farput_core::Result;

use super::{Arguments, Driver, Gpu, Raw, Stream, c_string};
use crate::{CompileError, Grid, Kernels, locked};

/// Kernels that are loaded on a GPU.
#[derive(Debug)]
pub struct Program<D: Driver> {
    gpu: Arc<Gpu<D>>,
    pub(crate) module: Raw,
    /// Whether another library loaded it, and will unload it.
    is_borrowed: bool,
    /// Whether it was compiled by a safe call, so that nobody has vouched for what its kernels do.
    is_from_source: bool,
    /// The kernels that have been looked up.
    kernels: Mutex<HashMap<CString, Raw>>,
    /// The stream of [`run`](Self::run).
    stream: OnceLock<Result<Stream<D>>>,
}

impl<D: Driver> Gpu<D> {
    /// Compiles C++17 source, which may include `farput/device.hpp`, for this GPU, and loads it.
    /// The result is kept on disk, so that the next start need not compile it again.
    pub fn compile(
        self: &Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Program<D>, CompileError> {
        let image = self.with(|driver| Ok(driver.compile(source, options)))??;
        if image.is_empty() {
            return Err(CompileError::Rejected("these options give no machine code".into()));
        }
        // SAFETY: the vendor's compiler made the image.
        unsafe { self.load_compiled(&image) }
    }

    /// Loads an image that was compiled from source given to a safe call.
    ///
    /// # Safety
    ///
    /// The image is whole.
    pub(crate) unsafe fn load_compiled(
        self: &Arc<Self>,
        image: &[u8],
    ) -> Result<Program<D>, CompileError> {
        // SAFETY: the caller vouches for the image.
        let loaded = unsafe { self.load(image) };
        let mut program = loaded.map_err(|error| CompileError::Rejected(error.to_string()))?;
        program.is_from_source = true;
        Ok(program)
    }

    /// Loads a cubin or fatbin, or the output of `hipcc --genco`.
    ///
    /// # Safety
    ///
    /// The image is whole: the driver trusts its headers. If it has names that begin with
    /// `farput_nvshmem_`, they are those of `farput/nvshmem.cuh`, whose kernel farput may run.
    pub unsafe fn load(self: &Arc<Self>, image: &[u8]) -> Result<Program<D>> {
        // SAFETY: the caller vouches for the image.
        let module = self.with(|driver| unsafe { driver.load(image) })?;
        Ok(Program::new(self, module, false))
    }
}

impl<D: Driver> Program<D> {
    pub(crate) fn new(gpu: &Arc<Gpu<D>>, module: Raw, is_borrowed: bool) -> Self {
        let (kernels, stream) = Default::default();
        Self { gpu: gpu.clone(), module, is_borrowed, is_from_source: false, kernels, stream }
    }

    /// Whether [`Gpu::compile`] has made it.
    pub fn is_from_source(&self) -> bool {
        self.is_from_source
    }

    /// The GPU that it is loaded on.
    pub fn gpu(&self) -> &Arc<Gpu<D>> {
        &self.gpu
    }

    /// Loads a kernel's code, and makes room for its threads' stacks. The driver otherwise does both
    /// at the first launch, and may then wait for running kernels: PEs that share a process call
    /// this before any of them launches.
    pub fn prepare(&self, name: &str) -> Result<()> {
        self.load_now(&c_string(name)?)
    }

    /// Runs a kernel to its end, on a grid of blocks and of threads in each.
    ///
    /// # Safety
    ///
    /// `arguments` are the kernel's, laid out as the fields of a C structure.
    pub unsafe fn run(&self, kernel: &CStr, grid: (u32, u32), arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_grid(kernel, Grid::new(grid.0, grid.1), arguments) }
    }

    /// Like `run`, on a [`Grid`], which may have three dimensions and dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub unsafe fn run_grid(&self, kernel: &CStr, grid: Grid, arguments: &[u64]) -> Result<()> {
        let stream = self.stream.get_or_init(|| self.gpu.stream()).as_ref().map_err(|&e| e)?;
        // SAFETY: the caller vouches for the arguments, and the kernel ends within this call.
        unsafe { self.enqueue(stream.as_raw(), kernel, grid, arguments) }?;
        stream.synchronize()
    }

    /// Like `run_grid`, for a kernel whose blocks wait for each other or for other PEs' blocks.
    /// `pes` PEs share the GPU. It refuses a grid that could not be resident all at once, and the
    /// error names the largest that could.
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
        grid.check_resident(self.most_resident(kernel, grid, pes)?)?;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_grid(kernel, grid, arguments) }
    }

    /// How many blocks of `grid`'s shape each of `pes` PEs can keep resident on this GPU.
    pub(crate) fn most_resident(&self, name: &CStr, grid: Grid, pes: usize) -> Result<u64> {
        let kernel = self.kernel(name)?;
        grid.resident_blocks(pes, self.gpu.multiprocessors()?, |threads| {
            // SAFETY: the kernel is loaded.
            self.gpu.with(|driver| unsafe { driver.occupancy(kernel, threads, grid.shared_bytes) })
        })
    }

    /// # Safety
    ///
    /// The stream is this GPU's, and the kernel is sound with the arguments until it ends.
    pub(super) unsafe fn launch(
        &self,
        stream: Raw,
        name: &CStr,
        grid: Grid,
        arguments: Arguments<'_>,
    ) -> Result<()> {
        let kernel = self.kernel(name)?;
        // SAFETY: the kernel is loaded, and the caller vouches for the rest.
        self.gpu.with(|driver| unsafe { driver.launch(stream, kernel, grid, arguments) })
    }

    fn kernel(&self, name: &CStr) -> Result<Raw> {
        if let Some(&kernel) = locked(&self.kernels).get(name) {
            return Ok(kernel);
        }
        // SAFETY: the module is loaded.
        let kernel = self.gpu.with(|driver| unsafe { driver.kernel(self.module, name) })?;
        locked(&self.kernels).insert(name.into(), kernel);
        Ok(kernel)
    }
}

impl<D: Driver> Kernels for Program<D> {
    unsafe fn complete(&self, name: &CStr, grid: Grid, arguments: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_grid(name, grid, arguments) }
    }

    fn load_now(&self, name: &CStr) -> Result<()> {
        let kernel = self.kernel(name)?;
        // SAFETY: the kernel is loaded.
        self.gpu.with(|driver| unsafe { driver.prepare(kernel) })
    }

    unsafe fn enqueue(
        &self,
        stream: *mut c_void,
        name: &CStr,
        grid: Grid,
        arguments: &[u64],
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(Raw(stream), name, grid, Arguments::Packed(arguments)) }
    }
}

impl<D: Driver> Drop for Program<D> {
    fn drop(&mut self) {
        if !self.is_borrowed {
            let module = self.module;
            // SAFETY: the module is ours, and its kernels have ended.
            self.gpu.release(move |driver| unsafe { driver.unload(module) });
        }
    }
}
