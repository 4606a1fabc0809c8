//! Which processes count as one machine, and as one user, and what state they are in.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, AsRawFd};

use farput_core::{Error, Result};
use rustix::fs;
use rustix::io::retry_on_intr;

/// A number that two processes share exactly if they have the same running kernel and network
/// namespace. They then reach each other's abstract Unix sockets, and can pass descriptors.
pub fn id() -> Result<u64> {
    let network = retry_on_intr(|| fs::stat("/proc/thread-self/ns/net"))
        .map_err(|errno| Error::os("reading /proc/thread-self/ns", errno.raw_os_error()))?;
    let mut hasher = DefaultHasher::new();
    (kernel_id()?, network.st_ino).hash(&mut hasher);
    Ok(hasher.finish())
}

/// A number that two processes share exactly if they have the same running kernel, and so compete
/// for the same cores.
pub fn kernel_id() -> Result<u64> {
    let boot =
        crate::descriptor::read_to_string("/proc/sys/kernel/random/boot_id").map_err(|error| {
            Error::os("reading the boot id in /proc", error.raw_os_error().unwrap_or(0))
        })?;
    let mut hasher = DefaultHasher::new();
    boot.hash(&mut hasher);
    Ok(hasher.finish())
}

/// Who is at the other end of a Unix socket, as this process's namespaces number them. The process
/// id is 0 if it is in another PID namespace, which rustix's type for this cannot hold.
pub fn peer_of(socket: impl AsFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    let buffer = (&raw mut peer).cast();
    // SAFETY: the buffer is as long as is said, and any bytes are a `ucred`.
    let status =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, buffer, &mut len) };
    (status == 0).then_some(peer)
}

/// Whether the other end of a Unix socket is a process of this user.
pub fn is_this_users(socket: impl AsFd) -> bool {
    peer_of(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// The `nth` field after the name in the `stat` file of `process`.
fn stat_field(process: u32, nth: usize) -> Option<String> {
    let stat = crate::descriptor::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The program's name is in brackets, and may hold anything.
    Some(stat.rsplit_once(')')?.1.split_whitespace().nth(nth)?.into())
}

/// Whether a signal or a debugger has stopped `process`.
pub fn is_stopped(process: u32) -> bool {
    matches!(stat_field(process, 0).as_deref(), Some("T" | "t"))
}

/// The parent of `process`, if that exists.
pub fn parent_of(process: u32) -> Option<u32> {
    stat_field(process, 1)?.parse().ok()
}
