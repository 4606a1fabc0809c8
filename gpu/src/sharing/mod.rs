//! Device memory that the PEs of one machine reach in each other's GPUs.

mod even;
mod range;
pub(crate) mod sharers;
mod whole;

use std::ffi::CStr;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
pub use even::EvenHeaps;
use farput_core::{Bootstrap, Error, Result};
pub(crate) use whole::PeerMappings;
pub use whole::{Exported, SharedBuffer};

/// Virtual memory is reserved and mapped in multiples of this.
pub const GRANULE: usize = 2 << 20;

/// Names a GPU alike in all processes of a machine, whichever GPUs each of them sees.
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
    /// Whether this GPU's atomics on the other's memory are atomic beside the other's own.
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

/// A number for this process. Its ID will not do, since containers number theirs alike.
fn this_process() -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SEED.hash_one(std::process::id())
}

/// Every member's `mine`, by rank.
fn gather<T: Pod>(members: &mut dyn Bootstrap, mine: T) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); members.size()];
    members.all_gather(bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all))?;
    Ok(all)
}

/// Whether every member says yes.
fn all_agree(members: &mut dyn Bootstrap, yes: bool) -> Result<bool> {
    Ok(!gather(members, u8::from(yes))?.contains(&0))
}

/// `outcome`, unless that of another member is an error.
pub fn fail_together<T>(members: &mut dyn Bootstrap, outcome: Result<T>) -> Result<T> {
    let all = gather(members, u8::from(outcome.is_ok()));
    let value = outcome?;
    match all?.iter().position(|&is_ok| is_ok == 0) {
        Some(rank) => Err(Error::FailedElsewhere { pe: members.pe(rank) }),
        None => Ok(value),
    }
}
