//! How a [`Platform`](crate::Platform) names other GPUs, and shares memory with them.

use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use farput_core::Result;

/// Virtual memory is reserved and mapped in multiples of this.
pub const GRANULE: usize = 2 << 20;

/// Identifies a GPU in the same way in all processes of a machine, whichever GPUs each of them
/// sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct GpuId([u8; 24]);

impl GpuId {
    /// The GPU at this place on the bus.
    pub fn new(pci_address: &str) -> Self {
        let mut text = [0; 24];
        text[..23].iter_mut().zip(pci_address.bytes()).for_each(|(to, from)| *to = from);
        Self(text)
    }

    /// Its place on the bus.
    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}

/// How one GPU reaches another's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Whether this process sees the other GPU, and has peer access to it.
    pub is_visible: bool,
    /// Whether this GPU's atomics on the other's memory are atomic with respect to the other's own.
    pub atomics: bool,
}

impl Link {
    /// A GPU's link to itself.
    pub const SAME_GPU: Self = Self { is_visible: true, atomics: true };
    /// Nothing is known to work.
    pub const NONE: Self = Self { is_visible: false, atomics: false };
}

/// A GPU whose addresses are reserved first, and given memory later. Addresses and lengths are
/// multiples of [`GRANULE`]. Reservations and mappings belong to the process, not to one GPU.
///
/// # Safety
///
/// Each method does what it says to exactly the range named.
pub unsafe trait VirtualMemory: Send + Sync + std::fmt::Debug {
    /// How many bytes of memory the GPU has.
    fn total(&self) -> Result<usize>;

    /// Reserves addresses, and returns the first.
    fn reserve(&self, len: usize) -> Result<u64>;

    /// Gives a whole reservation back.
    ///
    /// # Safety
    ///
    /// Nothing is mapped in it, and nothing uses it again.
    unsafe fn unreserve(&self, start: u64, len: usize);

    /// Maps new, zeroed memory for this GPU, and returns a file by which other processes import it.
    ///
    /// # Safety
    ///
    /// The range is reserved, and not mapped.
    unsafe fn create(&self, address: u64, len: usize) -> Result<OwnedFd>;

    /// Maps what another process has created, but [allows](Self::allow) no GPU to reach it yet.
    ///
    /// # Safety
    ///
    /// The range is reserved, not mapped, and as long as that memory.
    unsafe fn import(&self, address: u64, len: usize, file: BorrowedFd<'_>) -> Result<()>;

    /// Lets this GPU load and store a mapping.
    ///
    /// # Safety
    ///
    /// The range is one whole mapping.
    unsafe fn allow(&self, address: u64, len: usize) -> Result<()>;

    /// Waits for all of this process's kernels on the GPU, which [`unmap`](Self::unmap) does not.
    fn wait_for_kernels(&self) {}

    /// Removes a mapping. Its memory is freed once no process has it mapped.
    ///
    /// # Safety
    ///
    /// The range is one whole mapping, which nothing uses again.
    unsafe fn unmap(&self, address: u64, len: usize);
}

/// Device memory as another PE of this machine can open it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exported {
    process: u64,
    pub(crate) gpu: u64,
    pub(crate) address: u64,
    pub(crate) handle: [u8; 64],
}

impl Exported {
    pub(crate) fn new(gpu: usize, address: u64, handle: [u8; 64]) -> Self {
        Self { process: this_process(), gpu: gpu as u64, address, handle }
    }

    /// Whether this process exported it. A process cannot open its own handles, and has no need to.
    pub(crate) fn is_ours(&self) -> bool {
        self.process == this_process()
    }
}

/// A random number that identifies this process. A process ID will not do, since processes in
/// different containers can have the same one.
pub(crate) fn this_process() -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SEED.hash_one(std::process::id())
}
