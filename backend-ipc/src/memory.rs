//! Memory that other processes can map.

use std::alloc::Layout;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use farput_core::{Allocator, Bootstrap, Error, Region, Result};

use crate::available;
use crate::backing::{Backing, Credit};
use crate::mapping::{self, Mapping};
use crate::reserved::Reservations;
use crate::retired::Retired;

/// The part of a region that core dumps hold grows by whole huge pages, so that none is split.
const DUMP_STEP: usize = 2 << 20;

/// Below this size, writing zeros costs less than asking which pages have any other bytes.
const SMALLEST_LAZY_ZEROING: usize = 64 << 10;

#[derive(Debug)]
struct Entry {
    /// First, since its thread uses the mapping.
    reservations: Reservations,
    mapping: Mapping,
    backing: Backing,
    /// How many of its first bytes core dumps hold.
    dumped: usize,
}

impl Entry {
    fn dump_up_to(&mut self, end: usize) {
        if end > self.dumped {
            self.dumped = end.next_multiple_of(DUMP_STEP);
            self.mapping.dump(self.dumped);
        }
    }
}

const NOT_LIVE: Error = Error::Invalid { rule: "the region must be a live one of this allocator" };

/// An [`Allocator`] of `memfd` mappings. A page costs memory only once it is committed or touched,
/// and the size of `/dev/shm` does not matter. A core dump holds a region up to the last byte that
/// has been committed or reserved.
#[derive(Debug, Default)]
pub struct SharedMemory {
    entries: Mutex<Vec<Entry>>,
    retired: Retired,
    credit: Mutex<Credit>,
    is_for_pinning: bool,
    /// How many PEs this machine has, or 0 if that is not known.
    local_pes: AtomicUsize,
    /// Whether something has been reserved that no check has found room for.
    is_unchecked: AtomicBool,
}

impl SharedMemory {
    /// An allocator that holds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The same for memory that a device will pin whole. A region is backed as it is allocated, so
    /// that one which does not fit is an error: while pinning it, the kernel would kill a process.
    pub fn for_pinning() -> Self {
        Self { is_for_pinning: true, ..Self::default() }
    }

    /// Says how many of the job's PEs share this machine's memory, which makes most checks for room
    /// cheap in a large job.
    pub fn set_local_pes(&self, pes: usize) {
        self.local_pes.store(pes, Relaxed);
    }

    /// Lets large ranges of a heap go back to the system when they have been free for some seconds.
    ///
    /// # Safety
    ///
    /// The region's last [`GUARD_BYTES`](crate::GUARD_BYTES) have no other use. Whoever pins any of
    /// its free pages, in any process, has called [`keep_pages`](crate::keep_pages) first.
    pub unsafe fn allow_returns(&self, heap: &Region) -> Result<()> {
        self.with_entry(heap, |Entry { reservations, mapping, .. }| {
            // SAFETY: the caller's promise, and an entry drops its reservations first.
            unsafe { reservations.allow_returns(mapping.start, heap.len) };
            Ok(())
        })
    }

    /// How many bytes its heaps have reserved that have no memory yet.
    fn untouched(&self) -> u64 {
        self.entries().iter().map(|it| it.reservations.untouched(&it.backing) as u64).sum()
    }

    fn give_up_spare(&self) {
        self.entries().iter().for_each(|entry| entry.reservations.give_up_spare(&entry.backing));
    }

    fn credit(&self) -> MutexGuard<'_, Credit> {
        self.credit.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_entry<T>(
        &self,
        region: &Region,
        action: impl FnOnce(&mut Entry) -> Result<T>,
    ) -> Result<T> {
        let mut entries = self.entries();
        let entry = entries.iter_mut().find(|entry| Some(entry.mapping.start) == region.host);
        action(entry.ok_or(NOT_LIVE)?)
    }

    fn remove(&self, region: &Region) -> Option<Mapping> {
        let mut entries = self.entries();
        let index = entries.iter().position(|entry| Some(entry.mapping.start) == region.host)?;
        Some(entries.remove(index).mapping)
    }

    /// Gives a region's memory back, but keeps its addresses valid until the allocator is dropped,
    /// so that an operation which is still in flight cannot fault. A later region may get them.
    pub fn retire(&self, region: &Region) {
        if let Some(mapping) = self.remove(region) {
            self.retired.keep(mapping);
        }
    }

    /// Makes the caller's own pages shareable. The region is a second view of them: they keep their
    /// address and contents.
    ///
    /// # Safety
    ///
    /// `memory` is ordinary private memory, valid for reads and writes, that nothing else uses
    /// during this call. It stays mapped until [`restore`](Self::restore).
    pub unsafe fn adopt(&self, memory: NonNull<[u8]>) -> Result<Region> {
        let (start, len, page) = (memory.cast::<u8>(), memory.len(), rustix::param::page_size());
        if len == 0 || !(start.addr().get() | len).is_multiple_of(page) {
            return Err(Error::Invalid {
                rule: "memory to share must be whole pages: align its address and its length to the page size",
            });
        }
        let region =
            self.allocate(Layout::from_size_align(len, page).expect("the memory exists"))?;
        // SAFETY: the region is new and as long as `memory`, which is the caller's to replace.
        let adopted = unsafe {
            self.commit(&region, 0, len).and_then(|()| {
                start.copy_to_nonoverlapping(region.host.expect("it is host memory"), len);
                self.with_entry(&region, |entry| mapping::map_over(start, len, &entry.backing.file))
            })
        };
        // SAFETY: nobody else has seen the region.
        adopted.map(|()| region).inspect_err(|_| unsafe { self.release(region) })
    }

    /// Makes adopted pages private again, with what they now hold.
    ///
    /// # Safety
    ///
    /// `region` is live and came from adopting `memory`, which nothing else uses during this call.
    pub unsafe fn restore(&self, region: &Region, memory: NonNull<[u8]>) -> Result<()> {
        let (destination, len) = (memory.cast(), memory.len());
        // SAFETY: the pages are the caller's to replace, and the region is a view of the old ones.
        unsafe {
            mapping::blank(destination, len)?;
            farput_core::Transfer::Get { destination, len }
                .execute(region.host.expect("it is host memory"));
        }
        Ok(())
    }
}

// SAFETY: each region is a new file, which is zeroed, in a mapping that lives until it is released.
// The file is sealed, so no peer can shrink it under the mapping.
unsafe impl Allocator for SharedMemory {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let page = rustix::param::page_size();
        let len = layout.size().max(1).next_multiple_of(page);
        let mut backing = Backing::new(len)?;
        if self.is_for_pinning {
            backing.commit(0..len, &mut self.credit(), 0)?;
        }
        let mapping = self.retired.map(&backing.file, len, layout.align().max(page))?;
        let mut region = Region::on_host(mapping.start, layout.size());
        region.descriptor = Some(backing.file.as_raw_fd());
        self.entries().push(Entry {
            reservations: Reservations::default(),
            mapping,
            backing,
            dumped: 0,
        });
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        if let Some(mapping) = self.remove(&region) {
            self.retired.release(mapping);
        }
    }

    unsafe fn commit(&self, region: &Region, offset: usize, len: usize) -> Result<()> {
        let commit = |promised| {
            self.with_entry(region, |entry| {
                entry.backing.commit(offset..offset + len, &mut self.credit(), promised)?;
                entry.dump_up_to(offset + len);
                Ok(())
            })
        };
        let bytes = offset..offset + len;
        if self.with_entry(region, |entry| Ok(entry.backing.is_committed(&bytes)))? {
            return Ok(());
        }
        commit(self.untouched()).or_else(|_| {
            self.give_up_spare();
            commit(self.untouched())
        })
    }

    unsafe fn reserve(&self, region: &Region, offset: usize, len: usize) -> Result<bool> {
        self.with_entry(region, |entry| {
            entry.dump_up_to(offset + len);
            let bytes = offset..offset + len;
            if len > 0 && !self.is_for_pinning && entry.reservations.reserve(bytes, region.len) {
                self.is_unchecked.store(true, Relaxed);
            }
            Ok(self.is_unchecked.load(Relaxed))
        })
    }

    fn check_reserved(
        &self,
        members: &mut dyn Bootstrap,
        largest: &dyn Fn(u64) -> Result<u64>,
    ) -> Result<()> {
        // Mostly there is room even if every PE here needs as much as the neediest of the job.
        let pes = Some(self.local_pes.load(Relaxed)).filter(|&pes| pes > 0);
        let at_most = largest(self.untouched())? * pes.unwrap_or(members.size()) as u64;
        if largest(available::room_for(at_most).is_err().into())? != 0 {
            self.give_up_spare();
            // No PE measures before all have returned what they can.
            largest(0)?;
            available::check_together(self.untouched(), members)?;
        }
        self.is_unchecked.store(false, Relaxed);
        Ok(())
    }

    unsafe fn unreserve(&self, region: &Region, offset: usize, len: usize) {
        let _ = self.with_entry(region, |entry| {
            entry.reservations.unreserve(offset..offset + len);
            Ok(())
        });
    }

    unsafe fn zero(&self, region: &Region, offset: usize, len: usize) -> bool {
        let (bytes, start) = (offset..offset + len, region.host.expect("it is host memory"));
        // SAFETY: each part is within the range, which the caller alone uses.
        let clear = |part: std::ops::Range<usize>| unsafe {
            start.add(part.start).write_bytes(0, part.len())
        };
        if len < SMALLEST_LAZY_ZEROING {
            clear(bytes);
            return true;
        }
        let touched = self.with_entry(region, |it| Ok(it.reservations.touched(bytes, &it.backing)));
        touched.map(|parts| parts.into_iter().for_each(clear)).is_ok()
    }
}
