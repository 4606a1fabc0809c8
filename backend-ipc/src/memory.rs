//! Memory that other processes can map.

use std::alloc::Layout;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use farput_core::{Allocator, Error, Region, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::mapping::{self, Mapping};
use crate::os;

/// Memory is committed in steps of this size, so that PEs which together ask for too much each
/// find out before the kernel kills one.
const COMMIT_STEP: usize = 64 << 20;

#[derive(Debug)]
struct Entry {
    mapping: Mapping,
    /// None once the region is retired.
    file: Option<OwnedFd>,
}

/// An [`Allocator`] of `memfd` mappings. A page costs memory only once it is committed or touched,
/// and the size of `/dev/shm` does not matter.
#[derive(Debug, Default)]
pub struct SharedMemory {
    entries: Mutex<Vec<Entry>>,
}

impl SharedMemory {
    /// An allocator that holds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_file<T>(
        &self,
        region: &Region,
        action: impl FnOnce(&OwnedFd) -> Result<T>,
    ) -> Result<T> {
        let entries = self.entries();
        let file = entries
            .iter()
            .find(|entry| Some(entry.mapping.start) == region.host)
            .and_then(|entry| entry.file.as_ref());
        action(
            file.ok_or(Error::Invalid { rule: "the region must be a live one of this allocator" })?,
        )
    }

    /// Gives a region's memory back, but keeps its addresses valid until the allocator is dropped,
    /// so that an operation which is still in flight lands nowhere.
    pub fn retire(&self, region: &Region) {
        for entry in
            self.entries().iter_mut().filter(|entry| Some(entry.mapping.start) == region.host)
        {
            entry.mapping.retire();
            entry.file = None;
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
                self.with_file(&region, |file| mapping::map_over(start, len, file))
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
        let file = farput_os::descriptor::open(|| {
            fs::memfd_create("farput", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        })
        .map_err(os("memfd_create"))?;
        fs::ftruncate(&file, len as u64).map_err(os("sizing shared memory"))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)
            .map_err(os("sealing shared memory"))?;
        let mapping = Mapping::shared(&file, len, layout.align().max(page))?;
        let mut region = Region::on_host(mapping.start, layout.size());
        region.descriptor = Some(file.as_raw_fd());
        self.entries().push(Entry { mapping, file: Some(file) });
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        self.entries().retain(|entry| Some(entry.mapping.start) != region.host);
    }

    unsafe fn commit(&self, region: &Region, offset: usize, len: usize) -> Result<()> {
        self.with_file(region, |file| {
            for done in (0..len).step_by(COMMIT_STEP) {
                if len >= COMMIT_STEP {
                    // What the file holds already may all lie within this range.
                    let held = fs::fstat(file).map_err(os("fstat"))?.st_blocks as u64 * 512;
                    check_available((len as u64).saturating_sub(held))?;
                }
                let step = COMMIT_STEP.min(len - done) as u64;
                fs::fallocate(file, FallocateFlags::empty(), (offset + done) as u64, step)
                    .map_err(os("committing shared memory"))?;
            }
            Ok(())
        })
    }
}

/// The kernel lets a `memfd` outgrow memory, and then kills a process of its choice.
fn check_available(need: u64) -> Result<()> {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = |name: &str| {
        info.lines().find_map(|line| {
            line.strip_prefix(name)?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
        })
    };
    match kibibytes("MemAvailable:").map(|free| (free + kibibytes("SwapFree:").unwrap_or(0)) * 1024)
    {
        Some(limit) if need > limit => Err(Error::Limit {
            what: "bytes of free memory",
            need,
            limit,
            remedy: "allocate less, or run fewer PEs on this machine",
        }),
        _ => Ok(()),
    }
}
