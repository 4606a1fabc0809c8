//! CUDA as a [`Driver`].

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock};

use farput_core::{Error, Result};

use super::turn::TURNS;
use super::{nvrtc, sys};
use crate::driver::{
    Arguments, Direction, Driver, Gpu, Raw, StreamUse, c_string, non_null, returned, starting,
    unless_code, written,
};
use crate::{CompileError, Grid, Link, VirtualMemory, locked};

/// A reference to one GPU's primary context.
#[derive(Debug)]
pub struct CudaDriver {
    pub(super) device: c_int,
    context: Raw,
    /// Its compute capability, such as 90.
    capability: u32,
}

/// Keeps a context current on this thread, and restores the previous one when dropped. Meanwhile
/// the thread's calls cannot invalidate a graph capture on another stream.
#[derive(Debug)]
pub struct Current {
    capture_mode: c_int,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: these restore what `enter` changed.
        unsafe {
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            let _ = returned(|popped| sys::cuCtxPopCurrent_v2(popped));
        }
    }
}

/// Whether `address` is memory of an NVIDIA GPU that the CPU cannot touch. It does not start CUDA.
pub fn is_device_memory(address: u64) -> bool {
    if sys::DRIVER.is_none() {
        return false;
    }
    let attributes = [sys::POINTER_MEMORY_TYPE, sys::POINTER_IS_MANAGED];
    let (mut kind, mut is_managed): (c_uint, c_uint) = (0, 0);
    let mut values = [(&raw mut kind).cast(), (&raw mut is_managed).cast()];
    // SAFETY: each attribute has room for its value, and the driver only looks the address up.
    let _ = unsafe {
        sys::cuPointerGetAttributes(2, attributes.as_ptr(), values.as_mut_ptr(), address)
    };
    kind == sys::MEMORY_TYPE_DEVICE && is_managed == 0
}

fn attribute_of(device: c_int, attribute: c_int) -> Result<u32> {
    // SAFETY: the driver checks the numbers.
    returned(|value| unsafe { sys::cuDeviceGetAttribute(value, attribute, device) })
        .map(i32::unsigned_abs)
}

impl CudaDriver {
    /// What code must be compiled for: the GPU's capability, and the driver's major version.
    pub(super) fn target(&self) -> Result<(u32, i32)> {
        // SAFETY: the driver only writes the number.
        let version = returned(|version| unsafe { sys::cuDriverGetVersion(version) })?;
        Ok((self.capability, version / 1000))
    }

    pub(super) fn has(&self, attribute: c_int) -> bool {
        attribute_of(self.device, attribute).is_ok_and(|value| value != 0)
    }

    /// The GPU's free and total memory.
    pub(super) fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are valid.
        unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }.map(|()| (free, total))
    }

    /// Turns the driver's out-of-memory error for `len` bytes into one that fails only this call.
    pub(super) fn explain_shortage(&self, error: Error, len: usize) -> Error {
        let Error::System { code: sys::ERROR_OUT_OF_MEMORY, .. } = error else { return error };
        Error::Limit {
            what: "bytes of free GPU memory",
            need: len as u64,
            limit: self.memory().map_or(0, |(free, _)| free as u64),
            remedy: "allocate less, or lower FARPUT_HEAP_SIZE if it is set",
        }
    }

    /// Lets the kernel use this much dynamic shared memory. More than 48 KiB needs this opt-in.
    ///
    /// # Safety
    ///
    /// The kernel is loaded.
    unsafe fn allow_shared(kernel: Raw, bytes: u32) -> Result<()> {
        let (most, need) =
            (sys::FUNCTION_MAX_DYNAMIC_SHARED_BYTES, bytes.try_into().unwrap_or(i32::MAX));
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if need > 0
                && returned(|allowed| sys::cuFuncGetAttribute(allowed, most, kernel))? < need
            {
                sys::cuFuncSetAttribute(kernel, most, need)?;
            }
        }
        Ok(())
    }

    /// Prepares every kernel of a module now. Otherwise a first launch could wait for a running
    /// kernel that is itself waiting for that launch. Drivers before CUDA 12.4 cannot list a
    /// module's kernels.
    ///
    /// # Safety
    ///
    /// The module is loaded.
    unsafe fn prepare_all(&self, module: Raw) -> Result<()> {
        /// The driver reserves a stack for every thread that the GPU can hold, so preparing for a
        /// larger frame would take gigabytes for a kernel that may never run.
        const LARGEST_FRAME: c_int = 4096;
        // SAFETY: the caller vouches for the module, and the list has the length that is passed.
        unsafe {
            let count = returned(|count| sys::cuModuleGetFunctionCount(count, module))?;
            let mut kernels = vec![Raw(ptr::null_mut()); count as usize];
            sys::cuModuleEnumerateFunctions(kernels.as_mut_ptr(), count, module)?;
            for kernel in kernels {
                sys::cuFuncLoad(kernel)?;
                let frame = sys::FUNCTION_LOCAL_SIZE_BYTES;
                if returned(|need| sys::cuFuncGetAttribute(need, frame, kernel))? <= LARGEST_FRAME {
                    self.prepare(kernel)?;
                }
            }
        }
        Ok(())
    }

    /// Whether a kernel may start while the previous one still runs. A kernel compiled from PTX for
    /// an older GPU may not, since it lacks the instruction to wait for the previous kernel.
    ///
    /// # Safety
    ///
    /// The kernel is loaded.
    unsafe fn can_overlap(kernel: Raw) -> Result<bool> {
        // SAFETY: the caller's promise is passed on.
        let ask = |ptx| unsafe { sys::cuFuncGetAttribute(ptx, sys::FUNCTION_PTX_VERSION, kernel) };
        Ok(returned(ask)? >= 90)
    }

    /// Whether the stream's next launch would go to the GPU, and has nothing ahead of it.
    ///
    /// # Safety
    ///
    /// The stream is live.
    unsafe fn is_idle(stream: Raw) -> bool {
        // SAFETY: the caller's promise is passed on. A query would spoil a capture, so that is
        // ruled out first.
        unsafe {
            returned(|status| sys::cuStreamIsCapturing(stream, status)) == Ok(0)
                && sys::cuStreamQuery(stream).is_ok()
        }
    }

    /// Asks NVML whether this GPU has atomics on a peer GPU that is hidden from CUDA. Not run on
    /// hardware.
    fn has_atomics_on_hidden(&self, peer: &CStr) -> Result<bool> {
        let own = c_string(&self.pci_address()?)?;
        // SAFETY: the library stays initialised until the end, and each handle is its own.
        unsafe {
            starting(|| sys::nvmlInit_v2())?;
            let find = |address: &CStr| {
                returned(|gpu| sys::nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr(), gpu))
            };
            let status = returned(|status| {
                sys::nvmlDeviceGetP2PStatus(find(&own)?, find(peer)?, sys::NVML_P2P_ATOMICS, status)
            });
            sys::nvmlShutdown()?;
            Ok(status? == sys::NVML_P2P_OK)
        }
    }
}

// SAFETY: each method is the driver's call of that meaning, and CUDA aligns allocations to 256 bytes.
// Each unsafe block in it passes on what the trait asks of its caller, or gives the driver only
// values that it checks and pointers to locals.
#[expect(clippy::undocumented_unsafe_blocks, reason = "one reason holds for all")]
unsafe impl Driver for CudaDriver {
    type Current = Current;
    const TOO_FEW_GPUS: &'static str = "lower FARPUT_GPU, or see CUDA_VISIBLE_DEVICES";

    fn count() -> Result<usize> {
        static STARTED: OnceLock<Result<()>> = OnceLock::new();
        sys::DRIVER.as_ref().ok_or(sys::NO_DRIVER)?;
        (*STARTED.get_or_init(|| starting(|| unsafe { sys::cuInit(0) })))?;
        returned(|count| unsafe { sys::cuDeviceGetCount(count) }).map(|count| count as usize)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let device = returned(|device| unsafe { sys::cuDeviceGet(device, ordinal as c_int) })?;
        let capability = 10 * attribute_of(device, sys::DEVICE_CAPABILITY_MAJOR)?
            + attribute_of(device, sys::DEVICE_CAPABILITY_MINOR)?;
        let retain = |context| unsafe { sys::cuDevicePrimaryCtxRetain(context, device) };
        Ok(Self { device, context: starting(|| returned(retain))?, capability })
    }

    fn enter(&self) -> Result<Current> {
        unsafe { sys::cuCtxPushCurrent_v2(self.context) }?;
        let mut current = Current { capture_mode: sys::CAPTURE_MODE_RELAXED };
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut current.capture_mode) }?;
        Ok(current)
    }

    fn name(&self) -> Result<String> {
        written(|name, len| unsafe { sys::cuDeviceGetName(name, len, self.device) })
    }

    fn pci_address(&self) -> Result<String> {
        written(|address, len| unsafe { sys::cuDeviceGetPCIBusId(address, len, self.device) })
    }

    fn multiprocessors(&self) -> Result<u32> {
        attribute_of(self.device, sys::DEVICE_MULTIPROCESSOR_COUNT)
    }

    fn link_to(&self, address: &CStr) -> Link {
        let Ok(peer) =
            returned(|peer| unsafe { sys::cuDeviceGetByPCIBusId(peer, address.as_ptr()) })
        else {
            let atomics = self.has_atomics_on_hidden(address) == Ok(true);
            return Link { is_visible: false, atomics };
        };
        let has = |attribute| {
            let ask = |value| unsafe {
                sys::cuDeviceGetP2PAttribute(value, attribute, self.device, peer)
            };
            returned(ask) == Ok(1)
        };
        Link {
            is_visible: has(sys::P2P_ACCESS_SUPPORTED),
            atomics: has(sys::P2P_NATIVE_ATOMIC_SUPPORTED),
        }
    }

    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>> {
        returned(|host| unsafe { sys::cuMemHostAlloc(host, len, sys::HOST_PORTABLE_AND_MAPPED) })
            .and_then(non_null)
    }

    unsafe fn free_pinned(&self, host: *mut c_void) -> Result<()> {
        unsafe { sys::cuMemFreeHost(host) }
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        returned(|address| unsafe { sys::cuMemAlloc_v2(address, len) })
            .map_err(|error| self.explain_shortage(error, len))
    }

    unsafe fn free_device(&self, address: u64) -> Result<()> {
        unsafe { sys::cuMemFree_v2(address) }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize, is_io: bool) -> Result<()> {
        let kind = if is_io { sys::HOST_REGISTER_IO_MEMORY } else { 0 };
        unsafe {
            sys::cuMemHostRegister_v2(host.as_ptr(), len, sys::HOST_PORTABLE_AND_MAPPED | kind)
        }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        unsafe { sys::cuMemHostUnregister(host.as_ptr()) }
    }

    unsafe fn device_address(&self, host: NonNull<u8>) -> Result<u64> {
        returned(|address| unsafe { sys::cuMemHostGetDevicePointer_v2(address, host.as_ptr(), 0) })
    }

    fn keeps_host_addresses(&self) -> bool {
        self.has(sys::DEVICE_CAN_USE_HOST_POINTER)
    }

    fn is_device_memory(&self, address: u64) -> bool {
        is_device_memory(address)
    }

    unsafe fn zero(&self, stream: Raw, address: u64, len: usize) -> Result<()> {
        let _turn = TURNS.take(|| true);
        unsafe { sys::cuMemsetD8Async(address, 0, len, stream) }
    }

    unsafe fn copy(
        &self,
        stream: Raw,
        way: Direction,
        to: u64,
        from: u64,
        len: usize,
    ) -> Result<()> {
        // These copies may go through a queue for kernels. The others return only once they are
        // done, so a turn for them would keep PEs from copying at once.
        let is_like_a_kernel = match way {
            Direction::HostToDevice => len <= 64 << 10,
            Direction::DeviceToHost => false,
            Direction::DeviceToDevice => true,
        };
        let _turn = is_like_a_kernel.then(|| TURNS.take(|| true));
        let host = |address: u64| ptr::with_exposed_provenance_mut(address as usize);
        unsafe {
            match way {
                Direction::HostToDevice => sys::cuMemcpyHtoDAsync_v2(to, host(from), len, stream),
                Direction::DeviceToHost => sys::cuMemcpyDtoHAsync_v2(host(to), from, len, stream),
                Direction::DeviceToDevice => sys::cuMemcpyDtoDAsync_v2(to, from, len, stream),
            }
        }
    }

    fn export(&self, address: u64) -> Result<[u8; 64]> {
        returned(|handle| unsafe { sys::cuIpcGetMemHandle(handle, address) }).map(|handle| handle.0)
    }

    fn import(&self, handle: [u8; 64]) -> Result<u64> {
        let (handle, flags) = (sys::IpcHandle(handle), sys::IPC_LAZY_ENABLE_PEER_ACCESS);
        returned(|address| unsafe { sys::cuIpcOpenMemHandle_v2(address, handle, flags) })
    }

    unsafe fn close(&self, address: u64) -> Result<()> {
        unsafe { sys::cuIpcCloseMemHandle(address) }
    }

    fn enable_peer(&self, peer: &Self) -> Result<()> {
        let enabled = unsafe { sys::cuCtxEnablePeerAccess(peer.context, 0) };
        unless_code(enabled, sys::ERROR_PEER_ACCESS_ALREADY_ENABLED).map(drop)
    }

    fn virtual_memory(gpu: Arc<Gpu<Self>>) -> Option<Arc<dyn VirtualMemory>> {
        gpu.has_virtual_memory().then_some(gpu)
    }

    fn create_stream(&self, purpose: StreamUse) -> Result<Raw> {
        // The driver clamps this to its highest priority, so an atomic's kernel runs as soon as one
        // of the application's blocks ends.
        let priority = if purpose == StreamUse::Atomics { -100 } else { 0 };
        let flags = sys::STREAM_NON_BLOCKING;
        returned(|stream| unsafe { sys::cuStreamCreateWithPriority(stream, flags, priority) })
    }

    unsafe fn synchronize(&self, stream: Raw) -> Result<()> {
        unsafe { sys::cuStreamSynchronize(stream) }
    }

    unsafe fn has_ended(&self, stream: Raw) -> Result<bool> {
        unless_code(unsafe { sys::cuStreamQuery(stream) }, sys::ERROR_NOT_READY)
    }

    unsafe fn destroy_stream(&self, stream: Raw) -> Result<()> {
        unsafe { sys::cuStreamDestroy_v2(stream) }
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>, CompileError> {
        let (capability, driver_major) = self.target()?;
        nvrtc::compile(capability, driver_major, source, options)
    }

    fn atomic_image(&self) -> Result<Vec<u8>> {
        Ok(concat!(include_str!("atomic.ptx"), "\0").into())
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Raw> {
        let module = returned(|module| unsafe { sys::cuModuleLoadData(module, image.as_ptr()) })?;
        // Errors are ignored here: a kernel's first launch retries, and reports them.
        let _ = unsafe { self.prepare_all(module) };
        Ok(module)
    }

    unsafe fn unload(&self, module: Raw) -> Result<()> {
        unsafe { sys::cuModuleUnload(module) }
    }

    unsafe fn kernel(&self, module: Raw, name: &CStr) -> Result<Raw> {
        returned(|kernel| unsafe { sys::cuModuleGetFunction(kernel, module, name.as_ptr()) })
    }

    unsafe fn prepare(&self, kernel: Raw) -> Result<()> {
        /// Keeps one thread from lowering the limit that another has just raised.
        static RAISING: Mutex<()> = Mutex::new(());
        let (frame, stack) = (sys::FUNCTION_LOCAL_SIZE_BYTES, sys::LIMIT_STACK_SIZE);
        let _alone = locked(&RAISING);
        unsafe {
            let need = returned(|need| sys::cuFuncGetAttribute(need, frame, kernel))? as usize;
            let room = returned(|room| sys::cuCtxGetLimit(room, stack))?;
            if need > room { sys::cuCtxSetLimit(stack, need) } else { Ok(()) }
        }
    }

    unsafe fn occupancy(&self, kernel: Raw, threads: i32, shared_bytes: u32) -> Result<i32> {
        let shared = shared_bytes as usize;
        returned(|blocks| unsafe {
            Self::allow_shared(kernel, shared_bytes)?;
            sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared)
        })
    }

    unsafe fn launch(
        &self,
        stream: Raw,
        kernel: Raw,
        Grid { blocks, threads, shared_bytes, overlaps }: Grid,
        arguments: Arguments<'_>,
    ) -> Result<()> {
        arguments.as_lists(sys::LAUNCH_PARAM_END, |each, packed| unsafe {
            Self::allow_shared(kernel, shared_bytes)?;
            let _turn = TURNS.take(|| Self::is_idle(stream));
            if overlaps && Self::can_overlap(kernel)? {
                let id = sys::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION;
                let attributes = &sys::LaunchAttribute { id, value: [1, 0, 0, 0, 0, 0, 0, 0] };
                let config = sys::LaunchConfig {
                    blocks,
                    threads,
                    shared_bytes,
                    stream,
                    attributes,
                    attribute_count: 1,
                };
                return sys::cuLaunchKernelEx(&config, kernel, each, packed);
            }
            let ([x, y, z], [i, j, k]) = (blocks, threads);
            sys::cuLaunchKernel(kernel, x, y, z, i, j, k, shared_bytes, stream, each, packed)
        })
    }
}

impl Drop for CudaDriver {
    fn drop(&mut self) {
        // SAFETY: the hold on the context is ours. Nothing can be done about an error.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
