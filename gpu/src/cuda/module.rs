//! Access to a loaded module's internals, to serve kernels that were built against another library.

use std::ffi::c_void;
use std::sync::Arc;

use farput_core::Result;

use super::{Cuda, Program, sys};
use crate::driver::{Raw, c_string, returned, unless_code};

impl Cuda {
    /// The number of the GPU whose context is current on this thread, as after `cudaSetDevice`.
    pub fn current() -> Option<usize> {
        // SAFETY: the pointer is valid. Before the driver has started, the call only fails.
        returned(|device| unsafe { sys::cuCtxGetDevice(device) }).ok().map(|device| device as usize)
    }

    /// A module that the program has loaded. Dropping the result does not unload it.
    ///
    /// # Safety
    ///
    /// `module` is a `CUmodule` of this GPU's primary context, which outlives the result.
    pub unsafe fn program_of_module(self: &Arc<Self>, module: *mut c_void) -> Program {
        Program::new(self, Raw(module), true)
    }

    /// This GPU's module of a library that the program has loaded. Dropping it does not unload it.
    ///
    /// # Safety
    ///
    /// `library` is a `CUlibrary` that outlives the result.
    pub unsafe fn program_of_library(self: &Arc<Self>, library: *mut c_void) -> Result<Program> {
        // SAFETY: the caller vouches for the library.
        let find = |module| unsafe { sys::cuLibraryGetModule(module, Raw(library)) };
        Ok(Program::new(self, self.with(|_| returned(find))?, true))
    }

    /// The module that holds `kernel`. Dropping it does not unload it.
    ///
    /// # Safety
    ///
    /// `kernel` is a `CUfunction` of this GPU's primary context, which outlives the result.
    pub unsafe fn program_of(self: &Arc<Self>, kernel: *mut c_void) -> Result<Program> {
        // SAFETY: the caller vouches for the kernel.
        let find = |module| unsafe { sys::cuFuncGetModule(module, Raw(kernel)) };
        Ok(Program::new(self, self.with(|_| returned(find))?, true))
    }
}

impl Program {
    /// The address and size of its `__device__` or `__constant__` variable `name`, if it has one.
    pub fn variable(&self, name: &str) -> Result<Option<(u64, usize)>> {
        let (name, mut address, mut len) = (c_string(name)?, 0, 0);
        // SAFETY: the module is loaded, and the pointers are valid.
        let found = self.gpu().with(|_| unsafe {
            sys::cuModuleGetGlobal_v2(&mut address, &mut len, self.module, name.as_ptr())
        });
        Ok(unless_code(found, sys::ERROR_NOT_FOUND)?.then_some((address, len)))
    }
}
