//! The few things that differ between GPU vendors.

use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::{Error, Region, Result};

use crate::{AtomicUnit, CompileError, Exported, GpuId, Kernels, Link, VirtualMemory};

/// One GPU's memory. Device addresses are plain numbers. Every call is complete when it returns,
/// and none but the freeing ones waits for a kernel.
///
/// # Safety
///
/// Memory from the allocating methods is as long as asked, aligned to 256 bytes, and valid until it
/// is freed. Each method does what it says to exactly the bytes named.
pub unsafe trait Platform: Send + Sync + std::fmt::Debug {
    /// Host memory that the GPU reaches too, coherently. It need not be zeroed.
    fn allocate_pinned(&self, len: usize) -> Result<Region>;

    /// Frees pinned memory.
    ///
    /// # Safety
    ///
    /// `region` came from [`allocate_pinned`](Self::allocate_pinned), and nothing uses it again.
    unsafe fn free_pinned(&self, region: Region);

    /// Zeroed memory of the GPU's own.
    fn allocate_device(&self, len: usize) -> Result<u64>;

    /// Frees memory of the GPU's own.
    ///
    /// # Safety
    ///
    /// `address` came from [`allocate_device`](Self::allocate_device) with this length, and nothing
    /// uses it again.
    unsafe fn free_device(&self, address: u64, len: usize);

    /// Where the CPU loads and stores an allocation from [`allocate_device`](Self::allocate_device),
    /// if it can. Each side sees the other's writes there only across a [`flush`](Self::flush).
    fn host_view(&self, address: u64) -> Option<NonNull<u8>> {
        let _ = address;
        None
    }

    /// Lets the GPU reach host pages, and returns its address for them. Calls nest.
    ///
    /// # Safety
    ///
    /// The pages stay mapped until they are unregistered.
    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<u64>;

    /// Like `register`, for the pages of a device's registers, such as a NIC's doorbell.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn register_io(&self, host: NonNull<u8>, len: usize) -> Result<u64> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.register(host, len) }
    }

    /// Undoes one [`register`](Self::register).
    ///
    /// # Safety
    ///
    /// No kernel uses the pages through that registration again.
    unsafe fn unregister(&self, host: NonNull<u8>);

    /// Copies from the host to the GPU.
    ///
    /// # Safety
    ///
    /// Both ranges are valid.
    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()>;

    /// Copies from the GPU to the host.
    ///
    /// # Safety
    ///
    /// Both ranges are valid.
    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()>;

    /// Makes the CPU and the GPU see each other's accesses to device memory that the CPU has mapped.
    /// On AMD's GPUs it is the HDP flush. It never calls the driver, so a proxy may call it.
    fn flush(&self) {}

    /// Copies within the memory that this GPU reaches.
    ///
    /// # Safety
    ///
    /// Both ranges are valid, and they are disjoint.
    unsafe fn copy_between(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let _ = (to, from, len);
        Err(NO_SHARING)
    }

    /// Whether the GPU's address for registered memory is always the host's, so that neighbouring
    /// registrations make one range.
    fn keeps_host_addresses(&self) -> bool {
        false
    }

    /// Whether `address` may be device memory of this kind of platform. A platform whose copies
    /// dereference any address unchecked must override this.
    fn owns(&self, address: u64) -> bool {
        let _ = address;
        true
    }

    /// Whether a copy or a launch may be held up behind running kernels.
    fn may_block(&self) -> bool {
        true
    }

    /// How many multiprocessors, or compute units, the GPU has.
    fn multiprocessors(&self) -> Result<u32> {
        Ok(1)
    }

    /// The id by which the machine's other PEs know this GPU.
    fn id(&self) -> Result<GpuId> {
        Ok(GpuId::default())
    }

    /// How this GPU reaches the memory of `peer`, which may be itself.
    fn link_to(&self, peer: GpuId) -> Link {
        if self.id() == Ok(peer) { Link::SAME_GPU } else { Link::NONE }
    }

    /// Its virtual-memory calls, if it has them.
    fn virtual_memory(self: Arc<Self>) -> Option<Arc<dyn VirtualMemory>> {
        None
    }

    /// Loads the unit that executes the host's atomics on this GPU's memory.
    fn atomic_unit(self: Arc<Self>) -> Result<Box<dyn AtomicUnit>> {
        Err(NO_SHARING)
    }

    /// Compiles source that may include the device header, and loads it.
    fn kernels(
        self: Arc<Self>,
        source: &str,
        options: &[&str],
    ) -> Result<Box<dyn Kernels>, CompileError> {
        let _ = (source, options);
        Err(Error::Unsupported {
            what: "a stream on this platform",
            remedy: "use a CUDA or HIP GPU",
        }
        .into())
    }

    /// Describes a whole allocation from [`allocate_device`](Self::allocate_device) for another PE.
    fn export(&self, address: u64) -> Result<Exported> {
        let _ = address;
        Err(NO_SHARING)
    }

    /// Opens another PE's allocation, and returns this GPU's address for it.
    fn import(&self, exported: &Exported) -> Result<u64> {
        let _ = exported;
        Err(NO_SHARING)
    }

    /// Undoes an [`import`](Self::import) that gave `address`.
    ///
    /// # Safety
    ///
    /// Nothing uses the address again.
    unsafe fn close(&self, exported: &Exported, address: u64) {
        let _ = (exported, address);
    }
}

const NO_SHARING: Error =
    Error::Unsupported { what: "a device heap on this platform", remedy: "set FARPUT_HEAP=host" };
