//! Connected queue pairs, and lending them to one device context after another.

use std::sync::{Arc, Mutex};

use farput_core::{AtomicOp, Error, Region, Result, World};

use super::pair::{Keyed, Pair, Progress};
use crate::locked;

/// Keeps memory registered.
pub type Registration = Box<dyn Send + Sync>;

/// A queue pair to every PE, which one device context at a time posts to.
///
/// # Safety
///
/// The pairs' memory is valid while `self` lives. Only the NIC and the context write to it, and the
/// NIC does what its entries say and no more.
pub unsafe trait QueueSet: Send + Sync {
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

type Free = Arc<Mutex<Vec<Arc<dyn QueueSet>>>>;

/// A PE's queue sets. They must all exist for peers' kernels, even if this PE's kernels use none.
#[derive(Default)]
pub struct Pool {
    free: Free,
    count: usize,
}

impl Pool {
    /// Calls `connect` for each of `count` queue sets. All PEs call it together.
    pub fn connect(
        count: usize,
        world: &World<'_>,
        mut connect: impl FnMut() -> Result<Arc<dyn QueueSet>>,
    ) -> Result<Self> {
        let checked = |_| {
            let queue_set = connect()?;
            // Kernels leave 64-bit atomics to the NIC, so everyone else must too.
            if !world.capabilities().atomics64.contains(AtomicOp::CompareSwap) {
                let what = "posting from kernels to a NIC that has no atomics";
                return Err(Error::Unsupported { what, remedy: "set FARPUT_MLX5=off" });
            }
            queue_set.pairs().iter().try_for_each(Pair::check).map(|()| queue_set)
        };
        let free = (0..count).map(checked).collect::<Result<_>>()?;
        Ok(Self { free: Arc::new(Mutex::new(free)), count })
    }

    /// Lends a queue set on which nothing is in flight. Returns `None` if the pool was created
    /// empty.
    pub fn lease(&self) -> Result<Option<Lease>> {
        // SAFETY: a queue set vouches for its pairs.
        let is_idle = |pair: &Pair| unsafe { pair.progress() } != Progress::Pending;
        let mut free = locked(&self.free);
        match free.iter().position(|queue_set| queue_set.pairs().iter().all(is_idle)) {
            Some(nth) => Ok(Some(Lease { queue_set: free.remove(nth), pool: self.free.clone() })),
            None if self.count == 0 => Ok(None),
            None => Err(Error::Limit {
                what: "device contexts that post to the NIC, open or with entries in flight",
                need: self.count as u64 + 1,
                limit: self.count as u64,
                remedy: "raise FARPUT_MLX5",
            }),
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("count", &self.count).finish_non_exhaustive()
    }
}

/// The sole use of one queue set, which goes back to its [`Pool`] when this is dropped.
pub struct Lease {
    pub(super) queue_set: Arc<dyn QueueSet>,
    pool: Free,
}

impl Drop for Lease {
    fn drop(&mut self) {
        locked(&self.pool).push(self.queue_set.clone());
    }
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.queue_set.pairs().fmt(f)
    }
}
