//! Where a device context's rings lie.

use std::alloc::Layout;
use std::sync::Arc;

use farput_core::{Allocator, Error, Region, Result, Visibility};

use crate::{DeviceMemory, Pinned, Platform};

/// Allocates memory that kernels and proxies both load and store: pinned host memory, or device
/// memory that the CPU has mapped and must flush.
#[derive(Clone, Debug)]
pub struct RingAllocator {
    pub(crate) platform: Arc<dyn Platform>,
    pub(crate) on_device: bool,
}

const NOT_MAPPED: Error = Error::Unsupported {
    what: "a ring in the memory of a GPU other than an AMD one with a large BAR",
    remedy: "set FARPUT_RING_MEMORY=host",
};

// SAFETY: the two allocators vouch for the memory, and the platform for the CPU's view of it.
unsafe impl Allocator for RingAllocator {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        if !self.on_device {
            return Pinned(self.platform.clone()).allocate(layout);
        }
        let mut region = DeviceMemory(self.platform.clone()).allocate(layout)?;
        region.host = region.device.and_then(|address| self.platform.host_view(address));
        region.visibility = Visibility::Flushed;
        if region.host.is_none() {
            // SAFETY: nobody else has seen the region.
            unsafe { self.release(region) };
            return Err(NOT_MAPPED);
        }
        Ok(region)
    }

    unsafe fn release(&self, region: Region) {
        let platform = self.platform.clone();
        // SAFETY: the region is of that allocator, and the caller's promise is passed on.
        unsafe {
            if self.on_device {
                DeviceMemory(platform).release(region)
            } else {
                Pinned(platform).release(region)
            }
        }
    }

    fn flush(&self) {
        self.platform.flush();
    }
}
