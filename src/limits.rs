//! What a PE needs of its process's limits.

use farput_core::Error::Limit;
use farput_os::address_space;

use crate::Error;

/// What a PE's control segment and its heap's padding take, at most.
const BESIDE_EACH_HEAP: usize = 16 << 20;

/// The same for the library's threads, each of which gets an arena from `malloc`.
const FOR_THREADS: usize = 256 << 20;

/// What start-up takes from `malloc` and for stacks, at most.
const FOR_TABLES: usize = 16 << 20;

/// Fails while it still can: to run out of address space in `malloc` would abort the process.
pub(crate) fn check_room_to_start() -> crate::Result<()> {
    address_space::check_room(FOR_TABLES)
}

/// Where start-up ran into `ulimit -v` or `-f`, names what all of it needs, and not only the one
/// step that failed.
pub(crate) fn with_whole_need(error: Error, heap_size: usize, local_pes: usize) -> Error {
    let Limit { what: first, need: least, .. } = error else { return error };
    let each = heap_size.saturating_add(BESIDE_EACH_HEAP);
    // Aligning this PE's heap takes up to its size again, for a moment.
    let mapped = each.saturating_mul(local_pes + 1).saturating_add(FOR_THREADS);
    let checks = [address_space::check_room(mapped), farput_backend_ipc::check_file_size(each)];
    let is_whole =
        |whole: &_| matches!(*whole, Limit { what, need, .. } if what == first && need > least);
    checks.into_iter().filter_map(Result::err).find(is_whole).unwrap_or(error)
}
