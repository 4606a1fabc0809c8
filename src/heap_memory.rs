//! The memory behind a symmetric heap of either kind.

use std::sync::Arc;

use farput_backend_ipc::{GUARD_BYTES, SharedMemory};
use farput_core::{Allocator, Bootstrap};
use farput_gpu::{DeviceHeap, DeviceMemory, EvenHeaps};

use crate::HeapKind;
use crate::device::{Area, Gpu};
use crate::settings::Settings;

/// A host heap is aligned to its size, within these bounds, which are the two sizes of a huge page.
/// No object can be aligned more strictly than its heap.
const HOST_ALIGN: (usize, usize) = (2 << 20, 1 << 30);
/// The alignment of a device heap. GPU drivers promise no more.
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
    /// One address range, in which all PEs' heaps lie evenly spaced and grow on demand.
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

    /// Whether it is a single allocation in device memory, which cannot grow.
    pub fn is_one_device_buffer(&self) -> bool {
        matches!(self.source, Source::Device(_))
    }

    /// How many bytes the library needs after a job's main heap: the words in which kernels meet,
    /// and on the host the guard against returning pinned pages.
    pub fn reserve(&self) -> usize {
        let guard = if let Source::Host = self.source { GUARD_BYTES } else { 0 };
        farput_gpu::heap_reserve(self.size) + guard
    }

    /// Describes its attached segment as a heap.
    pub fn area(&self, segment: Area) -> Area {
        let even = if let Source::Even(heaps) = &self.source { Some(heaps) } else { None };
        segment.into_heap(self.size, even)
    }
}
