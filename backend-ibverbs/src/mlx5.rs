//! Queue pairs that kernels post to themselves, on mlx5 NICs. The job passes them on to
//! `farput-gpu`. Not run on a NIC.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farput_core::{Bootstrap, Error, Region, Result};

use crate::connect;
use crate::keys::{KeyTable, Target, address_of};
pub use crate::nic::Mlx5Queue;
use crate::nic::{Memory, Mlx5Queues, Nic};
use crate::transport::Verbs;

/// A connected queue pair to every PE, to which the transport itself never posts.
pub struct QueueSet {
    pairs: Box<dyn Mlx5Queues>,
    heaps: Vec<Target>,
    heap: Target,
    orders_writes: bool,
    nic: Arc<dyn Nic>,
}

impl fmt::Debug for QueueSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.queues().fmt(f)
    }
}

impl QueueSet {
    /// Connects one, for the segment at offset `heap`. All PEs call this together, and it fails on
    /// all if it fails on one.
    pub fn connect(verbs: &Verbs, heap: u64, pes: &mut dyn Bootstrap) -> Result<Self> {
        let queue_set = Self::create(verbs, heap, pes.size());
        let numbers = queue_set
            .as_ref()
            .map(|queue_set| queue_set.queues().iter().map(|q| q.number).collect());
        let (port, options) = (verbs.port(), &verbs.pool.options);
        let paths = connect::paths(port, &verbs.port_infos, options, numbers.map_err(|e| *e), pes)?;
        let queue_set = queue_set?;
        connect::agree(pes, queue_set.pairs.connect(&paths))?;
        Ok(queue_set)
    }

    fn create(verbs: &Verbs, heap: u64, size: usize) -> Result<Self> {
        let options = &verbs.pool.options;
        let of_host =
            if options.first_use_channel(size).is_some() { 0 } else { options.queue_pairs };
        let queue_sets = of_host + verbs.kernel_queue_sets.fetch_add(1, Relaxed) + 1;
        connect::check_room(&*verbs.nic, &verbs.port_infos, verbs.pool.pe, queue_sets)?;
        let pairs = verbs
            .nic
            .create_mlx5_queues(size)
            .map_err(|error| verbs.pool.registry.explain(error, 0))?;
        let mut table = KeyTable::default();
        verbs.pool.registry.refresh(&mut table);
        let detached = Error::Invalid { rule: "kernels' queue pairs need a heap on every PE" };
        let heaps: Vec<Target> =
            (0..size).map(|pe| table.target(pe, heap).ok_or(detached)).collect::<Result<_>>()?;
        let key = verbs.pool.registry.segment_key(heap).ok_or(detached)?;
        let (heap, orders_writes) =
            (Target { key, ..heaps[verbs.pool.pe] }, verbs.pool.options.ordered_writes);
        Ok(Self { pairs, heap, heaps, orders_writes, nic: verbs.nic.clone() })
    }

    /// One for each PE.
    pub fn queues(&self) -> &[Mlx5Queue] {
        self.pairs.queues()
    }

    /// As [`Options::ordered_writes`](crate::Options::ordered_writes).
    pub fn orders_writes(&self) -> bool {
        self.orders_writes
    }

    /// The address of this PE's heap, and its local key.
    pub fn local_heap(&self) -> (u64, u32) {
        (self.heap.address, self.heap.key)
    }

    /// The address of `pe`'s heap, and its remote key.
    pub fn remote_heap(&self, pe: usize) -> (u64, u32) {
        (self.heaps[pe].address, self.heaps[pe].key)
    }

    /// Registers host memory, to which peers get no access. Returns its address and local key, and
    /// what keeps it registered.
    ///
    /// # Safety
    ///
    /// The memory stays valid until that is dropped.
    pub unsafe fn register(&self, region: &Region) -> Result<((u64, u32), Box<dyn Send + Sync>)> {
        let host =
            region.host.ok_or(Error::Invalid { rule: "only host memory can be registered" })?;
        let memory =
            Memory { address: address_of(host), len: region.len, dma_buf: None, remote: false };
        // SAFETY: the caller's promise is passed on.
        let keys = unsafe { self.nic.register(memory) }?;
        Ok(((memory.address, keys.local), Box::new(keys)))
    }

    /// Makes the pair to `pe` fail all its entries at once, from now on.
    pub fn abandon(&self, pe: usize) {
        self.pairs.fail(pe);
    }
}
