//! HIP as a [`Driver`]. Not run on hardware.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, LazyLock};

use farput_core::{Error, Result};
use hip_sys::hiprt::{self as sys, hipDeviceAttribute_t, hipDeviceP2PAttr, hipError_t};

use super::compile::{self, runtime_version};
use crate::driver::{
    Arguments, Direction, Driver, Gpu, Raw, StreamUse, non_null, returned, starting, static_text,
    unless_code, written,
};
use crate::{CompileError, Grid, Link, VirtualMemory};

/// `HIP_LAUNCH_PARAM_END`.
const LAUNCH_PARAM_END: usize = 3;

/// `hipIpcMemLazyEnablePeerAccess` in newer and in older runtimes. Each refuses the other's value.
const LAZY_PEER_ACCESS: [u32; 2] = [1, 0];

/// Calls the runtime, and names the call in the error.
macro_rules! runtime {
    ($call:ident($($argument:expr),* $(,)?)) => {
        check(stringify!($call), sys::$call($($argument),*))
    };
}

fn check(what: &'static str, result: hipError_t) -> Result<()> {
    match result {
        hipError_t::hipSuccess => Ok(()),
        code => {
            Error::describe_codes(&CODES);
            Err(Error::System { what, source_name: CODES.0, code: code as i32 })
        }
    }
}

static CODES: (&str, fn(i32) -> Option<&'static str>) = ("HIP", error_text);

/// The runtime's own words for an error code.
fn error_text(code: i32) -> Option<&'static str> {
    // Declared here because the bindings' version takes an enum, which cannot hold every code.
    #[allow(clashing_extern_declarations)]
    unsafe extern "C" {
        fn hipGetErrorString(code: i32) -> *const c_char;
    }
    // SAFETY: for any number the runtime returns a constant C string.
    unsafe { static_text(hipGetErrorString(code)) }
}

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// The device address that `call` writes.
fn address_from(call: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<u64> {
    Ok(non_null(returned(call)?)?.addr().get() as u64)
}

/// Whether this library has opened a GPU.
static HAS_OPENED: AtomicBool = AtomicBool::new(false);

/// Whether `address` is memory of an AMD GPU. Asking would start the runtime, so until a GPU has
/// been opened the answer is no.
pub fn is_device_memory(address: u64) -> bool {
    /// `hipMemoryTypeDevice`, which ROCm 6 has renumbered.
    static DEVICE: LazyLock<u32> = LazyLock::new(|| 1 + u32::from(runtime_version() >= 60_000_000));
    let (asked, mut kind) = (sys::hipPointer_attribute::HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, 0_u32);
    HAS_OPENED.load(Relaxed)
        // SAFETY: the attribute is a 32-bit number, and the runtime only looks the address up.
        && unsafe { runtime!(hipPointerGetAttribute((&raw mut kind).cast(), asked, pointer(address))) }.is_ok()
        && kind == *DEVICE
}

/// The group of GPUs to which Infinity Fabric joins this one, if any. Its links carry atomics.
fn xgmi_hive(pci_address: &str) -> Option<u64> {
    let gpu = format!("/sys/bus/pci/devices/{}", pci_address.to_lowercase());
    let id = farput_os::descriptor::read_to_string(gpu + "/xgmi_hive_info/xgmi_hive_id").ok()?;
    id.trim().parse().ok().filter(|&id| id != 0)
}

/// A stream's priority, given the runtime's least and greatest. ROCm multiplexes each priority's
/// streams onto four hardware queues, in which a waiting kernel blocks all work behind it. So
/// copies and atomics each use a priority that applications seldom do.
fn priority(purpose: StreamUse, least: i32, greatest: i32) -> i32 {
    match purpose {
        StreamUse::Kernels => 0,
        StreamUse::Copies => greatest,
        StreamUse::Atomics => least,
    }
}

/// One AMD GPU.
#[derive(Debug)]
pub struct HipDriver {
    ordinal: i32,
    /// The register that flushes the host data path's cache, or null.
    hdp_flush: Raw,
}

/// Keeps a GPU current on this thread, and then restores the one with this number.
#[derive(Debug)]
pub struct Current(i32);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the number is one that the runtime gave.
        let _ = unsafe { runtime!(hipSetDevice(self.0)) };
    }
}

// SAFETY: each method is the runtime's call of that meaning, and HIP aligns allocations to 256 bytes.
// Each unsafe block in it passes on what the trait asks of its caller, or gives the runtime only
// values that it checks and pointers to locals.
#[expect(clippy::undocumented_unsafe_blocks, reason = "one reason holds for all")]
unsafe impl Driver for HipDriver {
    type Current = Current;
    const TOO_FEW_GPUS: &'static str = "lower FARPUT_GPU, or see HIP_VISIBLE_DEVICES";

    fn count() -> Result<usize> {
        let mut count = 0;
        // The first call starts the runtime.
        match starting(|| unsafe { sys::hipGetDeviceCount(&mut count) }) {
            // A runtime that cannot start because there is no driver returns
            // `hipErrorInvalidDevice`.
            hipError_t::hipErrorNoDevice | hipError_t::hipErrorInvalidDevice => {
                Err(Error::Unsupported {
                    what: "HIP on this machine",
                    remedy: "no AMD GPU was found; see access to /dev/kfd, and HIP_VISIBLE_DEVICES",
                })
            }
            result => check("hipGetDeviceCount", result).map(|()| count as usize),
        }
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (ordinal, mut register) = (ordinal as i32, ptr::null_mut::<c_void>());
        let attribute = hipDeviceAttribute_t::hipDeviceAttributeHdpMemFlushCntl;
        // For this attribute the runtime writes a whole pointer, not an `int`.
        unsafe { runtime!(hipDeviceGetAttribute((&raw mut register).cast(), attribute, ordinal)) }?;
        HAS_OPENED.store(true, Relaxed);
        Ok(Self { ordinal, hdp_flush: Raw(register) })
    }

    fn enter(&self) -> Result<Current> {
        let before = returned(|before| unsafe { runtime!(hipGetDevice(before)) })?;
        unsafe { runtime!(hipSetDevice(self.ordinal)) }.map(|()| Current(before))
    }

    fn name(&self) -> Result<String> {
        written(|name, len| unsafe { runtime!(hipDeviceGetName(name, len, self.ordinal)) })
    }

    fn pci_address(&self) -> Result<String> {
        written(|text, len| unsafe { runtime!(hipDeviceGetPCIBusId(text, len, self.ordinal)) })
    }

    fn multiprocessors(&self) -> Result<u32> {
        let what = hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount;
        returned(|count| unsafe { runtime!(hipDeviceGetAttribute(count, what, self.ordinal)) })
            .map(i32::unsigned_abs)
    }

    fn link_to(&self, address: &CStr) -> Link {
        let find = |peer| unsafe { runtime!(hipDeviceGetByPCIBusId(peer, address.as_ptr())) };
        let Ok(peer) = returned(find) else {
            // The runtime knows nothing of a GPU that is hidden from it, so ask Linux's sysfs.
            let own = self.pci_address().ok().and_then(|own| xgmi_hive(&own));
            let atomics = own.is_some() && own == xgmi_hive(&address.to_string_lossy());
            return Link { is_visible: false, atomics };
        };
        let has = |attribute| {
            returned(|value| unsafe {
                runtime!(hipDeviceGetP2PAttribute(value, attribute, self.ordinal, peer))
            })
            .is_ok_and(|value| value != 0)
        };
        Link {
            is_visible: has(hipDeviceP2PAttr::hipDevP2PAttrAccessSupported),
            atomics: has(hipDeviceP2PAttr::hipDevP2PAttrNativeAtomicSupported),
        }
    }

    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>> {
        // Without the last flag, the variable HIP_HOST_COHERENT would decide on coherence.
        let flags =
            sys::hipHostMallocPortable | sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        returned(|host| unsafe { runtime!(hipHostMalloc(host, len, flags)) }).and_then(non_null)
    }

    unsafe fn free_pinned(&self, host: *mut c_void) -> Result<()> {
        unsafe { runtime!(hipHostFree(host)) }
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let flags = sys::hipDeviceMallocFinegrained;
        address_from(|address| unsafe { runtime!(hipExtMallocWithFlags(address, len, flags)) })
    }

    unsafe fn free_device(&self, address: u64) -> Result<()> {
        unsafe { runtime!(hipFree(pointer(address))) }
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize, is_io: bool) -> Result<()> {
        // Registered memory is fine-grained unless hipExtHostRegisterCoarseGrained is given.
        let kind = if is_io { sys::hipHostRegisterIoMemory } else { 0 };
        let flags = sys::hipHostRegisterPortable | sys::hipHostRegisterMapped | kind;
        unsafe { runtime!(hipHostRegister(host.as_ptr().cast(), len, flags)) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        unsafe { runtime!(hipHostUnregister(host.as_ptr().cast())) }
    }

    unsafe fn device_address(&self, host: NonNull<u8>) -> Result<u64> {
        address_from(|at| unsafe { runtime!(hipHostGetDevicePointer(at, host.as_ptr().cast(), 0)) })
    }

    fn keeps_host_addresses(&self) -> bool {
        false
    }

    fn is_device_memory(&self, address: u64) -> bool {
        is_device_memory(address)
    }

    unsafe fn zero(&self, stream: Raw, address: u64, len: usize) -> Result<()> {
        unsafe { runtime!(hipMemsetAsync(pointer(address), 0, len, stream.0.cast())) }
    }

    unsafe fn copy(
        &self,
        stream: Raw,
        way: Direction,
        to: u64,
        from: u64,
        len: usize,
    ) -> Result<()> {
        let kind = match way {
            Direction::HostToDevice => sys::hipMemcpyKind::hipMemcpyHostToDevice,
            Direction::DeviceToHost => sys::hipMemcpyKind::hipMemcpyDeviceToHost,
            Direction::DeviceToDevice => sys::hipMemcpyKind::hipMemcpyDeviceToDevice,
        };
        unsafe { runtime!(hipMemcpyAsync(pointer(to), pointer(from), len, kind, stream.0.cast())) }
    }

    /// True if the GPU's PCI window (its BAR) is as large as its memory.
    fn maps_device_memory(&self) -> bool {
        let what = hipDeviceAttribute_t::hipDeviceAttributeIsLargeBar;
        returned(|is_large| unsafe {
            runtime!(hipDeviceGetAttribute(is_large, what, self.ordinal))
        })
        .is_ok_and(|is_large| is_large != 0)
    }

    fn flush(&self) {
        let Some(register) = NonNull::new(self.hdp_flush.0.cast::<u32>()) else { return };
        // The first fence sends the CPU's write-combined stores to the GPU before the flush, and the
        // second keeps its later reads of device memory behind it.
        fence(SeqCst);
        // SAFETY: the runtime keeps the register mapped, and a store of 1 only flushes.
        unsafe { register.write_volatile(1) };
        fence(SeqCst);
    }

    fn export(&self, address: u64) -> Result<[u8; 64]> {
        let mut handle = sys::hipIpcMemHandle_t { reserved: [0; 64] };
        unsafe { runtime!(hipIpcGetMemHandle(&mut handle, pointer(address))) }?;
        Ok(bytemuck::must_cast(handle.reserved))
    }

    fn import(&self, handle: [u8; 64]) -> Result<u64> {
        let handle = sys::hipIpcMemHandle_t { reserved: bytemuck::must_cast(handle) };
        address_from(|address| {
            let open = |flags: u32| unsafe { sys::hipIpcOpenMemHandle(address, handle, flags) };
            let refused = hipError_t::hipErrorInvalidValue;
            let result = LAZY_PEER_ACCESS.into_iter().map(open).find(|&result| result != refused);
            check("hipIpcOpenMemHandle", result.unwrap_or(refused))
        })
    }

    unsafe fn close(&self, address: u64) -> Result<()> {
        unsafe { runtime!(hipIpcCloseMemHandle(pointer(address))) }
    }

    fn enable_peer(&self, peer: &Self) -> Result<()> {
        let enabled = unsafe { runtime!(hipDeviceEnablePeerAccess(peer.ordinal, 0)) };
        unless_code(enabled, hipError_t::hipErrorPeerAccessAlreadyEnabled as i32).map(drop)
    }

    /// Not offered, because a heap must be fine-grained memory, which some ROCm versions'
    /// virtual-memory calls cannot allocate.
    fn virtual_memory(_: Arc<Gpu<Self>>) -> Option<Arc<dyn VirtualMemory>> {
        None
    }

    fn create_stream(&self, purpose: StreamUse) -> Result<Raw> {
        let (mut least, mut greatest) = (0, 0);
        unsafe { runtime!(hipDeviceGetStreamPriorityRange(&mut least, &mut greatest)) }?;
        let (flags, priority) = (sys::hipStreamNonBlocking, priority(purpose, least, greatest));
        returned(|stream| unsafe { runtime!(hipStreamCreateWithPriority(stream, flags, priority)) })
            .map(|stream| Raw(stream.cast()))
    }

    unsafe fn synchronize(&self, stream: Raw) -> Result<()> {
        unsafe { runtime!(hipStreamSynchronize(stream.0.cast())) }
    }

    unsafe fn has_ended(&self, stream: Raw) -> Result<bool> {
        let state = unsafe { runtime!(hipStreamQuery(stream.0.cast())) };
        unless_code(state, hipError_t::hipErrorNotReady as i32)
    }

    unsafe fn destroy_stream(&self, stream: Raw) -> Result<()> {
        unsafe { runtime!(hipStreamDestroy(stream.0.cast())) }
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>, CompileError> {
        // Zeros are valid properties.
        let mut gpu: sys::hipDeviceProp_t = unsafe { std::mem::zeroed() };
        unsafe { runtime!(hipGetDeviceProperties(&mut gpu, self.ordinal)) }?;
        let architecture = String::from_utf8_lossy(bytemuck::cast_slice(&gpu.gcnArchName));
        compile::compile(&architecture, source, options)
    }

    fn atomic_image(&self) -> Result<Vec<u8>> {
        self.compile(include_str!("atomic.hip"), &[]).map_err(|error| match error {
            CompileError::Driver(error) => error,
            _ => Error::Unsupported {
                what: "a host atomic on a device heap, whose kernel hipRTC cannot compile,",
                remedy: "install ROCm's device libraries, or set FARPUT_HEAP=host",
            },
        })
    }

    unsafe fn load(&self, image: &[u8]) -> Result<Raw> {
        returned(|module| unsafe { runtime!(hipModuleLoadData(module, image.as_ptr().cast())) })
            .map(|module| Raw(module.cast()))
    }

    unsafe fn unload(&self, module: Raw) -> Result<()> {
        unsafe { runtime!(hipModuleUnload(module.0.cast())) }
    }

    unsafe fn kernel(&self, module: Raw, name: &CStr) -> Result<Raw> {
        let (module, name) = (module.0.cast(), name.as_ptr());
        returned(|kernel| unsafe { runtime!(hipModuleGetFunction(kernel, module, name)) })
            .map(|kernel| Raw(kernel.cast()))
    }

    /// There is nothing to do, since looking the kernel up has loaded it.
    unsafe fn prepare(&self, _: Raw) -> Result<()> {
        Ok(())
    }

    unsafe fn occupancy(&self, kernel: Raw, threads: i32, shared_bytes: u32) -> Result<i32> {
        let (kernel, shared) = (kernel.0.cast(), shared_bytes as usize);
        returned(|blocks| unsafe {
            runtime!(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
                blocks, kernel, threads, shared
            ))
        })
    }

    unsafe fn launch(
        &self,
        stream: Raw,
        kernel: Raw,
        grid: Grid,
        arguments: Arguments<'_>,
    ) -> Result<()> {
        let Grid { blocks: [x, y, z], threads: [i, j, k], shared_bytes: shared, .. } = grid;
        let (kernel, stream) = (kernel.0.cast(), stream.0.cast());
        arguments.as_lists(LAUNCH_PARAM_END, |each, packed| unsafe {
            runtime!(hipModuleLaunchKernel(kernel, x, y, z, i, j, k, shared, stream, each, packed))
        })
    }
}

#[test]
fn kernels_copies_and_atomics_are_on_queues_apart() {
    // ROCm's range, as `hipDeviceGetStreamPriorityRange` gives it.
    let uses = [StreamUse::Copies, StreamUse::Kernels, StreamUse::Atomics];
    assert_eq!(uses.map(|purpose| priority(purpose, 1, -1)), [-1, 0, 1]);
}

#[test]
fn an_error_has_the_runtimes_own_words() {
    let shown = check("hipMalloc", hipError_t::hipErrorOutOfMemory).unwrap_err().to_string();
    let words = shown.strip_prefix("hipMalloc failed with HIP error 2: ").unwrap();
    // ROCm 5 gives the code's name, and later versions a phrase.
    assert!(["hipErrorOutOfMemory", "out of memory"].contains(&words), "{shown}");
}
