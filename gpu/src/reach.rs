//! How kernels reach a PE's heap, for every kind of channel.

use std::sync::Arc;

use farput_core::{Element, Error, Region, Result, Slice, World};

use crate::Platform;

/// Host heaps that the GPU can reach until this is dropped.
#[derive(Debug)]
pub struct Registrations(Arc<dyn Platform>, Vec<Region>);

impl Registrations {
    /// None as yet.
    pub fn new(platform: &Arc<dyn Platform>) -> Self {
        Self(platform.clone(), Vec::new())
    }

    /// Lets kernels reach this PE's host heap, and if `direct` those of its machine's other PEs.
    /// Returns the address of each PE's, or 0.
    ///
    /// # Safety
    ///
    /// `world` outlives `self`, and kernels that use the addresses end before `self` is dropped.
    pub unsafe fn add_heaps(&mut self, world: &World<'_>, direct: bool) -> Result<Vec<u64>> {
        let Region { host: own, len, .. } = world.heap_and_reserve().region;
        let register = |pe: usize| {
            let host =
                if pe == world.pe() { own } else { world.mapped_heap(pe).filter(|_| direct) };
            let Some(host) = host else { return Ok(0) };
            // SAFETY: a world's mappings last as long as it does.
            let address = unsafe { self.0.register(host, len) }?;
            self.1.push(Region::on_host(host, len));
            Ok(address)
        };
        (0..world.size()).map(register).collect()
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        // SAFETY: whoever added them has promised that their kernels have ended.
        self.1
            .iter()
            .filter_map(|heap| heap.host)
            .for_each(|host| unsafe { self.0.unregister(host) });
    }
}

/// How far into the heap an array begins.
pub fn place_in_heap<T: Element>(world: &World<'_>, array: Slice<'_, T>) -> Result<u64> {
    let heap = world.heap();
    let within = array.offset_in(world, 0)?.checked_sub(heap.start);
    within.filter(|&within| within <= heap.region.len as u64).ok_or(Error::Unsupported {
        what: "an added segment in a kernel",
        remedy: "allocate on the symmetric heap",
    })
}
