//! The memory behind a symmetric heap of either kind, and the second heap that a job may have.

use std::alloc::Layout;
use std::sync::Arc;

use farput_backend_ipc::SharedMemory;
use farput_core::{
    Allocator, Block, Bootstrap, Context, Element, HeapUsage, Symmetric, SymmetricHeap,
};
use farput_gpu::{DeviceHeap, DeviceMemory, EvenHeaps, fail_together};

use crate::device::{Area, Gpu};
use crate::instance::OBJECTS;
use crate::settings::Settings;
use crate::stable::Stable;
use crate::{HeapKind, Job, Result};

/// The largest alignment of a symmetric object is the heap's size, between the two sizes of huge page.
const HOST_ALIGN: (usize, usize) = (2 << 20, 1 << 30);
/// The same on a device heap: all that GPU drivers promise.
const DEVICE_ALIGN: usize = 256;

/// Where one heap's memory comes from.
pub(crate) struct HeapMemory {
    /// Its size, or how far it can grow.
    pub size: usize,
    pub align: usize,
    source: Source,
}

enum Source {
    Host,
    /// One allocation, which a network can register and which any GPU of the machine can open.
    Device(DeviceMemory),
    Even(Arc<EvenHeaps>),
}

impl HeapMemory {
    /// All PEs call it together.
    pub fn new(
        kind: HeapKind,
        settings: &Settings,
        gpu: &Gpu,
        transport: &DeviceHeap,
        members: &mut dyn Bootstrap,
    ) -> farput_core::Result<Self> {
        let size = settings.heap_size;
        if kind == HeapKind::Host {
            let align = 1 << size.clamp(HOST_ALIGN.0, HOST_ALIGN.1).ilog2();
            return Ok(Self { size, align, source: Source::Host });
        }
        let platform = gpu.platform()?;
        transport.use_platform(&platform);
        let even = match transport.is_nearby() {
            true => None,
            false => EvenHeaps::new(&platform, settings.is_heap_size_set.then_some(size), members)?,
        };
        let Some(heaps) = even.map(Arc::new) else {
            let source = Source::Device(DeviceMemory(platform));
            return Ok(Self { size, align: DEVICE_ALIGN, source });
        };
        transport.offer(&heaps);
        let size = if settings.is_heap_size_set { size } else { heaps.size() };
        Ok(Self { size, align: DEVICE_ALIGN, source: Source::Even(heaps) })
    }

    pub fn allocator<'a>(&'a self, host: &'a SharedMemory) -> &'a dyn Allocator {
        match &self.source {
            Source::Host => host,
            Source::Device(memory) => memory,
            Source::Even(heaps) => &**heaps,
        }
    }

    /// Describes its attached segment as a heap.
    pub fn area(&self, segment: Area) -> Area {
        let even = if let Source::Even(heaps) = &self.source { Some(heaps) } else { None };
        segment.into_heap(self.size, even)
    }
}

/// The heap of the kind that `FARPUT_HEAP` does not name. Fields borrow from those below them.
pub(crate) struct SecondHeap {
    heap: SymmetricHeap<'static>,
    _blocks: Stable<[Block]>,
    _memory: Stable<HeapMemory>,
}

/// One of a job's two heaps. See [`Job::heap`].
#[derive(Clone, Copy, Debug)]
pub struct Heap<'job> {
    context: Context<'job>,
    heap: &'job SymmetricHeap<'job>,
}

impl Job {
    /// The job's heap in host or in device memory. [`Context::alloc`] uses the kind that
    /// [`Builder::heap`](crate::Builder::heap) names. All PEs make the first call for the other kind
    /// together, and that heap is then sized as the main one would be.
    ///
    /// ```
    /// use farput::{Builder, HeapKind, gpu::Cpu};
    ///
    /// let job = Builder::new().platform(std::sync::Arc::new(Cpu)).start()?;
    /// let pe = job.context();
    /// let on_host = pe.alloc_zeroed::<u64>(4)?;
    /// let on_device = job.heap(HeapKind::Device)?.alloc::<u64>(4)?;
    /// pe.put_from(&on_device, &on_host, 0)?;
    /// pe.free(on_device)?;
    /// # Ok::<(), farput::Error>(())
    /// ```
    pub fn heap(&self, kind: HeapKind) -> Result<Heap<'_>> {
        let (context, second) = (self.context(), &self.instance.second_heap);
        let heap = match second.get() {
            _ if kind == self.instance.settings.heap => context.world().main_heap(),
            Some(second) => &second.heap,
            None => self.add_heap(kind).map(|added| &second.get_or_init(|| added).heap)?,
        };
        Ok(Heap { context, heap })
    }

    fn add_heap(&self, kind: HeapKind) -> Result<SecondHeap> {
        let (instance, team) = (&self.instance, self.context().team_world());
        let (settings, pes) = (&instance.settings, &mut self.context().bootstrap(&team));
        let has_gpu =
            if kind == HeapKind::Host { Ok(()) } else { instance.gpu.platform().map(drop) };
        fail_together(pes, has_gpu)?;
        let memory = HeapMemory::new(kind, settings, &instance.gpu, &instance.device_heap, pes)?;
        let (size, align, memory) = (memory.size, memory.align, Stable::new(memory));
        // SAFETY: the instance keeps the heap, and drops it before all that it borrows.
        let (allocator, growth) = unsafe {
            let host = &*std::ptr::from_ref(instance.memory());
            (memory.lend().allocator(host), &*Arc::as_ptr(&instance.kernel_memory))
        };
        let region = match &memory.get().source {
            Source::Device(_) => self.allocate_on_device(size),
            _ => Layout::from_size_align(size, align)
                .or(Err(farput_core::Error::os("allocating a heap", libc::ENOMEM)))
                .and_then(|layout| allocator.allocate(layout)),
        };
        let segment = self.attach(&team, region, None, |area| memory.get().area(area))?.segment();
        let mut blocks = Stable::from(bytemuck::zeroed_slice_box(OBJECTS));
        // SAFETY: the segment is never removed, and `Heap` uses it only with this job's context.
        let heap = unsafe {
            SymmetricHeap::new(segment, size, align, allocator, Some(growth), blocks.lend_mut())
        };
        Ok(SecondHeap { heap, _blocks: blocks, _memory: memory })
    }
}

impl<'job> Heap<'job> {
    /// As [`Context::alloc`]. The array is resized and freed as any other is.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<'job, T>> {
        Ok(self.context.alloc_in(self.heap, len, None, false)?)
    }

    /// As [`Context::alloc_zeroed`].
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Symmetric<'job, T>> {
        Ok(self.context.alloc_in(self.heap, len, None, true)?)
    }

    /// As [`Context::alloc_aligned`].
    pub fn alloc_aligned<T: Element>(
        &self,
        len: usize,
        align: usize,
    ) -> Result<Symmetric<'job, T>> {
        Ok(self.context.alloc_in(self.heap, len, Some(align), false)?)
    }

    /// As [`Context::heap_usage`].
    pub fn usage(&self) -> HeapUsage {
        self.context.usage_of(self.heap)
    }
}
