//! Queue pairs that kernels post to themselves, on mlx5 NICs. It is for `farput`, and not a promised
//! interface. Not run on a NIC.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use farput_core::{Bootstrap, Error, Region, Result};

use crate::keys::{Table, Target, address_of};
use crate::nic::{Exposed, Memory, Nic};
use crate::{Verbs, connect};

/// One queue pair's memory, as the driver has mapped it.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    /// The queue pair's number.
    pub number: u32,
    /// The send queue, and its slots.
    pub entries: (NonNull<u64>, u32),
    /// The completion queue, and its slots.
    pub completions: (NonNull<u64>, u32),
    /// The count of entries posted.
    pub send_record: NonNull<u32>,
    /// The count of completions taken.
    pub completion_record: NonNull<u32>,
    /// The register, and the bytes from it to the one with which it alternates.
    pub doorbell: (NonNull<u64>, u32),
}

// SAFETY: it only describes memory; whoever dereferences its addresses needs `unsafe`.
unsafe impl Send for Queue {}
// SAFETY: as for `Send`.
unsafe impl Sync for Queue {}

/// A connected queue pair to every PE, to which the transport itself never posts.
pub struct Lane {
    pairs: Box<dyn Exposed>,
    heaps: Vec<Target>,
    heap: Target,
    orders_writes: bool,
    nic: Arc<dyn Nic>,
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.queues().fmt(f)
    }
}

impl Lane {
    /// Connects one, for the segment at offset `heap`. All PEs call this together, and it fails on
    /// all if it fails on one.
    pub fn connect(verbs: &Verbs, heap: u64, pes: &mut dyn Bootstrap) -> Result<Self> {
        let lane = Self::create(verbs, heap, pes.size());
        let numbers = lane.as_ref().map(|lane| lane.queues().iter().map(|q| q.number).collect());
        let (port, options) = (verbs.port(), &verbs.options);
        let paths = connect::paths(port, &verbs.cards, options, numbers.map_err(|e| *e), pes)?;
        let lane = lane?;
        connect::agree(pes, lane.pairs.connect(&paths))?;
        Ok(lane)
    }

    fn create(verbs: &Verbs, heap: u64, size: usize) -> Result<Self> {
        let lanes = verbs.options.queue_pairs + verbs.exposed_lanes.fetch_add(1, Relaxed) + 1;
        connect::check_room(&*verbs.nic, &verbs.cards, verbs.pe, lanes)?;
        let pairs =
            verbs.nic.expose_queues(size).map_err(|error| verbs.registry.explain(error, 0))?;
        let mut table = Table::default();
        verbs.registry.refresh(&mut table);
        let detached = Error::Invalid { rule: "kernels' queue pairs need a heap on every PE" };
        let heaps: Vec<Target> =
            (0..size).map(|pe| table.target(pe, heap).ok_or(detached)).collect::<Result<_>>()?;
        let key = verbs.registry.segment_key(heap).ok_or(detached)?;
        let (heap, orders_writes) =
            (Target { key, ..heaps[verbs.pe] }, verbs.options.ordered_writes);
        Ok(Self { pairs, heap, heaps, orders_writes, nic: verbs.nic.clone() })
    }

    /// One for each PE.
    pub fn queues(&self) -> &[Queue] {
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
