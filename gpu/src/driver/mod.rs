//! One GPU, its memory and its kernels, written once over a vendor's [`Driver`].

mod atomic;
pub(crate) mod compile;
mod kernel_cache;
mod launch;
pub(crate) mod memory;
mod nesting;
mod program;
pub(crate) mod release;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Debug;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use farput_core::{Error, Result};
use nesting::Nesting;
pub use program::Program;
pub use stream::Stream;

use crate::{CompileError, Grid, Link, VirtualMemory};

/// A driver's handle of a stream, a module or a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Raw(pub *mut c_void);

// SAFETY: both drivers are thread-safe, and nothing else dereferences a handle.
unsafe impl Send for Raw {}
// SAFETY: as for `Send`.
unsafe impl Sync for Raw {}

/// What a stream is for. No such stream synchronises with the default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamUse {
    /// The application's kernels.
    Kernels,
    /// The library's copies, which must not queue behind a kernel that waits for them.
    Copies,
    /// The host's atomics. They may wait for room on the GPU, so copies must not queue behind them.
    Atomics,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

/// A kernel's arguments.
#[derive(Clone, Copy, Debug)]
pub enum Arguments<'a> {
    /// Laid out as the fields of a C structure.
    Packed(&'a [u64]),
    /// The bytes of each parameter.
    Each(&'a [&'a [u8]]),
}

/// A vendor's calls for one GPU. Each method wraps the corresponding driver call, and all but the
/// first three need the GPU to be [current](Self::enter).
///
/// # Safety
///
/// Allocations are as long as asked and aligned to 256 bytes, and each method touches only what it
/// is given. In turn, whoever calls an unsafe method passes live handles and valid memory.
pub unsafe trait Driver: Send + Sync + Debug + Sized + 'static {
    /// Keeps the GPU current on this thread, and then restores the one before it.
    type Current;
    /// What to change when there is no GPU with the number that was asked for.
    const TOO_FEW_GPUS: &'static str;

    fn count() -> Result<usize>;
    /// The GPU's context lasts at least until this is dropped.
    fn open(ordinal: usize) -> Result<Self>;
    fn enter(&self) -> Result<Self::Current>;

    fn name(&self) -> Result<String>;
    fn pci_address(&self) -> Result<String>;
    fn multiprocessors(&self) -> Result<u32>;
    /// How this GPU reaches another, which may be hidden from this process.
    fn link_to(&self, pci_address: &CStr) -> Link;

    fn allocate_pinned(&self, len: usize) -> Result<NonNull<u8>>;
    unsafe fn free_pinned(&self, host: *mut c_void) -> Result<()>;
    fn allocate_device(&self, len: usize) -> Result<u64>;
    unsafe fn free_device(&self, address: u64) -> Result<()>;
    /// `is_io` says that the pages are a device's registers.
    unsafe fn register(&self, host: NonNull<u8>, len: usize, is_io: bool) -> Result<()>;
    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()>;
    /// The GPU's address for pinned or registered memory.
    unsafe fn device_address(&self, host: NonNull<u8>) -> Result<u64>;
    /// Whether `device_address` always equals the host's address.
    fn keeps_host_addresses(&self) -> bool;
    fn is_device_memory(&self, address: u64) -> bool;
    unsafe fn zero(&self, stream: Raw, address: u64, len: usize) -> Result<()>;
    unsafe fn copy(
        &self,
        stream: Raw,
        way: Direction,
        to: u64,
        from: u64,
        len: usize,
    ) -> Result<()>;
    /// Whether the CPU can load and store device memory, at the GPU's own addresses.
    fn maps_device_memory(&self) -> bool {
        false
    }
    /// As [`Platform::flush`](crate::Platform::flush). The GPU need not be current.
    fn flush(&self) {}

    /// A handle with which another process opens a whole allocation.
    fn export(&self, address: u64) -> Result<[u8; 64]>;
    fn import(&self, handle: [u8; 64]) -> Result<u64>;
    unsafe fn close(&self, address: u64) -> Result<()>;
    /// Lets this GPU reach the allocations that this process has made on `peer`.
    fn enable_peer(&self, peer: &Self) -> Result<()>;
    fn virtual_memory(gpu: Arc<Gpu<Self>>) -> Option<Arc<dyn VirtualMemory>>;

    fn create_stream(&self, purpose: StreamUse) -> Result<Raw>;
    unsafe fn synchronize(&self, stream: Raw) -> Result<()>;
    unsafe fn has_ended(&self, stream: Raw) -> Result<bool>;
    unsafe fn destroy_stream(&self, stream: Raw) -> Result<()>;

    /// Compiles source that may include the device header, for this GPU.
    fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>, CompileError>;
    /// An image that holds the kernel `farput_atomic`.
    fn atomic_image(&self) -> Result<Vec<u8>>;
    unsafe fn load(&self, image: &[u8]) -> Result<Raw>;
    unsafe fn unload(&self, module: Raw) -> Result<()>;
    unsafe fn kernel(&self, module: Raw, name: &CStr) -> Result<Raw>;
    /// Does now whatever would make the kernel's first launch wait for running kernels.
    unsafe fn prepare(&self, kernel: Raw) -> Result<()>;
    /// How many blocks of this shape fit on one multiprocessor.
    unsafe fn occupancy(&self, kernel: Raw, threads: i32, shared_bytes: u32) -> Result<i32>;
    unsafe fn launch(
        &self,
        stream: Raw,
        kernel: Raw,
        grid: Grid,
        arguments: Arguments<'_>,
    ) -> Result<()>;
}

/// One GPU of either vendor. Its memory and kernels mix freely with those of the vendor's runtime
/// and of other libraries.
#[derive(Debug)]
pub struct Gpu<D: Driver> {
    pub(crate) driver: Arc<D>,
    ordinal: usize,
    /// The stream of the library's own copies.
    copies: Raw,
    registered: Nesting,
    /// The other GPUs whose memory this one reaches. A driver resets a GPU when its last reference
    /// is dropped, so these keep a peer's GPU alive after the PE that used it has ended.
    peers: Mutex<HashMap<usize, D>>,
}

impl<D: Driver> Gpu<D> {
    /// How many GPUs there are, or why none can be used.
    pub fn count() -> Result<usize> {
        D::count()
    }

    /// Opens the GPU with this number.
    pub fn new(ordinal: usize) -> Result<Arc<Self>> {
        let (need, limit) = (ordinal.saturating_add(1) as u64, D::count()? as u64);
        if need > limit {
            return Err(Error::Limit { what: "GPUs", need, limit, remedy: D::TOO_FEW_GPUS });
        }
        let driver = Arc::new(D::open(ordinal)?);
        let copies = driver.enter().and_then(|_current| driver.create_stream(StreamUse::Copies))?;
        let (registered, peers) = Default::default();
        advise_on_timeouts();
        Ok(Arc::new(Self { driver, ordinal, copies, registered, peers }))
    }

    /// Its number.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its name, such as "NVIDIA H100 80GB HBM3".
    pub fn name(&self) -> Result<String> {
        self.with(D::name)
    }

    /// Its place on the bus, such as "0000:3b:00.0".
    pub fn pci_address(&self) -> Result<String> {
        self.with(D::pci_address).map(|address| address.to_lowercase())
    }

    /// How many multiprocessors, or compute units, it has.
    pub fn multiprocessors(&self) -> Result<u32> {
        self.with(D::multiprocessors)
    }

    /// Makes driver calls with this GPU current.
    pub(crate) fn with<T>(&self, calls: impl FnOnce(&D) -> Result<T>) -> Result<T> {
        let _current = self.driver.enter()?;
        calls(&self.driver)
    }

    /// Calls `queue` to put work on the library's own stream, and waits for that work.
    pub(crate) fn complete(&self, queue: impl FnOnce(&D, Raw) -> Result<()>) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        let wait = |driver: &D| unsafe { driver.synchronize(self.copies) };
        self.with(|driver| queue(driver, self.copies).and_then(|()| wait(driver)))
    }

    /// Frees a driver resource, without waiting long for running kernels. Errors are ignored, since
    /// one would only mean that the context is gone, and all its resources with it.
    pub(crate) fn release(&self, call: impl FnOnce(&D) -> Result<()> + Send + 'static) {
        let driver = self.driver.clone();
        release::soon(move || driver.enter().and_then(|_current| call(&driver)).unwrap_or(()));
    }
}

impl<D: Driver> Drop for Gpu<D> {
    fn drop(&mut self) {
        let (copies, peers) = (self.copies, std::mem::take(&mut self.peers));
        // Dropping the peers in this task keeps them alive until earlier releases of their memory
        // are done.
        self.release(move |driver| {
            let _peers = peers;
            // SAFETY: the stream is ours, and every copy on it has ended.
            unsafe { driver.destroy_stream(copies) }
        });
    }
}

/// Runs a driver's start-up, which opens files and starts threads that the program did not ask for.
pub(crate) fn starting<T>(call: impl FnOnce() -> T) -> T {
    let _standard = farput_os::descriptor::hold_standard();
    farput_os::thread::adopting(call)
}

/// The value that a driver call writes through its argument.
pub(crate) fn returned<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: each call that is passed here writes the value when it succeeds.
    Ok(unsafe { value.assume_init() })
}

/// The text that `call` writes to a buffer, whose address and length it is given.
pub(crate) fn written(call: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut text = [0_u8; 256];
    call(text.as_mut_ptr().cast(), text.len() as i32 - 1)?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

/// A driver's constant string, or `None` for null.
///
/// # Safety
///
/// `text` is null, or a C string that lasts as long as the process.
pub(crate) unsafe fn static_text(text: *const c_char) -> Option<&'static str> {
    // SAFETY: the caller vouches for the string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?.to_str().ok()
}

/// Whether a call succeeded, where the error `code` only means "no".
pub(crate) fn unless_code(outcome: Result<()>, code: i32) -> Result<bool> {
    match outcome {
        Err(Error::System { code: given, .. }) if given == code => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

pub(crate) fn c_string(text: &str) -> Result<CString> {
    CString::new(text).or(Err(Error::Invalid { rule: "source text and names cannot hold a NUL" }))
}

pub(crate) fn non_null(pointer: *mut c_void) -> Result<NonNull<u8>> {
    NonNull::new(pointer.cast()).ok_or(Error::Invalid { rule: "GPU memory cannot be empty" })
}

impl Arguments<'_> {
    /// Calls `launch` with the two lists that CUDA's and HIP's launches take, of which one is null.
    /// The vendors differ only in the tag `end`, which closes the second.
    pub(crate) fn as_lists<T>(
        self,
        end: usize,
        launch: impl FnOnce(*mut *mut c_void, *mut *mut c_void) -> T,
    ) -> T {
        const POINTER: usize = 1;
        const SIZE: usize = 2;
        let (none, tag) = (std::ptr::null_mut(), std::ptr::without_provenance_mut::<c_void>);
        match self {
            Self::Each(arguments) => {
                let mut pointers: Vec<*mut c_void> =
                    arguments.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
                launch(pointers.as_mut_ptr(), none)
            }
            Self::Packed(words) => {
                let (buffer, mut size) = (words.as_ptr().cast_mut().cast(), size_of_val(words));
                let mut list = [tag(POINTER), buffer, tag(SIZE), (&raw mut size).cast(), tag(end)];
                launch(none, list.as_mut_ptr())
            }
        }
    }
}

/// Adds to this process's later timeout errors a hint of how the GPU's driver may have caused them.
fn advise_on_timeouts() {
    farput_core::Topic::SlowTransfer.advise(
        &"in device memory, the likely cause is a running kernel that fills the GPU, or that the \
          driver is waiting for in order to free memory or load code",
    );
    farput_core::Topic::SlowKernel.advise(
        &"if that is up to a kernel, it has likely not started: kernels that wait for each other \
          must all fit on the GPU, be loaded beforehand and have a hardware queue each, and no \
          GPU memory may be freed meanwhile",
    );
}
