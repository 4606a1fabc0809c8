//! Running kernels, for programs that use no other GPU library.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use farput_core::Result;
use hip_sys::hiprt::{hipModule_t, hipStream_t};

use super::{Hip, new_stream, runtime};

/// The kernels of one code object, with a stream to run them on.
#[derive(Debug)]
pub struct Module {
    module: hipModule_t,
    stream: hipStream_t,
    gpu: Arc<Hip>,
}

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
        let (_current, mut function) = (self.gpu.enter()?, ptr::null_mut());
        let (mut size, tag) = (size_of_val(arguments), ptr::without_provenance_mut::<c_void>);
        // HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE and HIP_LAUNCH_PARAM_END.
        let mut extra =
            [tag(1), arguments.as_ptr().cast_mut().cast(), tag(2), (&raw mut size).cast(), tag(3)];
        let (none, extra, stream) = (ptr::null_mut(), extra.as_mut_ptr(), self.stream);
        // SAFETY: the caller vouches for the arguments, and the kernel ends within this call.
        unsafe {
            runtime!(hipModuleGetFunction(&mut function, self.module, kernel.as_ptr()))?;
            runtime!(hipModuleLaunchKernel(
                function, grid.0, 1, 1, grid.1, 1, 1, 0, stream, none, extra
            ))?;
            runtime!(hipStreamSynchronize(stream))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: both are ours, and no kernel is running. Nothing can be done about errors.
        unsafe {
            let _ = runtime!(hipStreamDestroy(self.stream));
            if !self.module.is_null() {
                let _ = runtime!(hipModuleUnload(self.module));
            }
        }
    }
}
