//! Opening the library's file descriptors.
//!
//! None is ever 0, 1 or 2. A program may run with those closed, and what it prints would then go
//! into a socket or into shared memory.

mod unforked;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;

use farput_core::Error;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::unforked::{Unforked, fork_depth};
use crate::PerProcess;
use crate::signals::with_signals_blocked;

const FIRST_OTHER: RawFd = 3;

/// How many descriptors a raised limit leaves free, for files that are open only briefly and for
/// other libraries.
const SPARE: u64 = 64;

static PLACEHOLDERS: PerProcess<Placeholders> = PerProcess::new();

#[derive(Default)]
struct Placeholders {
    holders: usize,
    numbers: Vec<RawFd>,
}

/// Keeps new descriptors off 0, 1 and 2 while it lives. See [`hold_standard`].
#[derive(Debug)]
#[must_use]
pub struct StandardHeld {
    /// Whether it counts among the holders of placeholders.
    is_holder: bool,
}

/// Fills any of descriptors 0, 1 and 2 that are closed with placeholders, so that no new file gets
/// their numbers, even in other libraries. Reads and writes on them still fail as before.
pub fn hold_standard() -> StandardHeld {
    if has_all_standard() {
        return StandardHeld { is_holder: false };
    }
    // Signals are blocked so that a handler that exits never finds the lock held.
    with_signals_blocked(|| {
        let mut placeholders = PLACEHOLDERS.lock();
        placeholders.holders += 1;
        while !(0..FIRST_OTHER).all(is_open) {
            match fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                Ok(fd) if fd.as_raw_fd() < FIRST_OTHER => {
                    placeholders.numbers.push(fd.into_raw_fd());
                }
                Err(Errno::INTR) => {}
                _ => break,
            }
        }
    });
    StandardHeld { is_holder: true }
}

/// Whether descriptors 0, 1 and 2 are all the program's own. `poll` finds a placeholder invalid too.
fn has_all_standard() -> bool {
    let mut standard = [0, 1, 2].map(|fd| libc::pollfd { fd, events: 0, revents: 0 });
    // SAFETY: the array has three entries, and `poll` accepts numbers that are closed.
    let has_polled = unsafe { libc::poll(standard.as_mut_ptr(), 3, 0) } >= 0;
    has_polled && standard.iter().all(|each| each.revents & libc::POLLNVAL == 0)
}

impl Drop for StandardHeld {
    fn drop(&mut self) {
        if !self.is_holder {
            return;
        }
        with_signals_blocked(|| {
            let mut placeholders = PLACEHOLDERS.lock();
            // Saturates, because a forked child's count starts again at 0.
            placeholders.holders = placeholders.holders.saturating_sub(1);
            if placeholders.holders > 0 {
                return;
            }
            for number in placeholders.numbers.drain(..) {
                // SAFETY: it closes only a placeholder, not a file that the program has put there.
                unsafe {
                    let flags = libc::fcntl(number, libc::F_GETFL);
                    if flags >= 0 && flags & libc::O_PATH != 0 {
                        libc::close(number);
                    }
                }
            }
        });
    }
}

fn is_open(number: RawFd) -> bool {
    // SAFETY: `F_GETFD` only reads a descriptor's flags.
    unsafe { libc::fcntl(number, libc::F_GETFD) >= 0 }
}

/// Calls `open`, and returns a descriptor that is not 0, 1 or 2. It retries after a signal, and
/// after raising the soft limit on descriptors if that limit was reached.
pub fn open(mut open: impl FnMut() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    let _held = hold_standard();
    let fd = loop {
        match retry_on_intr(&mut open) {
            Err(Errno::MFILE) if raise_limit(soft_limit().saturating_add(SPARE)) => {}
            opened => break opened?,
        }
    };
    // Another thread may have closed a standard descriptor meanwhile.
    if fd.as_raw_fd() < FIRST_OTHER { fcntl_dupfd_cloexec(&fd, FIRST_OTHER) } else { Ok(fd) }
}

/// Opens a file for reading, through [`open`].
pub fn open_file(path: impl AsRef<Path>) -> io::Result<File> {
    Ok(open(|| fs::open(path.as_ref(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()))?.into())
}

/// Reads a text file, through [`open`]. Bytes that are not UTF-8 are replaced.
pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    // Files in /proc give no size, so without this room they would be read 32 bytes at a time.
    let mut bytes = Vec::with_capacity(8192);
    open_file(path)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Ensures that `count` more descriptors can be opened, raising the soft limit if needed. If the
/// hard limit is too low, the error says how many are needed.
pub fn make_room(count: usize) -> Result<(), Error> {
    let mut free = (FIRST_OTHER..).filter(|number| !is_open(*number));
    let need = free.nth(count.saturating_sub(1)).map_or(u64::MAX, |last| last as u64 + 1);
    raise_limit(need.saturating_add(SPARE));
    match soft_limit() {
        limit if limit < need => Err(Error::Limit {
            what: "open files",
            need,
            limit,
            remedy: "raise `ulimit -n`, and its hard limit `ulimit -Hn`",
        }),
        _ => Ok(()),
    }
}

fn soft_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Raises the soft limit as near to `wanted` as the hard one allows. Says whether it rose.
fn raise_limit(wanted: u64) -> bool {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = wanted.min(maximum.unwrap_or(u64::MAX));
    current.is_some_and(|current| raised > current)
        && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}
