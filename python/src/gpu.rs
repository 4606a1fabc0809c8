//! What the module needs of a PE's GPU, whichever vendor's it is.
#![cfg_attr(not(any(feature = "cuda", feature = "hip")), expect(unused, reason = "no vendor"))]

use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farput::{Awaited, Error, Result};

use crate::blocking::{Detached, is_interrupted};
use crate::dlpack;

/// A PE's GPU, or the CPU platform that stands in for one.
#[derive(Debug)]
pub(crate) struct Gpu {
    /// Where DLPack says that its memory is.
    pub device: dlpack::Device,
    streams: Detached<Option<Box<dyn Streams>>>,
}

trait Streams: Send + Sync + Debug {
    /// A stream on which nothing runs but waits for other libraries' streams.
    fn own(&self) -> Result<*mut c_void>;

    /// # Safety
    ///
    /// `stream` is one of this GPU's.
    unsafe fn has_ended(&self, stream: *mut c_void) -> Result<bool>;
}

/// Implements [`Streams`] for a vendor, and returns from the caller if the job's GPU is that vendor's.
macro_rules! try_vendor {
    ($job:ident.$open:ident(), $gpu:ident, $kind:expr) => {{
        use farput::gpu::$open::{Stream, $gpu};

        #[derive(Debug)]
        struct Vendor(Arc<$gpu>, OnceLock<Result<Stream>>);

        impl Streams for Vendor {
            fn own(&self) -> Result<*mut c_void> {
                self.1.get_or_init(|| self.0.stream()).as_ref().map(Stream::as_raw).map_err(|e| *e)
            }

            unsafe fn has_ended(&self, stream: *mut c_void) -> Result<bool> {
                // SAFETY: the caller's promise is passed on.
                unsafe { self.0.has_ended(stream) }
            }
        }

        let platform = $job.gpu()?;
        if let Ok(gpu) = $job.$open()
            && std::ptr::addr_eq(Arc::as_ptr(&gpu), Arc::as_ptr(&platform))
        {
            let device = dlpack::Device { kind: $kind, id: gpu.ordinal() as i32 };
            let streams: Box<dyn Streams> = Box::new(Vendor(gpu, OnceLock::new()));
            return Ok(Self { device, streams: Detached::new(Some(streams)) });
        }
    }};
}

impl Gpu {
    pub fn of(job: &farput::Job) -> Result<Self> {
        #[cfg(feature = "cuda")]
        try_vendor!(job.cuda(), Cuda, dlpack::Device::CUDA);
        #[cfg(feature = "hip")]
        try_vendor!(job.hip(), Hip, dlpack::Device::ROCM);
        job.gpu().map(|_| Self { device: dlpack::Device::CPU, streams: Detached::new(None) })
    }

    /// Its number, unless it is the CPU platform.
    pub fn ordinal(&self) -> Option<usize> {
        self.device.is_gpu().then_some(self.device.id as usize)
    }

    /// A stream that a host call has other libraries order after their work, and then waits for.
    pub fn own_stream(&self) -> Result<Option<usize>> {
        self.streams.as_ref().map(|streams| Ok(streams.own()?.expose_provenance())).transpose()
    }

    /// Waits for all that is queued on `stream`. It polls, since Ctrl-C would not end the driver's wait.
    ///
    /// # Safety
    ///
    /// `stream` is one of this GPU's.
    pub unsafe fn synchronize(&self, stream: usize) -> Result<()> {
        let (Some(streams), began) = (&*self.streams, Instant::now()) else { return Ok(()) };
        // SAFETY: the caller's promise is passed on.
        while !unsafe { streams.has_ended(std::ptr::with_exposed_provenance_mut(stream)) }? {
            let after = began.elapsed();
            if is_interrupted() {
                return Err(Error::Timeout { awaited: Awaited::Kernel, after });
            } else if after < Duration::from_millis(1) {
                std::thread::yield_now();
            } else {
                std::thread::sleep((after / 16).min(Duration::from_millis(1)));
            }
        }
        Ok(())
    }
}
