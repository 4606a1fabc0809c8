//! Reaching into loaded code, for serving kernels that were built against another library. It is for
//! farput's own crates, and not a promised interface.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use farput_core::Result;

use super::{Cuda, Program, check, driver};
use crate::vendor::{c_string, returned};

#[doc(hidden)]
impl Cuda {
    /// The module that holds `kernel`. Dropping it does not unload it.
    ///
    /// # Safety
    ///
    /// `kernel` is a `CUfunction` of this GPU's primary context, which outlives the result.
    pub unsafe fn program_of(self: &Arc<Self>, kernel: *mut c_void) -> Result<Program> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the kernel.
        let module = returned(|module| unsafe { driver!(cuFuncGetModule(module, kernel.cast())) })?;
        Ok(Program { cuda: self.clone(), module, borrowed: true })
    }

    /// Whether all that was queued on `stream` has ended. It does not wait.
    ///
    /// # Safety
    ///
    /// `stream` is a `CUstream` of this GPU's primary context, or null for the default one.
    pub unsafe fn has_ended(&self, stream: *mut c_void) -> Result<bool> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the stream.
        match unsafe { sys::cuStreamQuery(stream.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("a kernel", result).map(|()| true),
        }
    }
}

#[doc(hidden)]
impl Program {
    /// The address and size of its `__device__` or `__constant__` variable `name`, if it has one.
    pub fn variable(&self, name: &str) -> Result<Option<(u64, usize)>> {
        let (name, _current) = (c_string(name)?, self.cuda.enter()?);
        let (mut address, mut len) = (0, 0);
        // SAFETY: the module is loaded, and the pointers are valid.
        match unsafe {
            sys::cuModuleGetGlobal_v2(&mut address, &mut len, self.module, name.as_ptr())
        } {
            CUresult::CUDA_ERROR_NOT_FOUND => Ok(None),
            result => check("cuModuleGetGlobal", result).map(|()| Some((address, len))),
        }
    }
}
