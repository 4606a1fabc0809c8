//! Memory from the process's own heap.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;

use farput_core::{Allocator, Error, Region, Result};

/// An [`Allocator`] over the global one.
#[derive(Debug, Default)]
pub(crate) struct Pages {
    /// The larger allocation that holds each region, by the region's address.
    live: Mutex<BTreeMap<usize, Region>>,
}

/// The system zeroes lazily only at small alignments, so regions are aligned within a larger one.
fn unaligned(len: usize) -> Result<Layout> {
    Layout::from_size_align(len, 1).or(Err(Error::Invalid { rule: "a region must fit in memory" }))
}

// SAFETY: each region lies within a zeroed allocation of its own, which only `release` frees.
unsafe impl Allocator for Pages {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let whole = unaligned(layout.size() + layout.align())?;
        // SAFETY: an alignment is at least 1, so the size is not 0.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(whole) });
        let base = base.ok_or(Error::os("allocating memory", 12))?;
        // SAFETY: the allocation has room for the padding.
        let start = unsafe { base.add(base.align_offset(layout.align())) };
        let mut live = self.live.lock().expect("no holder panics");
        live.insert(start.addr().get(), Region::on_host(base, whole.size()));
        Ok(Region::on_host(start, layout.size()))
    }

    unsafe fn release(&self, region: Region) {
        let mut live = self.live.lock().expect("no holder panics");
        let whole = region.host.and_then(|start| live.remove(&start.addr().get()));
        if let Some(Region { host: Some(base), len, .. }) = whole
            && let Ok(layout) = unaligned(len)
        {
            // SAFETY: this is the allocation that `allocate` made, and nobody uses it again.
            unsafe { alloc::dealloc(base.as_ptr(), layout) };
        }
    }
}
