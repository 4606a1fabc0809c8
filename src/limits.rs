//! What a PE needs of its process's limits.

use farput_os::address_space;

use crate::Error;

/// The address space that a PE's control segment and the heap's padding take, at most.
const BESIDE_EACH_HEAP: usize = 16 << 20;

/// The same for the library's threads, each of which gets an arena from `malloc`.
const FOR_THREADS: usize = 256 << 20;

/// Where start-up ran into `ulimit -v`, names what all of it needs, and not only the one mapping
/// that failed.
pub(crate) fn with_whole_need(error: Error, heap_size: usize, local_pes: usize) -> Error {
    // Aligning this PE's heap takes up to its size again, for a moment.
    let heaps = heap_size.saturating_add(BESIDE_EACH_HEAP).saturating_mul(local_pes + 1);
    match (&error, address_space::check_room(heaps.saturating_add(FOR_THREADS))) {
        (Error::Core(first), Err(whole)) if address_space::is_exhausted(first) => whole.into(),
        _ => error,
    }
}
