//! CUDA as a [`Platform`].

use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use farput_core::{Error, Region, Result};

use super::atomic::AtomicKernel;
use super::{Cuda, check, driver};
use crate::vendor::{self, NO_PEER_ACCESS, returned};
use crate::{AtomicUnit, CompileError, Exported, Kernels, Platform, sharers};

/// Reachable from every context, and mapped into the GPU. The flags are alike for allocating and
/// for registering.
const PORTABLE_AND_MAPPED: u32 = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;

impl Cuda {
    /// Queues `work` on our own stream, and waits for it.
    fn complete(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _current = self.enter()?;
        work()?;
        // SAFETY: the stream is ours.
        unsafe { driver!(cuStreamSynchronize(self.stream)) }
    }

    /// # Safety
    ///
    /// `host` is pinned or registered, and a context is current.
    unsafe fn device_address(host: NonNull<u8>) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        returned(|address| unsafe {
            driver!(cuMemHostGetDevicePointer_v2(address, host.as_ptr().cast(), 0))
        })
    }

    /// # Safety
    ///
    /// As for [`Platform::register`].
    unsafe fn register_as(&self, host: NonNull<u8>, len: usize, kind: u32) -> Result<u64> {
        let (_current, flags) = (self.enter()?, PORTABLE_AND_MAPPED | kind);
        // SAFETY: the caller keeps the pages mapped.
        unsafe {
            let register = || driver!(cuMemHostRegister_v2(host.as_ptr().cast(), len, flags));
            self.registered.enter(host, register)?;
            Self::device_address(host).inspect_err(|_| self.unregister(host))
        }
    }

    /// Lets this GPU reach the memory of another GPU in this process.
    fn enable_peer(&self, ordinal: usize) -> Result<()> {
        let (peer, _current) = (Cuda::new(ordinal)?, self.enter()?);
        // SAFETY: both contexts are retained.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.context, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Err(NO_PEER_ACCESS),
            result => check("cuCtxEnablePeerAccess", result),
        }
    }
}

// SAFETY: each method is the driver's call of that meaning, and CUDA aligns allocations to 256 bytes.
unsafe impl Platform for Cuda {
    fn allocate_pinned(&self, len: usize) -> Result<Region> {
        let _current = self.enter()?;
        // SAFETY: a context is current, and the memory is pinned by the first call.
        unsafe {
            let host = returned(|host| driver!(cuMemHostAlloc(host, len, PORTABLE_AND_MAPPED)))?;
            let host = NonNull::new(host.cast())
                .ok_or(Error::Invalid { rule: "pinned memory cannot be empty" })?;
            let mut region = Region::on_host(host, len);
            region.device =
                Some(Self::device_address(host).inspect_err(|_| self.free_pinned(region))?);
            Ok(region)
        }
    }

    unsafe fn free_pinned(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        region
            .host
            .inspect(|host| self.tidy(|| unsafe { sys::cuMemFreeHost(host.as_ptr().cast()) }));
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let _current = self.enter()?;
        // SAFETY: a context is current, and only the new memory is cleared or freed.
        unsafe {
            let address = returned(|address| driver!(cuMemAlloc_v2(address, len)))?;
            let cleared = self.complete(|| driver!(cuMemsetD8Async(address, 0, len, self.stream)));
            cleared.map(|()| address).inspect_err(|_| self.free_device(address, len))
        }
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        if vendor::leave(address, len) {
            // SAFETY: the caller's promise is passed on.
            self.tidy(|| unsafe { sys::cuMemFree_v2(address) });
        }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, 0) }
    }

    /// Not run on hardware.
    unsafe fn register_io(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, sys::CU_MEMHOSTREGISTER_IOMEMORY) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) {
        // SAFETY: the caller's promise is passed on.
        let unregister = || unsafe { sys::cuMemHostUnregister(host.as_ptr().cast()) };
        self.registered.leave(host, || self.tidy(unregister));
    }

    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe {
            driver!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), len, self.stream))
        })
    }

    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe {
            driver!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from, len, self.stream))
        })
    }

    unsafe fn copy_between(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe { driver!(cuMemcpyDtoDAsync_v2(to, from, len, self.stream)) })
    }

    fn atomic_unit(self: Arc<Self>) -> Result<Box<dyn AtomicUnit>> {
        Ok(Box::new(AtomicKernel::load(&self)?))
    }

    fn kernels(
        self: Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Box<dyn Kernels>, CompileError> {
        Ok(Box::new(self.compile(source, options)?))
    }

    fn export(&self, address: u64) -> Result<Exported> {
        let _current = self.enter()?;
        // SAFETY: the driver checks the address.
        let handle = returned(|handle| unsafe { driver!(cuIpcGetMemHandle(handle, address)) })?;
        sharers::offer(address);
        Ok(Exported::new(self.ordinal, address, bytemuck::must_cast(handle.reserved)))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        if exported.is_ours() {
            if exported.gpu != self.ordinal as u64 {
                self.enable_peer(exported.gpu as usize)?;
            }
            return sharers::join(exported.address);
        }
        let _current = self.enter()?;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::must_cast(exported.handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle.
        returned(|address| unsafe { driver!(cuIpcOpenMemHandle_v2(address, handle, flags)) })
    }

    unsafe fn close(&self, exported: &Exported, address: u64) {
        if exported.is_ours() {
            // SAFETY: it is freed only once no PE uses it.
            unsafe { self.free_device(address, 0) };
        } else {
            // SAFETY: the caller's promise is passed on.
            self.tidy(|| unsafe { sys::cuIpcCloseMemHandle(address) });
        }
    }
}
