//! Which processes count as one machine.

use std::hash::{DefaultHasher, Hash, Hasher};

use farput_core::{Error, Result};
use rustix::fs;
use rustix::io::retry_on_intr;

use crate::os;

/// A number that two processes share exactly if they have the same running kernel and network
/// namespace. They then reach each other's abstract Unix sockets, and can pass descriptors.
pub fn machine_id() -> Result<u64> {
    let boot = farput_os::descriptor::read_to_string("/proc/sys/kernel/random/boot_id").map_err(
        |error| Error::os("reading the boot id in /proc", error.raw_os_error().unwrap_or(0)),
    )?;
    let network = retry_on_intr(|| fs::stat("/proc/thread-self/ns/net"))
        .map_err(os("reading /proc/thread-self/ns"))?;
    let mut hasher = DefaultHasher::new();
    (boot, network.st_ino).hash(&mut hasher);
    Ok(hasher.finish())
}
