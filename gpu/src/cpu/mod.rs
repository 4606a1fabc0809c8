//! CPU threads standing in for a GPU.

mod virtual_memory;

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};

use farput_core::{Allocator, Error, Region, Result, Transfer};

use crate::sharing::sharers;
use crate::{AtomicRequest, AtomicUnit, Exported, GpuId, Platform, VirtualMemory, locked};

/// One page. Real drivers also align a heap to more than the 256 bytes that they promise.
const ALIGN: usize = 4096;
const NO_MEMORY: Error = Error::os("allocating host memory", 12);
const ONE_PROCESS: Error = Error::Unsupported {
    what: "this use of the CPU platform's device memory from another process or platform",
    remedy: "start the PEs as threads, all on this platform, or set FARPUT_HEAP=host",
};

/// The length of each range that stands for device memory, by its start.
static DEVICE_RANGES: Mutex<BTreeMap<u64, usize>> = Mutex::new(BTreeMap::new());

/// An [`Allocator`] of this process's ordinary memory, aligned to at most 256 bytes. Its device
/// address is its host address.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostMemory;

fn layout_of(len: usize) -> Result<Layout> {
    Layout::from_size_align(len.max(1), ALIGN).or(Err(NO_MEMORY))
}

fn address_of(host: NonNull<u8>) -> u64 {
    host.as_ptr().expose_provenance() as u64
}

fn pointer_to(address: u64) -> NonNull<u8> {
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize)).unwrap_or(NonNull::dangling())
}

// SAFETY: `alloc_zeroed` gives zeroed memory that is ours until `dealloc`.
unsafe impl Allocator for HostMemory {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        crate::allocators::check_align(layout)?;
        // SAFETY: the size is not 0.
        let host = NonNull::new(unsafe { alloc::alloc_zeroed(layout_of(layout.size())?) })
            .ok_or(NO_MEMORY)?;
        let mut region = Region::on_host(host, layout.size());
        region.device = Some(address_of(host));
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        if let (Some(host), Ok(layout)) = (region.host, layout_of(region.len)) {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(host.as_ptr(), layout) };
        }
    }
}

/// The [`Platform`] of the device header compiled as plain C++: all its memory is the host's.
/// PEs can have a device heap on it, which grows as a GPU's does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

// SAFETY: all memory comes from `HostMemory`, and a device address is a host address.
unsafe impl Platform for Cpu {
    fn allocate_pinned(&self, len: usize) -> Result<Region> {
        HostMemory.allocate(Layout::array::<u8>(len).or(Err(NO_MEMORY))?)
    }

    unsafe fn free_pinned(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { HostMemory.release(region) }
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        let address = self.allocate_pinned(len)?.device.ok_or(NO_MEMORY)?;
        locked(&DEVICE_RANGES).insert(address, len);
        Ok(address)
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        if let Some(len) = sharers::leave(address, len) {
            locked(&DEVICE_RANGES).remove(&address);
            // SAFETY: the caller's promise is passed on, and no other PE uses the memory.
            unsafe { HostMemory.release(Region::on_host(pointer_to(address), len)) }
        }
    }

    fn host_view(&self, address: u64) -> Option<NonNull<u8>> {
        Some(pointer_to(address))
    }

    unsafe fn register(&self, host: NonNull<u8>, _len: usize) -> Result<u64> {
        Ok(address_of(host))
    }

    unsafe fn unregister(&self, _host: NonNull<u8>) {}

    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            // A GPU's copy engine does not tear an aligned scalar, and `memmove` might.
            let transfer = if matches!(len, 2 | 4 | 8) && to.is_multiple_of(len as u64) {
                let mut value = [0; 8];
                from.copy_to(NonNull::from(&mut value).cast(), len);
                Transfer::Store { value: u64::from_le_bytes(value), len }
            } else {
                Transfer::Put { source: from, len }
            };
            transfer.execute(pointer_to(to));
        }
        // Completes the copy, for every other thread, before the call returns.
        fence(SeqCst);
        Ok(())
    }

    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { Transfer::Get { destination: to, len }.execute(pointer_to(from)) };
        Ok(())
    }

    unsafe fn copy_between(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.upload(to, pointer_to(from), len) }
    }

    fn keeps_host_addresses(&self) -> bool {
        true
    }

    fn owns(&self, address: u64) -> bool {
        let ranges = locked(&DEVICE_RANGES);
        ranges
            .range(..=address)
            .next_back()
            .is_some_and(|(start, &len)| address - start < len as u64)
    }

    fn may_block(&self) -> bool {
        false
    }

    fn id(&self) -> Result<GpuId> {
        Ok(GpuId::new("cpu"))
    }

    fn virtual_memory(self: Arc<Self>) -> Option<Arc<dyn VirtualMemory>> {
        Some(self)
    }

    /// CPU threads have no occupancy limit, so this only sets how many blocks a call uses.
    fn multiprocessors(&self) -> Result<u32> {
        Ok(16)
    }

    fn atomic_unit(self: Arc<Self>) -> Result<Box<dyn AtomicUnit>> {
        Ok(Box::new(Self))
    }

    fn export(&self, address: u64) -> Result<Exported> {
        sharers::offer(address);
        Ok(Exported::new(0, address, [0; 64]))
    }

    fn import(&self, exported: &Exported) -> Result<u64> {
        let is_near = exported.is_ours() && self.owns(exported.address);
        if is_near { sharers::join(exported.address) } else { Err(ONE_PROCESS) }
    }

    unsafe fn close(&self, _: &Exported, address: u64) {
        // SAFETY: it is freed only once no PE uses it.
        unsafe { self.free_device(address, 0) }
    }
}

impl AtomicUnit for Cpu {
    unsafe fn start(
        &self,
        &AtomicRequest { word, atomic, reply, stamp }: &AtomicRequest,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the word and the reply. Each store is a release.
        unsafe {
            for (at, value) in [(reply, atomic.execute(pointer_to(word))), (reply + 8, stamp)] {
                Transfer::Store { value, len: 8 }.execute(pointer_to(at));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}
