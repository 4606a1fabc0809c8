//! Reference counts for device allocations that several PEs of one process use. The driver counts
//! only uses by other processes. PEs in one process share an address, and any of them may end
//! first, so they are counted here.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use farput_core::{Error, Result};

struct Shared {
    users: usize,
    /// Its length, once its owner has left.
    len: usize,
}

fn table() -> MutexGuard<'static, BTreeMap<u64, Shared>> {
    static TABLE: Mutex<BTreeMap<u64, Shared>> = Mutex::new(BTreeMap::new());
    crate::locked(&TABLE)
}

/// Lets other PEs join the owner of the allocation at `address`.
pub(crate) fn offer(address: u64) {
    table().entry(address).or_insert(Shared { users: 1, len: 0 });
}

/// Counts one more user of an allocation that was offered.
pub(crate) fn join(address: u64) -> Result<u64> {
    let gone = Error::Invalid { rule: "a device heap must last until its peers have opened it" };
    table().get_mut(&address).ok_or(gone)?.users += 1;
    Ok(address)
}

/// Drops one user, and returns the allocation's length if the caller was the last and must free it.
/// The owner passes the real `len`, and the others pass 0.
pub(crate) fn leave(address: u64, len: usize) -> Option<usize> {
    let mut table = table();
    let Some(shared) = table.get_mut(&address) else { return Some(len) };
    (shared.users, shared.len) = (shared.users - 1, shared.len.max(len));
    (shared.users == 0).then(|| table.remove(&address))?.map(|shared| shared.len)
}
