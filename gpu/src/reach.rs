//! Where an array lies in the main heap, for kernels that have no table of segments.

use farput_core::{Element, Error, Result, Slice, World};

/// How far into the heap an array begins.
pub fn place_in_heap<T: Element>(world: &World<'_>, array: Slice<'_, T>) -> Result<u64> {
    let heap = world.heap();
    let within = array.offset_in(world, 0)?.checked_sub(heap.start);
    within.filter(|&within| within <= heap.region.len as u64).ok_or(Error::Unsupported {
        what: "an added segment in a kernel",
        remedy: "allocate on the symmetric heap",
    })
}
