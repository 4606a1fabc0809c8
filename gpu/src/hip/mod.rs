//! AMD GPUs, through the HIP runtime. Not run on hardware.

mod atomic;
mod compile;
mod memory;
mod module;

use std::ptr::{self, NonNull};
use std::sync::Arc;

use farput_core::{Error, Result};
use hip_sys::hiprt::{self as sys, hipDeviceAttribute_t, hipError_t, hipStream_t};
pub use module::Module;

use crate::vendor::{Nesting, check_ordinal, returned, written};

/// Calls the runtime, and names the call in the error.
macro_rules! runtime {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::hip::check(stringify!($call), hip_sys::hiprt::$call($($argument),*))
    };
}
use runtime;

fn check(what: &'static str, result: hipError_t) -> Result<()> {
    match result {
        hipError_t::hipSuccess => Ok(()),
        code => Err(Error::System { what, source_name: "HIP", code: code as i32 }),
    }
}

/// One AMD GPU. All the memory that it allocates is fine-grained, so the CPU and other GPUs see a
/// running kernel's writes, and it theirs.
#[derive(Debug)]
pub struct Hip {
    ordinal: i32,
    /// For our own copies, which must not wait for the application's kernels.
    stream: hipStream_t,
    /// The register that flushes the host data path's cache, if this GPU has one.
    hdp_flush: Option<NonNull<u32>>,
    registered: Nesting,
}

// SAFETY: the runtime's handles, and the register, may be used from any thread.
unsafe impl Send for Hip {}
// SAFETY: the runtime is thread-safe.
unsafe impl Sync for Hip {}

/// Keeps a GPU current on this thread, and then restores the one with this number.
struct Current(i32);

impl Current {
    fn set(ordinal: i32) -> Result<Self> {
        // SAFETY: the pointer is valid, and the runtime checks the number.
        unsafe {
            let before = returned(|before| runtime!(hipGetDevice(before)))?;
            runtime!(hipSetDevice(ordinal)).map(|()| Self(before))
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the number is one that the runtime gave.
        let _ = unsafe { runtime!(hipSetDevice(self.0)) };
    }
}

impl Hip {
    /// How many GPUs there are, or why none can be used.
    pub fn count() -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is valid. The first call starts the runtime.
        match unsafe { sys::hipGetDeviceCount(&mut count) } {
            // A runtime that cannot start for want of a driver gives the second.
            hipError_t::hipErrorNoDevice | hipError_t::hipErrorInvalidDevice => {
                Err(Error::Unsupported {
                    what: "HIP on this machine",
                    remedy: "no AMD GPU was found; see access to /dev/kfd, and HIP_VISIBLE_DEVICES",
                })
            }
            result => check("hipGetDeviceCount", result).map(|()| count as usize),
        }
    }

    /// Opens the GPU with this number.
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        check_ordinal(ordinal, Self::count()?, "lower FARPUT_GPU, or see HIP_VISIBLE_DEVICES")?;
        let (ordinal, mut register) = (ordinal as i32, ptr::null_mut::<u32>());
        let attribute = hipDeviceAttribute_t::hipDeviceAttributeHdpMemFlushCntl;
        // SAFETY: for this attribute the runtime writes a whole pointer, not an `int`.
        unsafe { runtime!(hipDeviceGetAttribute((&raw mut register).cast(), attribute, ordinal)) }?;
        let (stream, hdp_flush) = (new_stream(ordinal)?, NonNull::new(register));
        Ok(Arc::new(Self { ordinal, stream, hdp_flush, registered: Nesting::default() }))
    }

    /// Its number.
    pub fn ordinal(&self) -> usize {
        self.ordinal as usize
    }

    /// Its name, such as "AMD Instinct MI250X".
    pub fn name(&self) -> Result<String> {
        // SAFETY: the buffer is as long as is said, and a device's handle is its number.
        written(|name, len| unsafe { runtime!(hipDeviceGetName(name, len, self.ordinal)) })
    }

    /// How many compute units it has.
    pub fn multiprocessors(&self) -> Result<u32> {
        let what = hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount;
        // SAFETY: the pointer is valid.
        returned(|count| unsafe { runtime!(hipDeviceGetAttribute(count, what, self.ordinal)) })
            .map(i32::unsigned_abs)
    }

    fn enter(&self) -> Result<Current> {
        Current::set(self.ordinal)
    }
}

/// A stream that does not wait for the default one.
fn new_stream(ordinal: i32) -> Result<hipStream_t> {
    let _current = Current::set(ordinal)?;
    // SAFETY: the pointer is valid.
    returned(|stream| unsafe {
        runtime!(hipStreamCreateWithFlags(stream, sys::hipStreamNonBlocking))
    })
}

impl Drop for Hip {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. Nothing can be done about an error.
        let _ = unsafe { runtime!(hipStreamDestroy(self.stream)) };
    }
}
