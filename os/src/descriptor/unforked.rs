//! Descriptors that a forked child does not keep.
//!
//! Peers learn of a PE's death when its sockets close, which cannot happen while a child holds
//! copies. Fork handlers are per process, so this list is too, but jobs share no state through it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::fs::{self, Mode, OFlags};

type List = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The list's lock, held for the duration of a fork. It has no destructor, so it is still
    /// usable if another thread-local's destructor forks.
    static HELD: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) };
}

fn lock_list() -> List {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock_list())));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Points each descriptor at a dummy file. The numbers stay open, since the child's copy of an
/// `Unforked` may still close them.
extern "C" fn in_child() {
    FORK_DEPTH.fetch_add(1, Relaxed);
    let Some(open) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let Ok(dummy) = fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
    for fd in open.iter() {
        // SAFETY: `fd` belongs to an `Unforked`, and stays a valid descriptor.
        unsafe { libc::dup3(dummy.as_raw_fd(), *fd, libc::O_CLOEXEC) };
    }
}

#[inline]
fn install_fork_handlers() {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the child's handler makes only system calls, and unlocks its own lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

/// A number that is higher in a forked child than in its parent, so it detects a fork without a
/// system call.
#[inline]
pub fn fork_depth() -> u32 {
    install_fork_handlers();
    FORK_DEPTH.load(Relaxed)
}

/// A descriptor that a forked child sees replaced by a dummy.
#[derive(Debug)]
pub struct Unforked(ManuallyDrop<OwnedFd>);

impl Unforked {
    /// Calls `open` while holding off other threads' forks, so `open` must not block.
    pub fn new<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        install_fork_handlers();
        let mut list = lock_list();
        let fd = open()?;
        list.insert(fd.as_raw_fd());
        Ok(Self(ManuallyDrop::new(fd)))
    }
}

impl AsFd for Unforked {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Unforked {
    fn drop(&mut self) {
        let mut list = lock_list();
        list.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again. It closes under the lock, so no fork comes in between.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
