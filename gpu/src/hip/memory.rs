//! HIP as a [`Platform`].

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use farput_core::{Error, Region, Result};
use hip_sys::hiprt::{self as sys, hipError_t, hipMemcpyKind};

use super::atomic::AtomicKernel;
use super::{Hip, check, runtime};
use crate::vendor::{self, NO_PEER_ACCESS, returned};
use crate::{AtomicUnit, CompileError, Exported, Kernels, Platform, sharers};

/// `hipIpcMemLazyEnablePeerAccess` in newer and in older runtimes. Each refuses the other's value.
const LAZY_PEER_ACCESS: [u32; 2] = [1, 0];

fn pointer(address: u64) -> *mut c_void {
    ptr::without_provenance_mut(address as usize)
}

impl Hip {
    /// Makes a call with this GPU current, and returns the pointer that it writes.
    fn obtain(&self, call: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<NonNull<u8>> {
        let (_current, given) = (self.enter()?, returned(call)?);
        NonNull::new(given.cast()).ok_or(Error::Invalid { rule: "GPU memory cannot be empty" })
    }

    /// The same for a device's address.
    fn obtain_address(&self, call: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<u64> {
        self.obtain(call).map(|address| address.addr().get() as u64)
    }

    /// # Safety
    ///
    /// `host` is pinned or registered.
    unsafe fn device_address(&self, host: NonNull<u8>) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        self.obtain_address(|address| unsafe {
            runtime!(hipHostGetDevicePointer(address, host.as_ptr().cast(), 0))
        })
    }

    /// # Safety
    ///
    /// As for [`Platform::register`].
    unsafe fn register_as(&self, host: NonNull<u8>, len: usize, kind: u32) -> Result<u64> {
        // Registered memory is fine-grained unless hipExtHostRegisterCoarseGrained is given.
        let (_current, flags) =
            (self.enter()?, sys::hipHostRegisterPortable | sys::hipHostRegisterMapped | kind);
        // SAFETY: the caller keeps the pages mapped.
        unsafe {
            let register = || runtime!(hipHostRegister(host.as_ptr().cast(), len, flags));
            self.registered.enter(host, register)?;
            self.device_address(host).inspect_err(|_| self.unregister(host))
        }
    }

    /// Queues `work` on our own stream, and waits for it.
    fn complete(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the stream is ours.
        let wait = |()| unsafe { runtime!(hipStreamSynchronize(self.stream)) };
        self.enter().and_then(|_current| work().and_then(wait))
    }

    /// Makes a call whose error would only mean that the runtime has gone, and its memory with it.
    fn tidy(&self, call: impl FnOnce() -> hipError_t) {
        let _ = self.enter().map(|_current| call());
    }

    /// Lets this GPU reach the memory of another GPU in this process.
    fn enable_peer(&self, peer: i32) -> Result<()> {
        let (_current, mut reachable) = (self.enter()?, 0);
        // SAFETY: the pointer is valid, and the runtime checks the numbers.
        unsafe { runtime!(hipDeviceCanAccessPeer(&mut reachable, self.ordinal, peer)) }?;
        if reachable == 0 {
            return Err(NO_PEER_ACCESS);
        }
        // SAFETY: as above.
        match unsafe { sys::hipDeviceEnablePeerAccess(peer, 0) } {
            hipError_t::hipErrorPeerAccessAlreadyEnabled => Ok(()),
            result => check("hipDeviceEnablePeerAccess", result),
        }
    }
}

// SAFETY: each method is the runtime's call of that meaning, and HIP aligns allocations to 256 bytes.
unsafe impl Platform for Hip {
    fn allocate_pinned(&self, len: usize) -> Result<Region> {
        // Without the last flag, HIP_HOST_COHERENT would decide.
        let flags =
            sys::hipHostMallocPortable | sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        // SAFETY: the memory is pinned by the first call, and nobody else has seen it.
        unsafe {
            let host = self.obtain(|host| runtime!(hipHostMalloc(host, len, flags)))?;
            let mut region = Region::on_host(host, len);
            let address = self.device_address(host).inspect_err(|_| self.free_pinned(region));
            region.device = Some(address?);
            Ok(region)
        }
    }

    unsafe fn free_pinned(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        region.host.inspect(|host| self.tidy(|| unsafe { sys::hipHostFree(host.as_ptr().cast()) }));
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let flags = sys::hipDeviceMallocFinegrained;
        // SAFETY: only the new memory is cleared or freed.
        unsafe {
            let address =
                self.obtain_address(|at| runtime!(hipExtMallocWithFlags(at, len, flags)))?;
            self.complete(|| runtime!(hipMemsetAsync(pointer(address), 0, len, self.stream)))
                .inspect_err(|_| self.free_device(address, len))?;
            Ok(address)
        }
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        if vendor::leave(address, len) {
            // SAFETY: the caller's promise is passed on.
            self.tidy(|| unsafe { sys::hipFree(pointer(address)) });
        }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, 0) }
    }

    unsafe fn register_io(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register_as(host, len, sys::hipHostRegisterIoMemory) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) {
        // SAFETY: the caller's promise is passed on.
        let unregister = || unsafe { sys::hipHostUnregister(host.as_ptr().cast()) };
        self.registered.leave(host, || self.tidy(unregister));
    }

    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()> {
        let (from, kind) = (from.as_ptr().cast(), hipMemcpyKind::hipMemcpyHostToDevice);
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe {
            runtime!(hipMemcpyAsync(pointer(to), from, len, kind, self.stream))
        })?;
        // The runtime may have written through the host data path.
        self.flush();
        Ok(())
    }

    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()> {
        let (to, kind) = (to.as_ptr().cast(), hipMemcpyKind::hipMemcpyDeviceToHost);
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe {
            runtime!(hipMemcpyAsync(to, pointer(from), len, kind, self.stream))
        })
    }

    fn flush(&self) {
        let Some(register) = self.hdp_flush else { return };
        // The first fence sends the CPU's write-combined stores to the GPU before the flush, and the
        // second keeps its later reads of device memory behind it.
        fence(SeqCst);
        // SAFETY: the runtime keeps the register mapped, and a store of 1 only flushes.
        unsafe { register.write_volatile(1) };
        fence(SeqCst);
    }

    unsafe fn copy_between(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the copy ends within this call.
        self.complete(|| unsafe {
            runtime!(hipMemcpyDtoDAsync(pointer(to), pointer(from), len, self.stream))
        })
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
        let (_current, mut handle) = (self.enter()?, sys::hipIpcMemHandle_t { reserved: [0; 64] });
        // SAFETY: the runtime checks the address.
        unsafe { runtime!(hipIpcGetMemHandle(&mut handle, pointer(address))) }?;
        sharers::offer(address);
        Ok(Exported::new(self.ordinal(), address, bytemuck::must_cast(handle.reserved)))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        if exported.is_ours() {
            let peer = exported.gpu as i32;
            let reached = if peer == self.ordinal { Ok(()) } else { self.enable_peer(peer) };
            return reached.and_then(|()| sharers::join(exported.address));
        }
        let handle = sys::hipIpcMemHandle_t { reserved: bytemuck::must_cast(exported.handle) };
        self.obtain_address(|address| {
            // SAFETY: the runtime checks the handle and the flags.
            let open = |flags: u32| unsafe { sys::hipIpcOpenMemHandle(address, handle, flags) };
            let refused = hipError_t::hipErrorInvalidValue;
            let result = LAZY_PEER_ACCESS.into_iter().map(open).find(|&result| result != refused);
            check("hipIpcOpenMemHandle", result.unwrap_or(refused))
        })
    }

    unsafe fn close(&self, exported: &Exported, address: u64) {
        if exported.is_ours() {
            // SAFETY: it is freed only once no PE uses it.
            unsafe { self.free_device(address, 0) };
        } else {
            // SAFETY: the caller's promise is passed on.
            self.tidy(|| unsafe { sys::hipIpcCloseMemHandle(pointer(address)) });
        }
    }
}
