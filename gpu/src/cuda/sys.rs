//! The part of NVIDIA's driver API that farput uses. Each function is looked up at its first call,
//! so building needs nothing of CUDA, and an old driver fails only the calls that it lacks.
#![expect(non_snake_case, reason = "these are the driver's names")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use farput_core::{Error, Result};
use libloading::Library;

use crate::driver::{Raw, returned, starting, static_text};

pub const ERROR_OUT_OF_MEMORY: i32 = 2;
pub const ERROR_NOT_FOUND: i32 = 500;
pub const ERROR_NOT_READY: i32 = 600;
pub const ERROR_PEER_ACCESS_ALREADY_ENABLED: i32 = 704;

pub const DEVICE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const DEVICE_CAPABILITY_MAJOR: c_int = 75;
pub const DEVICE_CAPABILITY_MINOR: c_int = 76;
pub const DEVICE_CAN_USE_HOST_POINTER: c_int = 91;
pub const DEVICE_VIRTUAL_MEMORY_SUPPORTED: c_int = 102;
pub const DEVICE_FILE_DESCRIPTOR_SUPPORTED: c_int = 103;
pub const DEVICE_DMA_BUF_SUPPORTED: c_int = 124;
pub const P2P_ACCESS_SUPPORTED: c_int = 2;
pub const P2P_NATIVE_ATOMIC_SUPPORTED: c_int = 3;
pub const POINTER_MEMORY_TYPE: c_int = 2;
pub const POINTER_SYNC_MEMOPS: c_int = 6;
pub const POINTER_IS_MANAGED: c_int = 8;
pub const FUNCTION_LOCAL_SIZE_BYTES: c_int = 3;
pub const FUNCTION_PTX_VERSION: c_int = 5;
pub const FUNCTION_MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
pub const LAUNCH_PARAM_END: usize = 0;
pub const LIMIT_STACK_SIZE: c_int = 0;
pub const MEMORY_TYPE_DEVICE: c_uint = 2;
/// Flags for memory that every context can reach and that is mapped into the GPU. Allocating and
/// registering use the same values.
pub const HOST_PORTABLE_AND_MAPPED: c_uint = 3;
pub const HOST_REGISTER_IO_MEMORY: c_uint = 4;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const ALLOCATION_PINNED: c_int = 1;
pub const LOCATION_DEVICE: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;
pub const HANDLE_FILE_DESCRIPTOR: c_int = 1;
pub const RANGE_HANDLE_DMA_BUF: c_int = 1;

/// `CUipcMemHandle`.
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// `CUmemLocation`.
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub windows_only: usize,
    pub flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct LaunchAttribute {
    pub id: c_int,
    pub value: [u64; 8],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Raw,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

pub type List = *mut *mut c_void;

/// Loads one of NVIDIA's libraries, which is never unloaded.
pub fn open(file: &str) -> Option<Library> {
    // SAFETY: loading it runs only its own initialisers.
    starting(|| unsafe { Library::new(file) }).ok()
}

pub static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| {
    open("libcuda.so.1").inspect(|_| Error::describe_codes(&("CUDA", error_text)))
});

/// The driver's description of an error code. It works even if the driver has failed to start.
fn error_text(code: i32) -> Option<&'static str> {
    // SAFETY: the driver writes the address of a constant C string, and is never unloaded.
    unsafe { static_text(returned(|text| cuGetErrorString(code, text)).ok()?) }
}

pub const NO_DRIVER: Error = Error::Unsupported {
    what: "CUDA on this machine",
    remedy: "NVIDIA's driver, libcuda.so.1, was not found",
};

/// Declares functions of `$library` that return 0 or an error's code.
macro_rules! functions {
    ($library:ident, $source:literal: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            type Function = unsafe extern "C" fn($($type),*) -> c_int;
            static FUNCTION: LazyLock<Result<Function>> = LazyLock::new(|| {
                let (what, remedy) = (stringify!($name), "update NVIDIA's driver");
                let library = $library.as_ref().ok_or(NO_DRIVER)?;
                // SAFETY: this is the function's type, and the library is never unloaded.
                let symbol = unsafe { library.get::<Function>(what.as_bytes()) };
                symbol.map(|symbol| *symbol).or(Err(Error::Unsupported { what, remedy }))
            });
            // SAFETY: the caller keeps the function's rules.
            match unsafe { (*FUNCTION)?($($argument),*) } {
                0 => Ok(()),
                code => Err(Error::System { what: stringify!($name), source_name: $source, code }),
            }
        }
    )*};
}

functions! { DRIVER, "CUDA":
    cuInit(flags: c_uint);
    cuGetErrorString(code: c_int, text: *mut *const c_char);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetPCIBusId(address: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetByPCIBusId(device: *mut c_int, address: *const c_char);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDeviceGetP2PAttribute(value: *mut c_int, attribute: c_int, from: c_int, to: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Raw, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxPushCurrent_v2(context: Raw);
    cuCtxPopCurrent_v2(context: *mut Raw);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuCtxEnablePeerAccess(peer: Raw, flags: c_uint);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxSynchronize();
    cuCtxGetLimit(value: *mut usize, limit: c_int);
    cuCtxSetLimit(limit: c_int, value: usize);

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut u64, len: usize);
    cuMemFree_v2(address: u64);
    cuMemHostAlloc(host: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(host: *mut c_void);
    cuMemHostRegister_v2(host: *mut u8, len: usize, flags: c_uint);
    cuMemHostUnregister(host: *mut u8);
    cuMemHostGetDevicePointer_v2(address: *mut u64, host: *mut u8, flags: c_uint);
    cuMemsetD8Async(address: u64, value: u8, len: usize, stream: Raw);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Raw);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Raw);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Raw);
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: List, address: u64);
    cuPointerSetAttribute(value: *const c_uint, attribute: c_int, address: u64);
    cuMemGetHandleForAddressRange(file: *mut c_int, address: u64, len: usize, kind: c_int, flags: u64);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: u64);

    cuMemGetAllocationGranularity(len: *mut usize, properties: *const AllocationProperties, option: c_int);
    cuMemAddressReserve(address: *mut u64, len: usize, align: usize, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, len: usize);
    cuMemCreate(handle: *mut u64, len: usize, properties: *const AllocationProperties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemMap(address: u64, len: usize, offset: usize, handle: u64, flags: u64);
    cuMemUnmap(address: u64, len: usize);
    cuMemSetAccess(address: u64, len: usize, access: *const Access, count: usize);
    cuMemExportToShareableHandle(file: *mut c_int, handle: u64, kind: c_int, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut u64, file: usize, kind: c_int);

    cuStreamCreateWithPriority(stream: *mut Raw, flags: c_uint, priority: c_int);
    cuStreamSynchronize(stream: Raw);
    cuStreamQuery(stream: Raw);
    cuStreamIsCapturing(stream: Raw, status: *mut c_int);
    cuStreamDestroy_v2(stream: Raw);

    cuModuleLoadData(module: *mut Raw, image: *const u8);
    cuLibraryGetModule(module: *mut Raw, library: Raw);
    cuModuleUnload(module: Raw);
    cuModuleGetFunction(kernel: *mut Raw, module: Raw, name: *const c_char);
    cuModuleGetGlobal_v2(address: *mut u64, len: *mut usize, module: Raw, name: *const c_char);
    cuModuleGetFunctionCount(count: *mut c_uint, module: Raw);
    cuModuleEnumerateFunctions(kernels: *mut Raw, count: c_uint, module: Raw);
    cuFuncLoad(kernel: Raw);
    cuFuncGetModule(module: *mut Raw, kernel: Raw);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_int, kernel: Raw);
    cuFuncSetAttribute(kernel: Raw, attribute: c_int, value: c_int);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, kernel: Raw, threads: c_int, shared: usize);
    cuLaunchKernel(
        kernel: Raw, x: c_uint, y: c_uint, z: c_uint, i: c_uint, j: c_uint, k: c_uint,
        shared: c_uint, stream: Raw, each: List, packed: List
    );
    cuLaunchKernelEx(config: *const LaunchConfig, kernel: Raw, each: List, packed: List);
}

/// NVIDIA's management library, which also sees the GPUs that `CUDA_VISIBLE_DEVICES` hides.
static NVML: LazyLock<Option<Library>> = LazyLock::new(|| open("libnvidia-ml.so.1"));

pub const NVML_P2P_ATOMICS: c_int = 3;
pub const NVML_P2P_OK: c_int = 0;

functions! { NVML, "NVML":
    nvmlInit_v2();
    nvmlShutdown();
    nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, device: *mut Raw);
    nvmlDeviceGetP2PStatus(from: Raw, to: Raw, capability: c_int, status: *mut c_int);
}
