//! The memory of one device context.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use farput_core::queue::{Format, Native, Queues, Shape};
use farput_core::{Element, Error, Region, Result, Slice, Team, World};

use crate::allocators::Owned;
use crate::layout::{self, LAYOUT_VERSION, MOST_RINGS, REPLY_SLOTS, RingMemory};
use crate::layout::{STAGING_BYTES, STAGING_SLOTS};
use crate::report::Reports;
use crate::segments::DeviceState;
use crate::{
    Atomics, DeviceStop, KernelSegment, KernelWait, Pinned, Platform, RingAllocator, TeamId, team,
};

const SMALLEST_RING: usize = 4096;
/// A warp may reserve three units for each of 64 lanes at once.
const FEWEST_UNITS: usize = 256;

/// What a kernel takes by value, as `farput::Context`. It holds only addresses and sizes.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle([u64; 32]);

impl Handle {
    /// Pads the fields to a size that is the same in every version, so that a kernel which refuses
    /// the handle still finds its other arguments.
    fn new(fields: &layout::Handle) -> Self {
        let (mut words, used) = ([0; 32], bytemuck::cast_slice(std::slice::from_ref(fields)));
        words[..used.len()].copy_from_slice(used);
        Self(words)
    }

    /// The handle's bytes, for libraries that take kernel arguments as bytes.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(&self.0)
    }

    /// The handle as 64-bit words, which GPU libraries accept as an argument type.
    pub fn to_words(self) -> [u64; 32] {
        self.0
    }
}

/// The size and placement of a [`DeviceContext`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceContextOptions {
    /// How many rings, from 1 to 64. Each needs a proxy. The default is 1.
    pub rings: usize,
    /// The bytes of each ring: a power of two, at least 4 KiB. The default is 1 MiB.
    pub ring_size: usize,
    /// Whether the rings are in device memory, which proxies must flush. The default is false.
    pub rings_on_device: bool,
    /// The deadline of every wait in a kernel.
    pub timeout: Option<Duration>,
}

impl Default for DeviceContextOptions {
    fn default() -> Self {
        Self { rings: 1, ring_size: 1 << 20, rings_on_device: false, timeout: None }
    }
}

/// The rings of a [`DeviceContext`].
pub type DeviceRings<F = Native> = Queues<RingAllocator, F>;

/// One device context: its rings, staging buffers and tables. It runs no proxy: give each of
/// [`rings`](Self::rings) to a [`RingProxy`](farput_core::RingProxy), with [`buffers`](Self::buffers).
///
/// Kernels that have its handle must end before it is dropped.
#[derive(Debug)]
pub struct DeviceContext<'w, F = Native> {
    world: &'w World<'w>,
    handle: layout::Handle,
    rings: DeviceRings<F>,
    buffers: [Region; 2],
    reports: Reports,
    /// For each ring, how many losses `check_losses` has reported.
    losses: Vec<AtomicU64>,
    /// The address by which kernels reach each heap, or 0.
    peers: Vec<u64>,
    _staging: Owned<Pinned>,
    state: DeviceState,
}

impl<'w, F: Format> DeviceContext<'w, F> {
    /// Allocates a device context. `heap` is the main heap, which the caller has mapped or
    /// registered. The call is not collective.
    pub fn new(
        world: &'w World<'w>,
        platform: &Arc<dyn Platform>,
        heap: KernelSegment,
        options: &DeviceContextOptions,
    ) -> Result<Self> {
        if options.ring_size < SMALLEST_RING || !(1..=MOST_RINGS as usize).contains(&options.rings)
        {
            return Err(Error::Invalid {
                rule: "kernels need from 1 to 64 rings of at least 4 KiB: see FARPUT_RING_SIZE",
            });
        }
        let pinned = Pinned(platform.clone());
        let staging_slots = STAGING_SLOTS as usize / options.rings.next_power_of_two();
        let mut shape = Shape::within::<F>(options.rings, options.ring_size);
        shape.units = shape.units.max(FEWEST_UNITS);
        shape.replies = REPLY_SLOTS as usize + staging_slots;
        let on_device = options.rings_on_device;
        let rings = Queues::new(RingAllocator { platform: platform.clone(), on_device }, shape)?;
        let staging = Owned::array::<[u8; STAGING_BYTES as usize]>(
            pinned.clone(),
            options.rings * staging_slots,
        )?;
        let reports = Reports::new(pinned)?;
        let state = DeviceState::new(platform, world, options.rings, reports.address())?;
        for ring in 0..options.rings {
            let parts = rings.device_addresses(ring).expect("a ring has a device address");
            state.set_ring(&RingMemory {
                cells: parts.words,
                capacity: shape.units as u64,
                replies: parts.replies,
                status: parts.status,
                descriptor: parts.descriptor,
                staging: staging.address() + (ring * staging_slots) as u64 * STAGING_BYTES,
                staging_slots: staging_slots as u64,
                index: ring as u64,
            })?;
        }

        state.set_segment(&heap)?;
        let stride = heap.stride();
        let spaced_pes = stride.map_or(0, |_| world.size() as u64);
        let eager = if world.is_networked() { 0 } else { layout::FLAG_EAGER };
        let handle = layout::Handle {
            version: u64::from(F::DEVICE_TAG) << layout::FORMAT_SHIFT | LAYOUT_VERSION,
            report: reports.address(),
            state: state.address(),
            pe: world.pe() as u64,
            size: world.size() as u64,
            options: heap.flags() | eager | (options.rings as u64) << layout::RINGS_SHIFT,
            timeout_ns: options
                .timeout
                .and_then(|timeout| timeout.as_nanos().try_into().ok())
                .unwrap_or(u64::MAX),
            heap: heap.address,
            heap_offset: heap.offset,
            // The heap may grow, so `handle` fills this in.
            heap_size: 0,
            spaced_pes,
            atomic_pes: if heap.atomics == Atomics::Gpu { spaced_pes } else { 0 },
            to_first_heap: heap.peers[0].wrapping_sub(heap.address),
            heap_stride: stride.unwrap_or(0),
            peers: state.peers_address(0),
            teams: team::place(world).map_or(0, |place| heap.address + place),
        };
        let mut region = world.heap_and_reserve().region;
        region.device = Some(heap.address);
        Ok(Self {
            world,
            handle,
            rings,
            buffers: [staging.region, region],
            reports,
            losses: (0..options.rings).map(|_| AtomicU64::new(0)).collect(),
            _staging: staging,
            peers: heap.peers,
            state,
        })
    }

    /// The handle to pass to kernels. If the heap grows, an earlier handle still reaches the new
    /// part, but through a slower check.
    pub fn handle(&self) -> Handle {
        Handle::new(&layout::Handle { heap_size: self.state.heap_len() / 16 * 16, ..self.handle })
    }

    /// Lets kernels reach a second heap or another segment. For a segment that they already reach,
    /// such as the main heap, it updates only the length. Kernels may be running, and those with
    /// earlier handles see the change. The caller keeps the memory mapped while kernels use it.
    pub fn set_segment(&self, segment: &KernelSegment) -> Result<()> {
        self.state.set_segment(segment)
    }

    /// Makes kernels refuse the addresses of the added segment that begins at `offset`.
    pub fn remove_segment(&self, offset: u64) -> Result<()> {
        self.state.remove_segment(offset)
    }

    /// Its rings.
    pub fn rings(&self) -> &DeviceRings<F> {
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
    pub(crate) fn set_mlx5(&mut self, table: u64) -> Result<()> {
        self.handle.options |= layout::FLAG_NIC;
        self.state.set_mlx5(table)
    }

    /// The address by which kernels name the heap's first byte.
    pub fn heap_address(&self) -> u64 {
        self.handle.heap
    }

    /// The address by which kernels name a symmetric array.
    pub fn address<T: Element>(&self, array: Slice<'_, T>) -> Result<u64> {
        self.state.address_of(array.offset_in(self.world, 0)?)
    }

    /// Whether its kernels can load and store `pe`'s heap.
    pub fn maps(&self, pe: usize) -> bool {
        self.peers.get(pe).is_some_and(|&heap| heap != 0)
    }

    /// What kernels pass to `farput::Team` for one of this PE's teams.
    pub fn team(&self, team: &Team<'_>) -> Result<TeamId> {
        TeamId::new(self.world, team)
    }

    /// The long waits that its kernels are in now, and each block's last failed wait.
    pub fn waits(&self) -> Vec<KernelWait> {
        self.reports.waits(self.handle.heap_offset)
    }

    /// Returns an error that names a peer with which commands were lost since the last call.
    /// Failing that, it names a failed peer that the host has not acknowledged, since kernels may
    /// have stored directly to it.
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
        self.reports.check_version(self.handle.version)?;
        self.stop().map_or(Ok(()), |stop| Err(stop.cause))?;
        self.reports.take_recoverable_error(self.handle.heap_offset, || self.failed_pe())
    }

    /// Why a kernel or a proxy has stopped the context, if one has. It only reads host memory.
    pub fn stop(&self) -> Option<DeviceStop> {
        let fault = |ring| Some(self.rings.fault(ring).ok()??.error.into());
        self.reports.stop().or_else(|| (0..self.rings.shape().rings).find_map(fault))
    }

    /// Tells kernels which failed or dropped PEs the host has acknowledged, so that those no longer
    /// end waits. Commands lost so far no longer fail kernels' quiets either.
    pub fn pass_on_acknowledgements(&self) {
        let (failures, drops) = self.world.acknowledged_counts();
        self.reports.acknowledge(failures, drops);
        for index in 0..self.rings.shape().rings {
            let Ok(ring) = self.rings.ring(index) else { continue };
            self.reports.acknowledge_losses(index, ring.status.losses.load(Acquire));
        }
    }

    /// The PE that failed last, or else one that dropped its job, as far as any proxy has told kernels.
    fn failed_pe(&self) -> Option<u64> {
        let rings = (0..self.rings.shape().rings).filter_map(|ring| self.rings.ring(ring).ok());
        let mut told = rings.map(|ring| ring.status);
        let failed = told.clone().find(|status| status.failures.load(Acquire) != 0);
        let dropped = || told.find_map(|status| status.dropped_pe.load(Acquire).checked_sub(1));
        failed.map(|status| status.failed_pe.load(Relaxed)).or_else(dropped)
    }
}
