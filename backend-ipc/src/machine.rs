//! Which processes count as one machine.

use std::hash::{DefaultHasher, Hash, Hasher};

use farput_core::Result;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::retry_on_intr;

use crate::limit::with_room;
use crate::os;

/// A number that two processes share exactly if they have the same running kernel and network
/// namespace. They then reach each other's abstract Unix sockets, and can pass descriptors.
pub fn machine_id() -> Result<u64> {
    let (path, flags) = ("/proc/sys/kernel/random/boot_id", OFlags::RDONLY | OFlags::CLOEXEC);
    let mut boot = [0_u8; 36];
    with_room(|| fs::open(path, flags, Mode::empty()))?
        .and_then(|file| retry_on_intr(|| rustix::io::read(&file, &mut boot)))
        .map_err(os("reading the boot id in /proc"))?;
    let network = retry_on_intr(|| fs::stat("/proc/thread-self/ns/net"))
        .map_err(os("reading /proc/thread-self/ns"))?;
    let mut hasher = DefaultHasher::new();
    (boot, network.st_ino).hash(&mut hasher);
    Ok(hasher.finish())
}
