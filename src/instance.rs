//! All that one PE of a job owns, put together as the core's [`World`].
//!
//! It is built in three layers, each [owning](Owned) the one below: memory, transports, world. So
//! the world detaches its segments before the transports close, and memory is unmapped last.

use std::sync::{Arc, Mutex, OnceLock};

use farput_backend_ipc::SharedMemory;
use farput_core::{Awaited, Block, Parts, Peer, Stopwatch, SymmetricHeap, Transport, Wait, World};
use farput_gpu::{Buffer, DeviceHeap};

use crate::backend::{AnyTransport, Opened, device_heap};
use crate::device::{Area, Gpu, KernelMemory};
use crate::heap_memory::HeapMemory;
use crate::liveness::Liveness;
use crate::membership::Membership;
use crate::mlx5::{self, Connect};
use crate::owned::{Hidden, Owned, OwnedEndpoint, borrower};
use crate::reactor::Reactor;
use crate::settings::Settings;
use crate::{Backend, HeapKind, Result};

/// The most symmetric objects that are live at once on one heap.
pub(crate) const OBJECTS: usize = 1 << 16;

/// The records of one heap's objects. They take 1 MiB, which is not touched until objects use it.
pub(crate) fn object_records() -> Box<[Block]> {
    bytemuck::zeroed_slice_box(OBJECTS)
}

/// The heap of the kind that `FARPUT_HEAP` does not name.
pub(crate) type SecondHeap = Owned<SymmetricHeap<'static>, Hidden>;

/// All the memory that peers may reach.
pub(crate) struct Memory {
    pub host: Arc<SharedMemory>,
    heap: HeapMemory,
    pub second_heap: OnceLock<SecondHeap>,
    /// The memory of the device segments that have been added.
    pub device_segments: Mutex<Vec<Buffer<u8>>>,
}

struct Transports {
    main: Box<dyn AnyTransport>,
    nearby: Option<Box<dyn Transport>>,
}

borrower!(Transports => Transports);

/// What the world borrows.
struct WorldStorage {
    endpoint: OwnedEndpoint<Owned<Transports, Memory>>,
    transports: Arc<Owned<Transports, Memory>>,
    peers: Vec<Peer>,
    blocks: Box<[Block]>,
    liveness: Arc<Liveness>,
    reactor: Arc<Reactor>,
    kernel_memory: Arc<KernelMemory>,
}

/// One PE's world and settings. Every context, device and thread of the PE holds it in an `Arc`.
pub(crate) struct Instance {
    world: Owned<World<'static>, Hidden>,
    transports: Arc<Owned<Transports, Memory>>,
    pub mlx5: farput_gpu::mlx5::Pool,
    pub kernel_memory: Arc<KernelMemory>,
    pub device_heap: DeviceHeap,
    pub gpu: Gpu,
    pub liveness: Arc<Liveness>,
    pub reactor: Arc<Reactor>,
    pub reports: farput_status::Membership,
    pub settings: Settings,
    pub backend: Option<Backend>,
    pub network_warning: Option<String>,
    pub local_pes: usize,
    pub local_rank: usize,
}

impl Instance {
    /// All PEs call it together.
    pub fn new(
        settings: Settings,
        membership: &mut Membership,
        opened: Opened,
        gpu: Gpu,
        mlx5_model: Option<&Connect>,
    ) -> Result<Arc<Self>> {
        let (liveness, pes) = (membership.liveness.clone(), &mut *membership.bootstrap);
        let is_unpinned = opened.leaves_heap_unpinned();
        let reports = farput_status::Membership::join(
            (pes.rank(), pes.size()),
            &liveness,
            &membership.network,
            opened.backend.map_or("the program's transport".into(), |backend| backend.to_string()),
            settings.profile,
        );
        let host =
            if opened.pins_memory { SharedMemory::for_pinning() } else { SharedMemory::new() };
        let memory = Memory {
            host: Arc::new(host),
            heap: HeapMemory::new(settings.heap, &settings, &gpu, &opened.device_heap, pes)?,
            second_heap: OnceLock::new(),
            device_segments: Mutex::default(),
        };
        let transports = Transports { main: opened.main, nearby: opened.nearby };
        let transports = Arc::new(Owned::new(Arc::new(memory), |_| Ok(transports))?);
        let kernel_memory = KernelMemory::new(pes.rank(), pes.size(), &opened.device_heap);
        let reactor = Arc::<Reactor>::default();
        let storage = WorldStorage {
            endpoint: Owned::new(transports.clone(), |all: &Owned<Transports, _>| {
                all.get().main.open_boxed()
            })?,
            transports: transports.clone(),
            peers: std::iter::repeat_with(Peer::default).take(pes.size()).collect(),
            blocks: object_records(),
            liveness: liveness.clone(),
            reactor: reactor.clone(),
            kernel_memory: kernel_memory.clone(),
        };
        let is_foreign_device_heap = settings.heap == HeapKind::Device && opened.backend.is_none();
        let explain = |error| match is_foreign_device_heap {
            true => device_heap::explain(error),
            false => error,
        };
        let owned_world = Owned::<World, _>::lending(storage, |storage| {
            // SAFETY: if the world is ever leaked, its storage is leaked with it.
            unsafe { World::new(storage.parts(), pes) }.map_err(explain)
        })?;
        let (world, heap) = (owned_world.get(), &transports.owner().heap);
        let host = &transports.owner().host;
        reports.set_heap(world.heap().start..world.heap().start + world.heap().region.len as u64);
        host.set_local_pes(membership.local_pes);
        if is_unpinned && settings.heap == HeapKind::Host {
            // SAFETY: the heap's reserve ends with the guard, and `KernelMemory` sets it to pin.
            unsafe { host.allow_returns(&world.heap_and_reserve().region) }?;
        }
        let mapped = (0..world.size()).filter_map(|pe| Some((pe, world.mapped_heap(pe)?)));
        kernel_memory.add(heap.area(Area::segment(world.heap_and_reserve(), mapped)))?;
        Ok(Arc::new(Self {
            mlx5: mlx5::connect(&settings, mlx5_model, &*transports.get().main, world, pes)?,
            world: owned_world,
            transports,
            kernel_memory,
            device_heap: opened.device_heap,
            gpu,
            liveness,
            reactor,
            reports,
            settings,
            backend: opened.backend,
            network_warning: opened.warning,
            local_pes: membership.local_pes,
            local_rank: membership.local_rank,
        }))
    }

    #[inline]
    pub fn world(&self) -> &World<'_> {
        self.world.get()
    }

    pub fn transport(&self) -> &dyn AnyTransport {
        &*self.transports.get().main
    }

    pub fn memory(&self) -> &Memory {
        self.transports.owner()
    }

    /// Pauses until `awaited` names nothing, for no longer than the job's timeout.
    pub fn wait_for(
        &self,
        awaited: impl Fn() -> farput_core::Result<Option<Awaited>>,
    ) -> farput_core::Result<()> {
        self.wait_within(self.settings.timeout, awaited)
    }

    /// The same with another limit.
    pub fn wait_within(
        &self,
        timeout: Option<std::time::Duration>,
        awaited: impl Fn() -> farput_core::Result<Option<Awaited>>,
    ) -> farput_core::Result<()> {
        let wait = &self.liveness;
        let (mut stopwatch, mut rounds) = (Stopwatch::default(), 0_u32);
        let mut watch = self.reports.watch_wait();
        while let Some(awaited) = awaited()? {
            let timeout = if farput_os::interrupt::is_interrupted() {
                Some(std::time::Duration::ZERO)
            } else {
                timeout
            };
            if let Some(after) = timeout.filter(|&after| stopwatch.read(wait.now()) >= after) {
                watch.time_out(awaited, after);
                return Err(self.world().report(farput_core::Error::Timeout { awaited, after }));
            }
            watch.look(self.world(), awaited);
            wait.pause(rounds);
            rounds = rounds.saturating_add(1);
        }
        Ok(())
    }
}

impl WorldStorage {
    fn parts(&mut self) -> Parts<'_> {
        let (transports, Memory { host, heap, .. }) =
            (self.transports.get(), &**self.transports.owner());
        let mut parts = Parts::new(
            transports.main.as_transport(),
            self.endpoint.endpoint(),
            &**host,
            &*self.liveness,
            &mut self.peers,
            &mut self.blocks,
            heap.size,
        );
        parts.scratch = Parts::scratch_for(parts.peers.len());
        parts.nearby = transports.nearby.as_deref();
        parts.heap_allocator = heap.allocator(host);
        parts.heap_align = heap.align;
        parts.reactor = Some(&*self.reactor);
        parts.heap_growth = Some(&*self.kernel_memory);
        parts.heap_reserve = heap.reserve();
        parts
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // GPUs and the NIC's queue pairs let go of host memory before the world unmaps it.
        self.kernel_memory.clear();
        self.mlx5 = Default::default();
    }
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.world().fmt(f)
    }
}
