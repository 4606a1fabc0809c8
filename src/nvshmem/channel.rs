//! The memory that NVSHMEM's kernels share with the host, and the proxy that serves it.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use farput_core::queue::{Queues, Ring, Shape};
use farput_core::{Allocator, Awaited, Buffers, Element, Error as CoreError, Region, Slice};
use farput_gpu::reach::place_in_heap;
use farput_gpu::{Buffer, Pinned, Platform};

use super::format::wire::{self, RING_BYTES};
use super::format::{Counters, Notice, Nvshmem, TimeoutRecord};
use super::guard::{Guard, find_trouble};
use super::module::Resources;
use super::{Options, Version};
use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::{Error, Result};

/// How many fetches and scalar gets are in flight. More wait for a slot.
const SLOTS: usize = 1 << 14;
/// With each slot goes room for 32 scalars, for a warp that gets neighbouring ones.
const WARP_BYTES: usize = 32 * 8;
/// Kernels look a PE up unchecked. With this many entries on each side of PE 0's, a wrong number
/// finds no heap, and goes to the proxy, which reports it.
const NAMEABLE_PES: usize = 1 << 16;
/// When a kernel built with `NVSHMEM_TIMEOUT_DEVICE_POLLING` reports a wait.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(10);

const NO_ATOMICS: CoreError = CoreError::Unsupported {
    what: "an atomic or a signal's add between GPUs that lack peer atomics, as over PCIe,",
    remedy: "set FARPUT_HEAP=host, where the proxy executes them",
};

/// Pinned memory that leaves room after a ring for the regions which 3.8.0 writes there.
#[derive(Clone, Debug)]
struct RingMemory(Pinned, Version);

// SAFETY: a region is the pinned allocator's, and at least as long as asked.
unsafe impl Allocator for RingMemory {
    fn allocate(&self, layout: Layout) -> farput_core::Result<Region> {
        let has_regions = layout.size() as u64 == RING_BYTES && self.1 != Version::V3_4_5;
        let len = layout.size() * if has_regions { 1 + wire::Region::WORDS } else { 1 };
        self.0.allocate(Layout::from_size_align(len, layout.align()).expect("it is 20 MiB at most"))
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.release(region) }
    }
}

/// What the proxy borrows.
#[derive(Debug)]
struct Memory {
    platform: Arc<dyn Platform>,
    queues: Queues<RingMemory, Nvshmem>,
    /// The heap, the slots, and their room for warps: all that a request may name as local.
    buffers: Vec<Region>,
    /// Why the module has stopped. The first cause stays.
    cause: OnceLock<CoreError>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the kernels have ended, and the third buffer came from this platform.
        self.buffers.get(2).inspect(|&&warps| unsafe { self.platform.free_pinned(warps) });
    }
}

#[derive(Debug)]
pub(super) struct Channel {
    proxy: Option<ProxyThread>,
    memory: Arc<Memory>,
    /// For each PE, the address at which kernels reach its heap, or 0.
    peers: (Vec<u64>, Buffer<u64>),
    refuses_atomics: bool,
    instance: Arc<Instance>,
}

impl Channel {
    /// `sync` is the array in which NVSHMEM's collectives wait. It is not freed before this is dropped.
    pub fn new(
        instance: &Arc<Instance>,
        platform: &Arc<dyn Platform>,
        version: Version,
        options: Options,
        sync: Slice<'_, u64>,
    ) -> Result<Self> {
        let heap = instance.world().heap();
        // On device heaps kernels send nothing, and use only the counters.
        let mut shape = Shape::new(1, 8);
        if heap.region.host.is_some() {
            (shape.units, shape.replies) = (RING_BYTES as usize / 8, SLOTS);
        }
        let queues = Queues::new(RingMemory(Pinned(platform.clone()), version), shape)?;
        let (platform, cause) = (platform.clone(), OnceLock::new());
        let mut memory = Memory { platform, queues, buffers: vec![], cause };
        let peers = match heap.region.host {
            Some(_) => map_host_heaps(instance, &mut memory, options.direct)?,
            None => device_heaps(instance)?,
        };
        let mut table = vec![0; 2 * NAMEABLE_PES];
        table[NAMEABLE_PES..][..peers.len()].copy_from_slice(&peers);
        let table = Buffer::from_slice(&memory.platform, &table)?;
        let (memory, instance) = (Arc::new(memory), instance.clone());
        let refuses_atomics = heap.region.host.is_none()
            && (options.without_peer_atomics || !instance.device_heap.has_peer_atomics());
        let mut channel =
            Self { proxy: None, memory, peers: (peers, table), refuses_atomics, instance };
        if heap.region.host.is_some() && !options.unserved {
            channel.serve(version, place_in_heap(channel.instance.world(), sync)?, sync.len())?;
        }
        Ok(channel)
    }

    /// Starts the proxy. The collectives' array has `sync_len` words, `sync_at` bytes into the heap.
    fn serve(&mut self, version: Version, sync_at: u64, sync_len: usize) -> Result<()> {
        // A kernel that is let out of its waits goes on with wrong values, so it must reach no peer.
        let may_release = self.peers().iter().filter(|&&heap| heap != 0).count() == 1;
        let memory = self.memory.clone();
        self.proxy = Some(ProxyThread::for_ring(&self.instance, 0, move |server| {
            let world = server.instance().world();
            let heap = world.heap();
            let sync = heap.region.host.filter(|_| may_release).map(|host| -> &[AtomicU64] {
                // SAFETY: the array is in the heap, which peers and kernels too reach as atomics.
                unsafe {
                    NonNull::slice_from_raw_parts(host.add(sync_at as usize).cast(), sync_len)
                        .as_ref()
                }
            });
            let format = Nvshmem::for_kernels(version, heap.start, heap.region.len as u64);
            let consumer = memory.queues.consumer(0, format)?;
            let wrap = |proxy| Guard::new(proxy, world, &memory.cause, sync);
            // SAFETY: none of the buffers is ever behind a plain reference.
            unsafe { server.drain(consumer, Buffers::Within(&memory.buffers), wrap) }
        })?);
        Ok(())
    }

    pub fn ring(&self) -> Ring<'_> {
        self.memory.queues.ring(0).expect("there is one")
    }

    pub fn peers(&self) -> &[u64] {
        &self.peers.0
    }

    fn heap_address(&self) -> u64 {
        self.peers()[self.instance.world().pe()]
    }

    pub fn address<T: Element>(&self, array: Slice<'_, T>) -> farput_core::Result<u64> {
        Ok(self.heap_address() + place_in_heap(self.instance.world(), array)?)
    }

    pub fn resources(&self, sync: u64, tables: &Buffer<u8>, teams: &Buffer<i32>) -> Resources {
        let (world, memory) = (self.instance.world(), &self.memory);
        let ring = memory.queues.device_addresses(0).expect("pinned memory has a device address");
        let counter = |index: usize| ring.counters + 8 * index as u64;
        let warps = memory.buffers.get(2).and_then(|warps| warps.device);
        Resources {
            pe: world.pe() as u64,
            size: world.size() as u64,
            heap: self.heap_address(),
            heap_size: world.heap().region.len as u64,
            peers: self.peers.1.address() + 8 * NAMEABLE_PES as u64,
            teams: teams.address(),
            sync,
            tables: tables.address(),
            ring: warps.map_or(0, |_| ring.words),
            slots: ring.replies,
            slot_bytes: 16 * SLOTS as u64,
            warp_slots: warps.unwrap_or(0),
            complete: counter(Counters::COMPLETE),
            quiet_issue: counter(Counters::QUIET_ISSUE),
            quiet_ack: counter(Counters::QUIET_ACK),
            consistency_issue: counter(Counters::CONSISTENCY_ISSUE),
            consistency_ack: counter(Counters::CONSISTENCY_ACK),
            exit_state: counter(Counters::EXIT_STATE),
            exit_status: counter(Counters::EXIT_STATUS),
            timeout: counter(Counters::TIMEOUT),
            refusal: if self.refuses_atomics { counter(Counters::REFUSAL) } else { 0 },
        }
    }

    /// Stops the module, unless something else has already.
    pub fn stop(&self, cause: CoreError) {
        let _ = self.memory.cause.set(cause);
    }

    pub fn check(&self) -> Result<()> {
        let (world, ring) = (self.instance.world(), self.ring());
        world.notice_failures();
        find_trouble(world, &ring).into_iter().for_each(|cause| self.stop(cause));
        let cause = self.memory.cause.get().copied();
        match (cause, Counters::of(&ring).notice()) {
            (Some(CoreError::Stopped), Some(Notice::Exit(status))) => {
                Err(Error::GlobalExit { status })
            }
            (Some(CoreError::PeerFailed { pe }), _) => {
                Err(match self.instance.liveness.exit_status() {
                    Some(status) => Error::GlobalExit { status },
                    None => CoreError::PeerFailed { pe },
                })
            }
            (Some(CoreError::Stopped), Some(Notice::Timeout(record))) => Err(self.timeout(record)),
            (Some(CoreError::Stopped), Some(Notice::AtomicRefused)) => Err(NO_ATOMICS),
            _ => Ok(cause.map_or(Ok(()), Err)?),
        }
    }

    fn timeout(&self, record: TimeoutRecord) -> CoreError {
        let heap = self.instance.world().heap();
        let awaited = match record.address.wrapping_sub(self.heap_address()) {
            within if within < heap.region.len as u64 => {
                Awaited::Variable { offset: heap.start + within }
            }
            _ => Awaited::Proxy,
        };
        CoreError::Timeout { awaited, after: KERNEL_TIMEOUT }
    }

    /// Completes all that kernels which have ended left in the ring.
    pub fn quiet(&self) -> Result<()> {
        self.proxy.iter().try_for_each(ProxyThread::quiet)?;
        self.check()
    }

    /// For one that is about to be leaked.
    pub fn end_proxy(&mut self) {
        self.proxy = None;
    }
}

/// Lets kernels reach host heaps, and lists the buffers that their requests may name.
fn map_host_heaps(instance: &Instance, memory: &mut Memory, direct: bool) -> Result<Vec<u64>> {
    let world = instance.world();
    let mut heap = world.heap().region;
    let mut reached = instance.kernel_memory.main_heap(&memory.platform, direct)?;
    (heap.device, reached.peers[world.pe()]) = (Some(reached.address), reached.address);
    let replies = memory.queues.ring(0)?.replies;
    let mut slots = Region::on_host(NonNull::from(replies).cast(), size_of_val(replies));
    slots.device = memory.queues.device_addresses(0).map(|ring| ring.replies);
    memory.buffers = vec![heap, slots, memory.platform.allocate_pinned(SLOTS * WARP_BYTES)?];
    Ok(reached.peers)
}

/// Where this GPU has each PE's device heap. A network would execute the heap's atomics, and only a
/// proxy could reach it, but NVSHMEM's kernels get none on a device heap.
pub(super) fn device_heaps(instance: &Instance) -> farput_core::Result<Vec<u64>> {
    let heap = &instance.device_heap;
    heap.addresses().filter(|_| !heap.is_nearby()).ok_or(CoreError::Unsupported {
        what: "a device heap beside a network, for NVSHMEM's kernels,",
        remedy: "set FARPUT_HEAP=host, or on one machine FARPUT_BACKEND=ipc",
    })
}
