//! The two heaps that a job may have: one in host memory, and one in device memory.

use std::alloc::Layout;

use farput_core::{Context, Element, HeapUsage, Symmetric, SymmetricHeap};
use farput_gpu::fail_together;

use crate::heap_memory::HeapMemory;
use crate::instance::{SecondHeap, object_records};
use crate::owned::Owned;
use crate::{HeapKind, Job, Result};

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
        if self.existing_heap(kind).is_none() {
            let added = self.add_heap(kind)?;
            self.instance.memory().second_heap.get_or_init(|| added);
        }
        Ok(self.existing_heap(kind).expect("it exists by now"))
    }

    /// The same, unless that heap has not been made yet. Peers take no part.
    pub fn existing_heap(&self, kind: HeapKind) -> Option<Heap<'_>> {
        let context = self.context();
        let heap = match kind == self.heap_kind() {
            true => context.world().main_heap(),
            false => self.instance.memory().second_heap.get()?.get(),
        };
        Some(Heap { context, heap })
    }

    /// The kind of the main heap, on which [`Context::alloc`] allocates.
    pub fn heap_kind(&self) -> HeapKind {
        self.instance.settings.heap
    }

    fn add_heap(&self, kind: HeapKind) -> Result<SecondHeap> {
        let (instance, team) = (&self.instance, self.context().team_world());
        let (settings, pes) = (&instance.settings, &mut self.context().bootstrap(&team));
        let has_gpu =
            if kind == HeapKind::Host { Ok(()) } else { instance.gpu.platform().map(drop) };
        fail_together(pes, has_gpu)?;
        let memory = HeapMemory::new(kind, settings, &instance.gpu, &instance.device_heap, pes)?;
        let (host, growth) = (instance.memory().host.clone(), instance.kernel_memory.clone());
        Owned::lending(
            (memory, host, growth, object_records()),
            |(memory, host, growth, blocks)| {
                let (size, align, allocator) = (memory.size, memory.align, memory.allocator(host));
                let region = match memory.is_one_device_buffer() {
                    true => self.allocate_on_device(size),
                    false => Layout::from_size_align(size, align)
                        .or(Err(farput_core::Error::os("allocating a heap", libc::ENOMEM)))
                        .and_then(|layout| allocator.allocate(layout)),
                };
                let segment = self.attach(&team, region, None, |area| memory.area(area))?.segment();
                // SAFETY: the segment is never removed, and `Heap` uses it only with this job's context.
                Ok(unsafe {
                    SymmetricHeap::new(segment, size, align, allocator, Some(&**growth), blocks)
                })
            },
        )
    }
}

impl<'job> Heap<'job> {
    /// As [`Context::alloc`]. The array is resized and freed as any other is.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<'job, T>> {
        self.context.alloc_in(self.heap, len, None, false)
    }

    /// As [`Context::alloc_zeroed`].
    pub fn alloc_zeroed<T: Element>(&self, len: usize) -> Result<Symmetric<'job, T>> {
        self.context.alloc_in(self.heap, len, None, true)
    }

    /// As [`Context::alloc_aligned`].
    pub fn alloc_aligned<T: Element>(
        &self,
        len: usize,
        align: usize,
    ) -> Result<Symmetric<'job, T>> {
        self.context.alloc_in(self.heap, len, Some(align), false)
    }

    /// As [`Context::heap_usage`].
    pub fn usage(&self) -> HeapUsage {
        self.context.usage_of(self.heap)
    }
}
