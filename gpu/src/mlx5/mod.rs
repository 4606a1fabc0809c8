//! The host's side of kernels that post to an mlx5 NIC themselves. It is for `farput` and its
//! tests, and not a promised interface. Not run on a NIC.

pub(crate) mod layout;
mod pages;
mod pair;
mod posting;

use farput_core::{Region, Result};
pub use pair::Pair;
pub use posting::{Counters, Posting};

/// Registered memory, as the NIC names it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keyed {
    /// Its first byte.
    pub address: u64,
    /// The local key of this PE's memory, or the remote key of a peer's.
    pub key: u32,
}

/// Keeps memory registered.
pub type Registration = Box<dyn Send + Sync>;

/// A queue pair to every PE, which one device context at a time posts to.
///
/// # Safety
///
/// The pairs' memory is valid while `self` lives. Only the NIC and the context write to it, and the
/// NIC does what its entries say and no more.
pub unsafe trait Lane: Send + Sync {
    /// One for each PE.
    fn pairs(&self) -> &[Pair];

    /// This PE's heap, with its local key.
    fn heap(&self) -> Keyed;

    /// The most bytes of one write or read, below 2 GiB.
    fn largest_transfer(&self) -> u32;

    /// Whether the fabric is known to place each pair's writes in order.
    fn orders_writes(&self) -> bool;

    /// Whether the doorbells are a device's registers, and not ordinary memory.
    fn has_registers(&self) -> bool;

    /// Lets entries name host memory as their local side.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the registration is dropped.
    unsafe fn register(&self, region: &Region) -> Result<(Keyed, Registration)>;

    /// Makes the pair to `pe` fail all its entries at once, from now on.
    fn abandon(&self, pe: usize);
}

/// Whether no entry of `lane` is still to complete or fail, so that a new context may have it.
pub fn is_idle(lane: &dyn Lane) -> bool {
    // SAFETY: the lane vouches for its pairs.
    lane.pairs().iter().all(|pair| unsafe { pair.progress() } != pair::Progress::Pending)
}
