//! The memory of one device context.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use farput_core::queue::{Format, Native, Queues, Shape};
use farput_core::{Element, Error, Region, Result, Slice, Team, World};

use crate::allocators::Owned;
use crate::layout::{self, ContextState, LAYOUT_VERSION, OLDEST_LAYOUT, RingState, STAGING_BYTES};
use crate::reach::{Registrations, place_in_heap};
use crate::report::Reports;
use crate::{Buffer, DeviceMemory, KernelWait, Pinned, Platform, TeamId, team};

/// How many fetches and blocking transfers each ring has in flight.
const REPLY_SLOTS: usize = 4096;
/// How many staging buffers a context has, over all its rings: 4 MiB.
const STAGING_SLOTS: usize = 128;
const SMALLEST_RING: usize = 4096;
/// A warp may reserve three units for each of 64 lanes at once.
const FEWEST_UNITS: usize = 256;

/// What a kernel takes by value, as `farput::Context`. It holds only addresses and sizes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle(layout::Handle);

impl Handle {
    /// Its bytes, for a library that takes kernel arguments so.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0)
    }

    /// The same in 64-bit words, which GPU libraries accept as an argument's type.
    pub fn to_words(self) -> [u64; 32] {
        bytemuck::must_cast(self.0)
    }
}

/// The size and manner of a [`Channel`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChannelOptions {
    /// How many rings, from 1 to 64. Each needs a proxy. It is 1 at first.
    pub rings: usize,
    /// The bytes of each ring: a power of two from 4 KiB, 1 MiB at first.
    pub ring_size: usize,
    /// Whether kernels may copy straight to and from mapped host heaps. They may at first.
    pub direct: bool,
    /// The deadline of every wait in a kernel.
    pub timeout: Option<Duration>,
    /// If the heaps are device memory, this GPU's address for each, or 0 for one that it has not
    /// mapped. Unless all are mapped, the transport executes every atomic.
    pub device_heaps: Option<Vec<u64>>,
    /// Whether it does so even if all are mapped, since other PEs or the host use its atomics.
    pub network_atomics: bool,
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self {
            rings: 1,
            ring_size: 1 << 20,
            direct: true,
            timeout: None,
            device_heaps: None,
            network_atomics: false,
        }
    }
}

/// The rings of a [`Channel`].
pub type ChannelRings<F = Native> = Queues<Pinned, F>;

/// One device context: its rings, staging buffers and tables. It runs no proxy: give each of
/// [`rings`](Self::rings) to a [`RingProxy`](farput_core::RingProxy), with [`buffers`](Self::buffers).
///
/// Kernels that have its handle must end before it is dropped.
#[derive(Debug)]
pub struct Channel<'w, F = Native> {
    world: &'w World<'w>,
    handle: layout::Handle,
    rings: ChannelRings<F>,
    buffers: [Region; 2],
    reports: Reports,
    /// For each ring, how many losses `check_losses` has reported.
    losses: Vec<AtomicU64>,
    /// The address by which kernels reach each heap, or 0.
    peers: Vec<u64>,
    _staging: Owned<Pinned>,
    _tables: (Buffer<u64>, [Owned<DeviceMemory>; 3]),
    _registrations: Registrations,
}

impl<'w, F: Format> Channel<'w, F> {
    /// Allocates it, and lets the GPU reach this PE's heap. Peers take no part.
    pub fn new(
        world: &'w World<'w>,
        platform: &Arc<dyn Platform>,
        options: &ChannelOptions,
    ) -> Result<Self> {
        if options.ring_size < SMALLEST_RING || !(1..=64).contains(&options.rings) {
            return Err(Error::Invalid {
                rule: "kernels need from 1 to 64 rings of at least 4 KiB: see FARPUT_RING_SIZE",
            });
        }
        let (pinned, device) = (Pinned(platform.clone()), || DeviceMemory(platform.clone()));
        let staging_slots = STAGING_SLOTS / options.rings.next_power_of_two();
        let mut shape = Shape::within::<F>(options.rings, options.ring_size);
        shape.units = shape.units.max(FEWEST_UNITS);
        shape.replies = REPLY_SLOTS + staging_slots;
        let rings = Queues::new(pinned.clone(), shape)?;
        let staging = Owned::array::<[u8; STAGING_BYTES as usize]>(
            pinned.clone(),
            options.rings * staging_slots,
        )?;
        let reports = Reports::new(pinned)?;
        let [ring_states, locks, state] = [
            Owned::array::<RingState>(device(), options.rings)?,
            Owned::array::<u64>(device(), options.rings * shape.replies)?,
            Owned::array::<ContextState>(device(), 1)?,
        ];

        let mut registrations = Registrations::new(platform);
        let (heap, peers) = reach_heaps(world, options, &mut registrations)?;
        let all_on_gpus = heap.host.is_none() && !peers.contains(&0) && !options.network_atomics;
        let table = Buffer::from_slice(platform, &peers)?;
        let flag = |on: bool, flag: u64| u64::from(on) * flag;
        let first = rings.device_addresses(0).expect("pinned memory has a device address");
        let handle = layout::Handle {
            version: u64::from(F::DEVICE_TAG) << 32 | OLDEST_LAYOUT,
            report: reports.address(),
            pe: world.pe() as u64,
            size: world.size() as u64,
            flags: flag(heap.host.is_some(), layout::FLAG_HOST_HEAP)
                | flag(all_on_gpus, layout::FLAG_DEVICE_PEERS)
                | flag(!world.is_networked(), layout::FLAG_EAGER),
            timeout_ns: options
                .timeout
                .and_then(|timeout| timeout.as_nanos().try_into().ok())
                .unwrap_or(u64::MAX),
            heap: heap
                .device
                .ok_or(Error::Invalid { rule: "a heap must be host or device memory" })?,
            heap_size: world.heap().region.len as u64,
            heap_offset: world.heap().start,
            peers: table.address(),
            rings: options.rings as u64,
            ring_cells: shape.units as u64,
            reply_slots: REPLY_SLOTS as u64,
            staging_slots: staging_slots as u64,
            descriptors: first.descriptor,
            statuses: first.status,
            cells: first.words,
            replies: first.replies,
            staging: staging.address(),
            ring_states: ring_states.address(),
            locks: locks.address(),
            state: state.address(),
            newest: LAYOUT_VERSION,
            teams: team::place(world),
            only_ring: 0,
            direct_pes: flag(all_on_gpus, world.size() as u64),
            mlx5: 0,
            spare: [0; 5],
        };
        store_copy(platform, &handle)?;
        Ok(Self {
            world,
            handle,
            rings,
            buffers: [staging.region, heap],
            reports,
            losses: (0..options.rings).map(|_| AtomicU64::new(0)).collect(),
            _staging: staging,
            peers,
            _tables: (table, [ring_states, locks, state]),
            _registrations: registrations,
        })
    }

    /// What its kernels take.
    pub fn handle(&self) -> Handle {
        Handle(self.handle)
    }

    /// Its rings.
    pub fn rings(&self) -> &ChannelRings<F> {
        &self.rings
    }

    /// The local memory that its commands may name.
    pub fn buffers(&self) -> &[Region] {
        &self.buffers
    }

    /// Whether kernels reach `pe` only over the network.
    pub(crate) fn is_far(&self, pe: usize) -> bool {
        self.peers[pe] == 0 && self.world.mapped_heap(pe).is_none()
    }

    /// Gives its kernels the table with which they post to a NIC.
    pub(crate) fn set_mlx5(&mut self, platform: &Arc<dyn Platform>, table: u64) -> Result<()> {
        self.handle.mlx5 = table;
        store_copy(platform, &self.handle)
    }

    /// The address by which kernels name the heap's first byte.
    pub fn heap_address(&self) -> u64 {
        self.handle.heap
    }

    /// The address by which kernels name an array on the heap.
    pub fn address<T: Element>(&self, array: Slice<'_, T>) -> Result<u64> {
        Ok(self.handle.heap + place_in_heap(self.world, array)?)
    }

    /// Whether its kernels can load and store `pe`'s heap.
    pub fn maps(&self, pe: usize) -> bool {
        self.peers.get(pe).is_some_and(|&heap| heap != 0)
    }

    /// What kernels pass to `farput::Team` for one of this PE's teams.
    pub fn team(&self, team: &Team<'_>) -> Result<TeamId> {
        TeamId::new(self.world, team)
    }

    /// The long waits that its kernels are in now, and each block's last that failed.
    pub fn waits(&self) -> Vec<KernelWait> {
        self.reports.waits(self.handle.heap_offset)
    }

    /// An error naming a peer with whom commands were lost since this was last called, or else one
    /// whose failure the host has not acknowledged: kernels may have stored straight into it.
    pub fn check_losses(&self) -> Result<()> {
        let mut outcome = self.world.check_acknowledged();
        for (ring, reported) in self.losses.iter().enumerate() {
            let status = self.rings.ring(ring)?.status;
            let losses = status.losses.load(Acquire);
            if reported.swap(losses, Relaxed) != losses {
                outcome = Err(Error::PeerFailed { pe: status.lost_pe.load(Relaxed) as usize });
            }
        }
        outcome
    }

    /// What has gone wrong in its kernels or proxies, if anything. A timeout that stopped nothing
    /// is reported once.
    pub fn check(&self) -> Result<()> {
        self.reports.check_stop(self.handle.version)?;
        for ring in 0..self.rings.shape().rings {
            self.rings.fault(ring)?.map_or(Ok(()), |fault| Err(fault.error))?;
        }
        self.reports.take_setback(self.handle.heap_offset, || self.failed_pe())
    }

    /// The PE that failed last, as far as any proxy has told kernels.
    fn failed_pe(&self) -> Option<u64> {
        let rings = (0..self.rings.shape().rings).filter_map(|ring| self.rings.ring(ring).ok());
        let told = rings.map(|ring| ring.status).find(|status| status.failures.load(Acquire) != 0);
        told.map(|status| status.failed_pe.load(Relaxed))
    }
}

/// Keeps a copy of a channel's handle in its `ContextState`.
fn store_copy(platform: &Arc<dyn Platform>, handle: &layout::Handle) -> Result<()> {
    let stored = handle.state + offset_of!(ContextState, handle) as u64;
    // SAFETY: the state has a field of the handle's size there.
    unsafe { platform.upload(stored, NonNull::from(handle).cast(), size_of_val(handle)) }
}

/// This PE's heap with its device address, and for each PE the address that kernels may use or 0.
fn reach_heaps(
    world: &World<'_>,
    options: &ChannelOptions,
    registrations: &mut Registrations,
) -> Result<(Region, Vec<u64>)> {
    let (mut heap, none) = (world.heap_and_reserve().region, vec![0; world.size()]);
    if options
        .device_heaps
        .as_ref()
        .is_some_and(|heaps| heaps.len() != world.size() || heap.host.is_some())
    {
        return Err(Error::Invalid {
            rule: "device heaps need a heap on the device, and one address for each PE",
        });
    }
    if heap.host.is_none() {
        return Ok((heap, options.device_heaps.clone().unwrap_or(none)));
    }
    // SAFETY: the channel borrows the world, and its kernels end before it is dropped.
    let peers = unsafe { registrations.add_heaps(world, options.direct) }?;
    heap.device = Some(peers[world.pe()]);
    Ok((heap, if options.direct { peers } else { none }))
}
