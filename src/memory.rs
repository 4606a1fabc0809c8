//! Ordinary memory of this process, for rings whose producers are CPU threads.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use farput_core::{Allocator, Error, Region, Result};

/// Rings ask for no more than this alignment.
const ALIGN: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct HostMemory;

fn layout_of(len: usize) -> Result<Layout> {
    Layout::from_size_align(len.max(1), ALIGN).or(Err(Error::os("allocating a ring", libc::ENOMEM)))
}

// SAFETY: `alloc_zeroed` gives zeroed memory that is ours until `dealloc`.
unsafe impl Allocator for HostMemory {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        assert!(layout.align() <= ALIGN);
        // SAFETY: the size is not 0.
        let address = NonNull::new(unsafe { alloc::alloc_zeroed(layout_of(layout.size())?) });
        let address = address.ok_or(Error::os("allocating a ring", libc::ENOMEM))?;
        // A CPU thread that stands in for a kernel finds it at the same address.
        let mut region = Region::on_host(address, layout.size());
        region.device = Some(address.as_ptr().expose_provenance() as u64);
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        if let (Some(address), Ok(layout)) = (region.host, layout_of(region.len)) {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(address.as_ptr(), layout) };
        }
    }
}
