//! Which processes count as one machine.

use std::hash::{DefaultHasher, Hash, Hasher};

use farput_core::{Error, Result};

use crate::os;

/// A number that two processes share exactly if they can share memory through [`Ipc`](crate::Ipc):
/// they have the same running kernel, user, PID namespace and network namespace.
///
/// The network namespace counts so that containers which look like separate hosts are treated so.
pub fn machine_id() -> Result<u64> {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").map_err(|error| {
        Error::os("reading the boot id in /proc", error.raw_os_error().unwrap_or(0))
    })?;
    let namespace = |path: &str| {
        rustix::fs::stat(path).map(|stat| stat.st_ino).map_err(os("reading /proc/self/ns"))
    };
    let user = rustix::process::geteuid().as_raw();
    let mut hasher = DefaultHasher::new();
    (boot, user, namespace("/proc/self/ns/pid")?, namespace("/proc/thread-self/ns/net")?)
        .hash(&mut hasher);
    Ok(hasher.finish())
}
