//! The memory that NVSHMEM's kernels share with the host.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use farput_core::queue::{Consumer, Queues, Ring, Shape};
use farput_core::{
    Allocator, Awaited, Buffers, Element, Error, Region, Result, RingProxy, Slice, World,
};
use farput_gpu::{Buffer, DeviceStop, Pinned, Platform};

use super::module::Resources;
use super::proxy::{StoppingProxy, reason_to_stop};
use crate::wire::{self, RING_BYTES};
use crate::{Counters, Notice, Nvshmem, TimeoutRecord, Version};

/// How many fetches and scalar gets can be in flight. Further ones wait for a free slot.
const SLOTS: usize = 1 << 14;
/// Each slot comes with room for 32 scalars, for a warp whose gets are coalesced.
const WARP_BYTES: usize = 32 * 8;
/// Local buffers outside the heap pass through this much pinned memory, which follows those rooms.
const STAGING_BYTES: usize = 64 * (64 << 10);
/// Kernels index the heap table by PE without a bounds check. This many entries on each side of PE
/// 0's make a bad number find no heap, so that it goes to the proxy, which reports it.
const NAMEABLE_PES: usize = 1 << 16;
/// How long a kernel built with `NVSHMEM_TIMEOUT_DEVICE_POLLING` waits before it reports a timeout.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(10);

const NO_ATOMICS: Error = Error::Unsupported {
    what: "an atomic or a signal's add between GPUs that lack peer atomics, as over PCIe,",
    remedy: "set FARPUT_HEAP=host, where the proxy executes them",
};

/// Allocates pinned memory, with extra room after a ring for the region records of NVSHMEM 3.8.0.
#[derive(Clone, Debug)]
struct RingMemory(Pinned, Version);

// SAFETY: a region is the pinned allocator's, and at least as long as asked.
unsafe impl Allocator for RingMemory {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let has_regions = layout.size() as u64 == RING_BYTES && self.1 != Version::V3_4_5;
        let len = layout.size() * if has_regions { 1 + wire::Region::WORDS } else { 1 };
        self.0.allocate(Layout::from_size_align(len, layout.align()).expect("it is 20 MiB at most"))
    }

    unsafe fn release(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.release(region) }
    }
}

type Inner<'a> = RingProxy<'a, Nvshmem>;

/// How a PE's kernels reach the job's heaps.
#[derive(Clone, Debug)]
pub struct Heaps {
    /// For each PE, the GPU's address for its heap, or 0. This PE's own is always there.
    pub addresses: Vec<u64>,
    /// On device heaps, whether the GPUs have atomics on each other's memory.
    pub has_peer_atomics: bool,
}

/// All that a PE's NVSHMEM kernels share with the host: the ring, its counters and reply slots, and the
/// table of heaps. Each `world` that its methods take is the one that it was made for. Kernels must
/// end before it is dropped.
#[derive(Debug)]
pub struct SharedState {
    platform: Arc<dyn Platform>,
    version: Version,
    queues: Queues<RingMemory, Nvshmem>,
    /// The local memory that a request may name: the heap, the reply slots, and the buffers for
    /// coalesced gets and staging. It is empty on a device heap.
    buffers: Vec<Region>,
    heaps: Heaps,
    /// The heaps' addresses in device memory, with `NAMEABLE_PES` zeros before them.
    heap_table: Buffer<u64>,
    /// The heap offset and the length in words of the array that collectives wait on.
    sync: (u64, usize),
    /// Why the module has stopped. Only the first cause is kept.
    cause: OnceLock<Error>,
}

impl Drop for SharedState {
    fn drop(&mut self) {
        // SAFETY: the kernels have ended, and the third buffer came from this platform.
        self.buffers.get(2).inspect(|&&warps| unsafe { self.platform.free_pinned(warps) });
    }
}

/// How far into the main heap an array begins. NVSHMEM's kernels know no other symmetric memory.
fn place_in_heap<T: Element>(world: &World<'_>, array: Slice<'_, T>) -> Result<u64> {
    let heap = world.heap();
    let within = array.offset_in(world, 0)?.checked_sub(heap.start);
    within.filter(|&within| within <= heap.region.len as u64).ok_or(Error::Unsupported {
        what: "an added segment in a kernel",
        remedy: "allocate on the symmetric heap",
    })
}

impl SharedState {
    /// Allocates the shared state. `sync` is the array that NVSHMEM's collectives wait on.
    pub fn new(
        world: &World<'_>,
        platform: &Arc<dyn Platform>,
        version: Version,
        heaps: Heaps,
        sync: Slice<'_, u64>,
    ) -> Result<Self> {
        let mut heap = world.heap().region;
        // On device heaps kernels send nothing, and use only the counters.
        let mut shape = Shape::new(1, 8);
        if heap.host.is_some() {
            (shape.units, shape.replies) = (RING_BYTES as usize / 8, SLOTS);
        }
        let queues = Queues::new(RingMemory(Pinned(platform.clone()), version), shape)?;
        let mut table = vec![0; 2 * NAMEABLE_PES];
        table[NAMEABLE_PES..][..heaps.addresses.len()].copy_from_slice(&heaps.addresses);
        let heap_table = Buffer::from_slice(platform, &table)?;
        let (sync, mut buffers) = ((place_in_heap(world, sync)?, sync.len()), Vec::new());
        if heap.host.is_some() {
            heap.device = Some(heaps.addresses[world.pe()]);
            let replies = queues.ring(0)?.replies;
            let mut slots = Region::on_host(NonNull::from(replies).cast(), size_of_val(replies));
            slots.device = queues.device_addresses(0).map(|ring| ring.replies);
            buffers =
                vec![heap, slots, platform.allocate_pinned(SLOTS * WARP_BYTES + STAGING_BYTES)?];
        }
        let (platform, cause) = (platform.clone(), OnceLock::new());
        Ok(Self { platform, version, queues, buffers, heaps, heap_table, sync, cause })
    }

    /// Returns the consumer and buffers for [`RingProxy::new`], and a function that wraps the
    /// resulting proxy so that it stops on errors. Only a host heap needs a proxy.
    ///
    /// # Safety
    ///
    /// `world` is the one that this was made for, and `sync` is not freed while the proxy runs.
    pub unsafe fn proxy_parts<'a>(
        &'a self,
        world: &'a World<'a>,
    ) -> Result<(Consumer<'a, Nvshmem>, Buffers<'a>, impl FnOnce(Inner<'a>) -> StoppingProxy<'a>)>
    {
        let (heap, (sync_at, sync_len)) = (world.heap(), self.sync);
        // A kernel whose waits are ended early continues with wrong values. That is allowed only if
        // it has no peer's heap mapped to store them to.
        let may_release = self.heaps().iter().filter(|&&heap| heap != 0).count() == 1;
        let sync = heap.region.host.filter(|_| may_release).map(|host| -> &[AtomicU64] {
            // SAFETY: the array is in the heap, which peers and kernels too reach as atomics.
            unsafe {
                NonNull::slice_from_raw_parts(host.add(sync_at as usize).cast(), sync_len).as_ref()
            }
        });
        let format = Nvshmem::for_kernels(self.version, heap.start, heap.region.len as u64);
        let wrap = move |proxy| StoppingProxy::new(proxy, world, &self.cause, sync);
        Ok((self.queues.consumer(0, format)?, Buffers::Within(&self.buffers), wrap))
    }

    /// Its ring's memory.
    pub fn ring(&self) -> Ring<'_> {
        self.queues.ring(0).expect("there is one")
    }

    /// For each PE, the address at which kernels reach its heap, or 0.
    pub fn heaps(&self) -> &[u64] {
        &self.heaps.addresses
    }

    /// The address by which kernels name an array on the heap.
    pub fn address<T: Element>(&self, world: &World<'_>, array: Slice<'_, T>) -> Result<u64> {
        Ok(self.heaps()[world.pe()] + place_in_heap(world, array)?)
    }

    /// What [`Module::attach`](super::Module::attach) needs, given the modules' tables and the rows
    /// of their teams.
    pub fn resources(
        &self,
        world: &World<'_>,
        tables: &Buffer<u8>,
        teams: &Buffer<i32>,
    ) -> Resources {
        let heap = self.heaps()[world.pe()];
        let refuses_atomics = self.buffers.is_empty() && !self.heaps.has_peer_atomics;
        let ring = self.queues.device_addresses(0).expect("pinned memory has a device address");
        let counter = |index: usize| ring.counters + 8 * index as u64;
        let warps = self.buffers.get(2).and_then(|warps| warps.device);
        Resources {
            pe: world.pe() as u64,
            size: world.size() as u64,
            heap,
            heap_size: world.heap().region.len as u64,
            peers: self.heap_table.address() + 8 * NAMEABLE_PES as u64,
            teams: teams.address(),
            most_teams: (teams.len() / (2 * world.size() + 1)) as u64,
            sync: heap + self.sync.0,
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
            refusal: if refuses_atomics { counter(Counters::REFUSAL) } else { 0 },
        }
    }

    /// Stops the module, unless it has already stopped for another cause.
    pub fn stop(&self, cause: Error) {
        let _ = self.cause.set(cause);
    }

    /// Why the module has stopped, if it has. `exit_status` is what another PE's kernel has passed to
    /// `nvshmem_global_exit`, if that is why it failed.
    pub fn check(
        &self,
        world: &World<'_>,
        exit_status: impl FnOnce() -> Option<i32>,
    ) -> Result<()> {
        let ring = self.ring();
        world.notice_failures();
        reason_to_stop(world, &ring).into_iter().for_each(|cause| self.stop(cause));
        let cause = self.cause.get().copied();
        let outcome = match (cause, Counters::of(&ring).notice()) {
            (Some(Error::Stopped), Some(Notice::Exit(status))) => Err(Error::GlobalExit { status }),
            (Some(Error::PeerFailed { pe }), _) => Err(match exit_status() {
                Some(status) => Error::GlobalExit { status },
                None => Error::PeerFailed { pe },
            }),
            (Some(Error::Stopped), Some(Notice::Timeout(record))) => {
                Err(self.timeout(world, record))
            }
            (Some(Error::Stopped), Some(Notice::AtomicRefused)) => Err(NO_ATOMICS),
            _ => cause.map_or(Ok(()), Err),
        };
        outcome.map_err(|cause| DeviceStop::error_of("module", cause))
    }

    fn timeout(&self, world: &World<'_>, record: TimeoutRecord) -> Error {
        let heap = world.heap();
        let awaited = match record.address.wrapping_sub(self.heaps()[world.pe()]) {
            within if within < heap.region.len as u64 => {
                Awaited::Variable { offset: heap.start + within }
            }
            _ => Awaited::Proxy,
        };
        Error::Timeout { awaited, after: KERNEL_TIMEOUT }
    }
}
