//! The limit on open files, which a job of many PEs soon reaches.

use std::os::fd::{AsRawFd, OwnedFd};

use farput_core::{Error, Result};
use rustix::io::{self, Errno, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit to the hard one, and says whether that gave any room.
pub(crate) fn raise_descriptor_limit() -> bool {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    current != maximum && setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok()
}

/// Makes sure that this process can open `count` more files, or says what limit it needs.
#[doc(hidden)]
pub fn reserve_descriptors(count: usize) -> Result<()> {
    let limit = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    // The listing counts its own descriptor. If it cannot be opened, none is free.
    let open = std::fs::read_dir("/proc/self/fd").map_or(limit(), |all| all.count() as u64 - 1);
    let need = open.saturating_add(count as u64);
    if need > limit() {
        raise_descriptor_limit();
    }
    if need > limit() { Err(too_few(need)) } else { Ok(()) }
}

fn too_few(need: u64) -> Error {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    Error::Limit { what: "open files", need, limit, remedy: "raise `ulimit -n`" }
}

/// Calls `open`, raising the soft limit if that is in the way. The outer error is the hard limit,
/// and the inner one is any other of `open`.
#[doc(hidden)]
pub fn with_room(mut open: impl FnMut() -> io::Result<OwnedFd>) -> Result<io::Result<OwnedFd>> {
    let mut open = || match retry_on_intr(&mut open)? {
        file if file.as_raw_fd() < 3 => io::fcntl_dupfd_cloexec(file, 3),
        file => Ok(file),
    };
    let mut opened = open();
    if matches!(opened, Err(Errno::MFILE)) {
        // Another thread may just have raised it, so the second try does not depend on this one.
        raise_descriptor_limit();
        opened = open();
    }
    match opened {
        Err(Errno::MFILE) => Err(too_few(getrlimit(Resource::Nofile).current.unwrap_or(0) + 1)),
        opened => Ok(opened),
    }
}
