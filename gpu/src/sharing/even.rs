//! Device heaps at `base + pe × stride`, which can grow.

use std::alloc::Layout;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use bytemuck::{Pod, Zeroable};
use farput_core::checks::require;
use farput_core::{Allocator, Bootstrap, Error, Region, Result};

use super::range::{Mapper, Range, RangeId};
use crate::agree::{all_agree, fail_together, gather};
use crate::peer::{GRANULE, GpuId, this_process};
use crate::{Platform, heap_reserve};

/// A heap that grows starts with this many bytes, and grows by multiples of it.
const STEP: usize = 32 << 20;
/// The most that one heap grows to, and the most addresses that all together reserve.
const LARGEST_HEAP: usize = 256 << 30;
const LARGEST_RANGE: usize = 8 << 40;

/// What a PE tells the others first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PeInfo {
    /// The PE's process, and a serial number within it. PE 0's value identifies the range.
    id: RangeId,
    gpu: GpuId,
    /// The memory of its GPU, or 0 if that has no virtual-memory calls.
    total: u64,
    /// The size that it asks for, or 0.
    size: u64,
}

/// The heaps of all PEs of a one-machine job, evenly spaced in one reserved range. Kernels find a
/// peer without a table, and a heap grows without moving. It is also the allocator of this PE's
/// heap.
#[derive(Debug)]
pub struct EvenHeaps {
    mapper: Mapper,
    range: Arc<Range>,
    me: usize,
    pes: usize,
    stride: usize,
    /// How far each heap can grow. The words that kernels synchronise on come after that.
    size: usize,
    /// How much of each is mapped, from its start.
    mapped: AtomicUsize,
    spans_processes: bool,
    pub(crate) has_atomics: bool,
    is_allocated: AtomicBool,
}

impl EvenHeaps {
    /// Maps heaps of `size` bytes in full. With no size, it maps only the start of heaps that can
    /// grow to the size of the smallest GPU. All PEs call it together. All get `None` if one lacks
    /// the virtual-memory calls or cannot see every other GPU, since only the vendor's IPC handles
    /// can open a hidden GPU.
    pub fn new(
        platform: &Arc<dyn Platform>,
        size: Option<usize>,
        members: &mut dyn Bootstrap,
    ) -> Result<Option<Self>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (memory, gpu) = (platform.clone().virtual_memory(), platform.id().unwrap_or_default());
        let total = memory.as_ref().and_then(|memory| memory.total().ok()).unwrap_or(0) as u64;
        let id = [this_process(), SERIAL.fetch_add(1, Relaxed)];
        let asked = size.map_or(0, |size| size.max(1) as u64);
        let all = gather(members, PeInfo { id, gpu, total, size: asked })?;
        let links: Vec<_> = all.iter().map(|peer| platform.link_to(peer.gpu)).collect();
        let is_able = all_agree(members, total != 0 && links.iter().all(|link| link.is_visible))?;
        let Some(memory) = memory.filter(|_| is_able) else { return Ok(None) };
        let has_atomics = all_agree(members, links.iter().all(|link| link.atomics))?;

        let (pes, asked) = (all.len(), all.iter().fold(0, |most, pe| pe.size.max(most)) as usize);
        let smallest = all.iter().fold(total, |least, pe| pe.total.min(least)) as usize;
        let limit = smallest.min(LARGEST_HEAP).min(LARGEST_RANGE / pes).next_multiple_of(STEP);
        let size = if asked == 0 { limit } else { asked };
        let stride = (size + heap_reserve(size)).next_multiple_of(GRANULE);
        let range = fail_together(members, Range::shared(all[0].id, &memory, pes * stride))?;
        let heaps = Self {
            mapper: Mapper { memory, gpu },
            range,
            me: members.rank(),
            pes,
            stride,
            size,
            mapped: AtomicUsize::new(if asked == 0 { STEP } else { size }),
            spans_processes: all.iter().any(|pe| pe.id[0] != id[0]),
            has_atomics,
            is_allocated: AtomicBool::new(false),
        };
        if asked == 0 {
            heaps.map(0, STEP, members)?;
            heaps.map(size, stride - size, members)?;
        } else {
            heaps.map(0, stride, members)?;
        }
        Ok(Some(heaps))
    }

    /// The size of each heap, or how far it can grow.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many bytes of each heap are backed by memory.
    pub fn mapped(&self) -> usize {
        self.mapped.load(Acquire)
    }

    /// Gives memory to at least the first `len` bytes of every heap. All PEs call it together, with
    /// the same length, and it fails on all if it fails on one.
    pub fn grow(&self, len: usize, members: &mut dyn Bootstrap) -> Result<()> {
        let (before, after) = (self.mapped(), len.min(self.size).next_multiple_of(STEP));
        if len.min(self.size) > before {
            self.map(before, after - before, members)?;
            self.mapped.store(after, Release);
        }
        Ok(())
    }

    /// This GPU's address for each PE's heap.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = u64> {
        (0..self.pes).map(|pe| self.address(pe))
    }

    pub(crate) fn own_address(&self) -> u64 {
        self.address(self.me)
    }

    /// Whether these bytes of a heap are backed by memory.
    pub(crate) fn holds(&self, within: u64, len: usize) -> bool {
        let mapped = self.mapped();
        within as usize + len <= mapped || within as usize >= self.size || mapped == self.size
    }

    fn address(&self, pe: usize) -> u64 {
        self.range.start + (pe * self.stride) as u64
    }

    /// Maps the same granules of every heap, which have no memory yet.
    fn map(&self, offset: usize, len: usize, members: &mut dyn Bootstrap) -> Result<()> {
        let part = |pe: usize| self.address(pe) + offset as u64;
        // SAFETY: these are granules of this PE's own heap.
        let created = unsafe { self.range.create(&self.mapper, part(self.me), len) };
        let outcome = fail_together(members, created).and_then(|file| {
            let mapped = self.map_peers(&file, part, len, members);
            fail_together(members, mapped)
        });
        if outcome.is_err() {
            // SAFETY: the call fails on every PE, so none has been given these addresses.
            (0..self.pes).for_each(|pe| unsafe { self.range.unmap(part(pe)) });
        }
        outcome
    }

    fn map_peers(
        &self,
        own: &OwnedFd,
        part: impl Fn(usize) -> u64,
        len: usize,
        members: &mut dyn Bootstrap,
    ) -> Result<()> {
        if self.spans_processes {
            farput_backend_ipc::exchange_descriptors(members, Some(own.as_fd()), |pe, file| {
                // SAFETY: every PE has created `len` bytes for this part of its heap.
                unsafe { self.range.import(&self.mapper, part(pe), len, file.as_fd()) }
            })?;
        }
        for pe in 0..self.pes {
            let rule = "PEs that share device heaps must run as one user: or set FARPUT_HEAP=host";
            require(self.range.allow(&self.mapper, part(pe))?, rule)?;
        }
        Ok(())
    }
}

// SAFETY: the one region is this PE's heap, which is zeroed and stays until the allocator is
// dropped. Whoever uses a heap that grows calls `grow` before touching more of it.
unsafe impl Allocator for EvenHeaps {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let fits = layout.size() <= self.stride && layout.align() <= GRANULE;
        if !fits || self.is_allocated.swap(true, Relaxed) {
            return Err(Error::Invalid {
                rule: "a PE has one heap, of the size that was reserved",
            });
        }
        Ok(Region::on_device(self.own_address(), layout.size()))
    }

    unsafe fn release(&self, _: Region) {}
}
