//! All that one PE of a job owns, put together as the core's [`World`].

use std::sync::{Arc, Mutex, OnceLock};

use farput_backend_ipc::SharedMemory;
use farput_core::{Awaited, Block, Endpoint, Parts, Peer, Stopwatch, Transport, Wait, World};
use farput_gpu::{Buffer, DeviceHeap};

use crate::backend::{AnyTransport, Opened, device_heap};
use crate::bootstrap::Membership;
use crate::device::{Area, Gpu, KernelMemory};
use crate::heap::{HeapMemory, SecondHeap};
use crate::liveness::Liveness;
use crate::mlx5::{Connect, Lanes};
use crate::settings::Settings;
use crate::stable::Stable;
use crate::{Backend, HeapKind, Result};

/// The most symmetric objects that are live at once. Their records take 1 MiB.
pub(crate) const OBJECTS: usize = 1 << 16;

/// Whatever has a thread or an endpoint holds one in an `Arc`, so that leaking it cannot leave
/// that thread with a freed world. Fields borrow from those below them.
pub(crate) struct Instance {
    pub mlx5: Lanes,
    world: Stable<World<'static>>,
    _endpoint: Stable<dyn Endpoint>,
    _tables: (Stable<[Peer]>, Stable<[Block]>),
    transport: Stable<dyn AnyTransport>,
    _nearby: Stable<Option<Box<dyn Transport>>>,
    pub second_heap: OnceLock<SecondHeap>,
    /// The memory of the device segments that have been added.
    pub device_segments: Mutex<Vec<Buffer<u8>>>,
    memory: Stable<SharedMemory>,
    _heap: Stable<HeapMemory>,
    pub kernel_memory: Arc<KernelMemory>,
    pub device_heap: DeviceHeap,
    pub gpu: Gpu,
    pub liveness: Arc<Liveness>,
    pub settings: Settings,
    pub backend: Option<Backend>,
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
        let (liveness, size) = (membership.liveness.clone(), membership.bootstrap.size());
        let memory =
            if opened.pins_memory { SharedMemory::for_pinning() } else { SharedMemory::new() };
        let memory = Stable::new(memory);
        let pes = &mut *membership.bootstrap;
        let heap =
            Stable::new(HeapMemory::new(settings.heap, &settings, &gpu, &opened.device_heap, pes)?);
        let kernel_memory = KernelMemory::new(pes.rank(), size, &opened.device_heap);
        let nearby = Stable::new(opened.nearby);
        let transport = Stable::<dyn AnyTransport>::from(opened.main);
        // Zeroed memory is not touched until objects use it.
        let blocks = Stable::from(bytemuck::zeroed_slice_box(OBJECTS));
        let mut tables = (Stable::filled(size), blocks);
        // SAFETY: locals and fields both drop each borrower before what it borrows.
        let mut endpoint: Stable<dyn Endpoint> = unsafe { transport.lend() }.open_boxed()?.into();
        // SAFETY: as above; each part is lent once, and the world is dropped with the instance.
        let world = unsafe {
            let wait: &'static dyn Wait = &*Arc::as_ptr(&liveness);
            let (peers, blocks) = (tables.0.lend_mut(), tables.1.lend_mut());
            let mut parts = Parts::new(
                transport.lend().as_transport(),
                endpoint.lend_mut(),
                memory.lend(),
                wait,
                peers,
                blocks,
                heap.get().size,
            );
            parts.nearby = nearby.lend().as_deref();
            parts.heap_allocator = heap.lend().allocator(memory.lend());
            parts.heap_align = heap.get().align;
            parts.heap_growth = Some(&*Arc::as_ptr(&kernel_memory));
            parts.heap_reserve = farput_gpu::heap_reserve(heap.get().size);
            let callers = settings.heap == HeapKind::Device && opened.backend.is_none();
            World::new(parts, &mut *membership.bootstrap)
                .map_err(|error| if callers { device_heap::explain(error) } else { error.into() })?
        };
        let mapped = (0..size).filter_map(|pe| Some((pe, world.mapped_heap(pe)?)));
        kernel_memory.add(heap.get().area(Area::segment(world.heap_and_reserve(), mapped)))?;
        let pes = &mut *membership.bootstrap;
        Ok(Arc::new(Self {
            mlx5: Lanes::connect(&settings, mlx5_model, transport.get(), &world, pes)?,
            world: Stable::new(world),
            _endpoint: endpoint,
            _tables: tables,
            transport,
            _nearby: nearby,
            second_heap: OnceLock::new(),
            device_segments: Mutex::default(),
            memory,
            kernel_memory,
            _heap: heap,
            device_heap: opened.device_heap,
            gpu,
            liveness,
            settings,
            backend: opened.backend,
            local_pes: membership.local_pes,
            local_rank: membership.local_rank,
        }))
    }

    #[inline]
    pub fn world(&self) -> &World<'_> {
        self.world.get()
    }

    pub fn transport(&self) -> &dyn AnyTransport {
        self.transport.get()
    }

    pub fn memory(&self) -> &SharedMemory {
        self.memory.get()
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
        while let Some(awaited) = awaited()? {
            if let Some(after) = timeout.filter(|&after| stopwatch.read(wait.now()) >= after) {
                return Err(self.world().report(farput_core::Error::Timeout { awaited, after }));
            }
            wait.pause(rounds);
            rounds = rounds.saturating_add(1);
        }
        Ok(())
    }

    /// The world, and a new endpoint of its transport.
    ///
    /// # Safety
    ///
    /// The caller holds the instance until it has dropped both.
    pub unsafe fn connect(&self) -> Result<(&'static World<'static>, Stable<dyn Endpoint>)> {
        // SAFETY: the caller holds the instance.
        unsafe { Ok((self.world.lend(), self.transport.lend().open_boxed()?.into())) }
    }

    /// The world alone.
    ///
    /// # Safety
    ///
    /// The caller holds the instance for as long as it uses the world.
    pub unsafe fn lend_world(&self) -> &'static World<'static> {
        // SAFETY: the caller holds the instance.
        unsafe { self.world.lend() }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // GPUs let go of host memory before the world unmaps it.
        self.kernel_memory.clear();
    }
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.world().fmt(f)
    }
}
