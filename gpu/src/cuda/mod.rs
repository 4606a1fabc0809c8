//! NVIDIA GPUs, through the driver API. Nothing is loaded before it is asked for.

mod atomic;
mod launch;
mod memory;
mod module;
mod program;
mod rdma;

use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUresult, CUstream};
use farput_core::{Error, Result};
pub use launch::Stream;
pub use program::Program;

pub use crate::CompileError;
use crate::vendor::{Nesting, check_ordinal, returned, written};

/// Calls the driver, and names the call in the error.
macro_rules! driver {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
use driver;

fn check(what: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        code => Err(Error::System { what, source_name: "CUDA", code: code as i32 }),
    }
}

/// One NVIDIA GPU. It uses the GPU's primary context, so its memory and kernels mix freely with
/// those of the CUDA runtime and of other libraries.
#[derive(Debug)]
pub struct Cuda {
    ordinal: usize,
    device: CUdevice,
    context: CUcontext,
    /// For our own copies, which must not wait for the application's kernels.
    stream: CUstream,
    registered: Nesting,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Cuda {}
// SAFETY: the driver is thread-safe.
unsafe impl Sync for Cuda {}

/// Keeps a context current on this thread, and then restores the one before it.
struct Current;

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it pops the context that `enter` pushed.
        let _ = returned(|popped| unsafe { driver!(cuCtxPopCurrent_v2(popped)) });
    }
}

impl Cuda {
    /// How many GPUs there are, or why none can be used.
    pub fn count() -> Result<usize> {
        // SAFETY: loading NVIDIA's driver runs only its own initialisers.
        if unsafe { libloading::Library::new("libcuda.so.1") }.is_err() {
            return Err(Error::Unsupported {
                what: "CUDA on this machine",
                remedy: "NVIDIA's driver, libcuda.so.1, was not found",
            });
        }
        // SAFETY: the driver is there, and the pointer is valid.
        unsafe {
            driver!(cuInit(0))?;
            returned(|count| driver!(cuDeviceGetCount(count))).map(|count| count as usize)
        }
    }

    /// Opens the GPU with this number.
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        check_ordinal(ordinal, Self::count()?, "lower FARPUT_GPU, or see CUDA_VISIBLE_DEVICES")?;
        // SAFETY: the driver is initialised, and each handle comes from the call before.
        unsafe {
            let device = returned(|device| driver!(cuDeviceGet(device, ordinal as i32)))?;
            let context = returned(|context| driver!(cuDevicePrimaryCtxRetain(context, device)))?;
            let mut cuda = Self {
                ordinal,
                device,
                context,
                stream: std::ptr::null_mut(),
                registered: Nesting::default(),
            };
            cuda.stream = cuda.new_stream()?;
            Ok(Arc::new(cuda))
        }
    }

    /// Its number.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its name, such as "NVIDIA H100 80GB HBM3".
    pub fn name(&self) -> Result<String> {
        // SAFETY: the buffer is as long as is said.
        written(|name, len| unsafe { driver!(cuDeviceGetName(name, len, self.device)) })
    }

    /// Its place on the bus, such as "0000:3b:00.0".
    pub fn pci_address(&self) -> Result<String> {
        let [domain, bus, device] = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ]
        .map(|part| self.attribute(part));
        Ok(format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, device?))
    }

    /// How many multiprocessors it has.
    pub fn multiprocessors(&self) -> Result<u32> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        // SAFETY: the device is valid.
        returned(|value| unsafe { driver!(cuDeviceGetAttribute(value, attribute, self.device)) })
            .map(|value| value as u32)
    }

    fn enter(&self) -> Result<Current> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { driver!(cuCtxPushCurrent_v2(self.context)) }.map(|()| Current)
    }

    /// Makes a call whose error would only mean that the context has gone, and all that it held.
    fn tidy(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.enter().map(|_current| call());
    }

    /// A stream that does not wait for the default one.
    fn new_stream(&self) -> Result<CUstream> {
        let _current = self.enter()?;
        // SAFETY: a context is current.
        returned(|stream| unsafe {
            driver!(cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // SAFETY: the stream and the hold on the context are ours. Nothing can be done about errors.
        unsafe {
            if !self.stream.is_null() {
                self.tidy(|| sys::cuStreamDestroy_v2(self.stream));
            }
            let _ = driver!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}
