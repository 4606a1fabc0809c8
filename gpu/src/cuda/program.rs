//! Compiling and loading kernels, for programs that use no other GPU library.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUfunction, CUfunction_attribute, CUlimit, CUmodule,
};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use farput_core::Result;

use super::{Cuda, driver};
use crate::vendor::{c_string, may_free, returned};
use crate::{CompileError, HEADERS};

/// Kernels that are loaded on a GPU.
#[derive(Debug)]
pub struct Program {
    pub(super) cuda: Arc<Cuda>,
    pub(super) module: CUmodule,
    /// Whether another library loaded it, and will unload it.
    pub(super) borrowed: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Program {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Program {}

/// NVRTC matches an include by the exact text between its quotes, so each header is offered under
/// every path by which another may name it.
fn offered_headers() -> Result<Vec<(CString, CString)>> {
    let mut offered = Vec::new();
    for (path, text) in HEADERS {
        let below = path.trim_start_matches("farput/");
        let sibling = below.strip_prefix("detail/").map_or(format!("../{below}"), str::to_owned);
        for name in [path, below, &sibling] {
            // A guard by name, since `#pragma once` would take the aliases for different files.
            let guard = path.replace(['/', '.'], "_");
            offered.push((
                c_string(name)?,
                c_string(&format!("#ifndef {guard}\n#define {guard}\n#line 1\n{text}\n#endif\n"))?,
            ));
        }
    }
    Ok(offered)
}

impl Cuda {
    /// Whether NVRTC is installed, so that [`compile`](Self::compile) can work.
    pub fn has_compiler() -> bool {
        // SAFETY: loading NVRTC runs only its own initialisers.
        unsafe { nvrtc_sys::is_culib_present() }
    }

    /// Compiles C++17 source, which may include `farput/device.hpp`, to machine code for GPUs of a
    /// compute capability such as 90. It needs NVRTC, but no GPU.
    pub fn compile_for(
        capability: u32,
        source: &str,
        options: &[&str],
    ) -> Result<Vec<u8>, CompileError> {
        if !Self::has_compiler() {
            return Err(CompileError::NoCompiler);
        }
        let (source, headers) = (c_string(source)?, offered_headers()?);
        let (names, texts): (Vec<*const c_char>, Vec<*const c_char>) =
            headers.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let architecture = format!("--gpu-architecture=sm_{capability}");
        let options = [&["--std=c++17", &architecture], options].concat();
        let failed = |error: nvrtc::NvrtcError| CompileError::Rejected(error.to_string());
        // SAFETY: NVRTC is there, the strings outlive the program, and the buffer has the size that
        // NVRTC gave.
        unsafe {
            let mut program = ptr::null_mut();
            nvrtc_sys::nvrtcCreateProgram(
                &mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                names.len() as i32,
                texts.as_ptr(),
                names.as_ptr(),
            )
            .result()
            .map_err(failed)?;
            let image = match nvrtc::compile_program(program, &options) {
                Ok(()) => (|| {
                    let mut len = 0;
                    nvrtc_sys::nvrtcGetCUBINSize(program, &mut len).result()?;
                    let mut image = vec![0_u8; len];
                    nvrtc_sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast())
                        .result()
                        .map(|()| image)
                })()
                .map_err(failed),
                Err(_) => Err(nvrtc::get_program_log(program)
                    .map_or_else(failed, |log| CompileError::from_log(bytemuck::cast_slice(&log)))),
            };
            nvrtc::destroy_program(program).map_err(failed).and(image)
        }
    }

    /// Compiles source for this GPU, as [`compile_for`](Self::compile_for) does, and loads it.
    pub fn compile(
        self: &Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Program, CompileError> {
        let major =
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor =
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let image = Self::compile_for(10 * major + minor, source, options)?;
        if image.is_empty() {
            return Err(CompileError::Rejected("these options give no machine code".into()));
        }
        // SAFETY: NVRTC made the image.
        Ok(unsafe { self.load(&image) }?)
    }

    /// Loads a cubin or fatbin.
    ///
    /// # Safety
    ///
    /// The image is whole: the driver trusts its headers.
    pub unsafe fn load(self: &Arc<Self>, image: &[u8]) -> Result<Program> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the image.
        let module =
            returned(|module| unsafe { driver!(cuModuleLoadData(module, image.as_ptr().cast())) })?;
        Ok(Program { cuda: self.clone(), module, borrowed: false })
    }
}

impl Program {
    /// The GPU that it is loaded on.
    pub fn gpu(&self) -> &Arc<Cuda> {
        &self.cuda
    }

    /// Loads a kernel's code, and makes room for its threads' stacks. CUDA otherwise does both at the
    /// first launch, and may then wait for running kernels: PEs that share a process call this
    /// before any of them launches.
    pub fn prepare(&self, name: &str) -> Result<()> {
        self.make_ready(&c_string(name)?)
    }

    pub(super) fn make_ready(&self, name: &CStr) -> Result<()> {
        /// Keeps one thread from lowering the limit that another has just raised.
        static RAISING: Mutex<()> = Mutex::new(());
        let (kernel, _current) = (self.kernel(name)?, self.cuda.enter()?);
        let (stack, _alone) = (CUlimit::CU_LIMIT_STACK_SIZE, RAISING.lock());
        let frame = CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
        // SAFETY: the kernel is loaded, and a context is current.
        unsafe {
            let need = returned(|need| driver!(cuFuncGetAttribute(need, frame, kernel)))? as usize;
            let room = returned(|room| driver!(cuCtxGetLimit(room, stack)))?;
            if need > room { driver!(cuCtxSetLimit(stack, need)) } else { Ok(()) }
        }
    }

    pub(super) fn kernel(&self, name: &CStr) -> Result<CUfunction> {
        let _current = self.cuda.enter()?;
        // SAFETY: the module is loaded.
        returned(|kernel| unsafe {
            driver!(cuModuleGetFunction(kernel, self.module, name.as_ptr()))
        })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if !self.borrowed && may_free() {
            // SAFETY: the module is ours.
            self.cuda.tidy(|| unsafe { sys::cuModuleUnload(self.module) });
        }
    }
}
