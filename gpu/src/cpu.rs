//! CPU threads standing in for a GPU.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use farput_core::{Allocator, Error, Region, Result, Transfer};

use crate::Platform;

const ALIGN: usize = 256;
const NO_MEMORY: Error = Error::os("allocating host memory", 12);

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
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

// SAFETY: all memory comes from `HostMemory`, and a device address is a host address.
unsafe impl Platform for Cpu {
    fn allocate_pinned(&self, len: usize) -> Result<Region> {
        HostMemory.allocate(layout_of(len)?)
    }

    unsafe fn free_pinned(&self, region: Region) {
        // SAFETY: the caller's promise is passed on.
        unsafe { HostMemory.release(region) }
    }

    fn allocate_device(&self, len: usize) -> Result<u64> {
        self.allocate_pinned(len)?.device.ok_or(NO_MEMORY)
    }

    unsafe fn free_device(&self, address: u64, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { HostMemory.release(Region::on_host(pointer_to(address), len)) }
    }

    unsafe fn register(&self, host: NonNull<u8>, _len: usize) -> Result<u64> {
        Ok(address_of(host))
    }

    unsafe fn unregister(&self, _host: NonNull<u8>) {}

    unsafe fn upload(&self, to: u64, from: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { Transfer::Put { source: from, len }.execute(pointer_to(to)) };
        Ok(())
    }

    unsafe fn download(&self, to: NonNull<u8>, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { Transfer::Get { destination: to, len }.execute(pointer_to(from)) };
        Ok(())
    }
}
