//! Flushing the program's streams, for a process that is about to end.
//!
//! A slow reader is waited for, however long it takes. A thread of the program's that keeps a
//! stream locked is not, since it may be waiting for the library.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use libc::{FILE, STDERR_FILENO, STDOUT_FILENO};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// How long a stream's lock is waited for, while its reader keeps up.
const LOCKED: Duration = Duration::from_secs(3);

/// How long a thread gets to complete the C++ output that it is in the middle of.
const SETTLING: Duration = Duration::from_millis(100);

const TICK: Duration = Duration::from_millis(20);

pub(super) const STANDARD: [c_int; 2] = [STDOUT_FILENO, STDERR_FILENO];

unsafe extern "C" {
    safe fn farputi_each_unflushed_stream(visit: unsafe extern "C" fn(*mut FILE));
    safe fn farputi_stop_cxx_streams() -> bool;
    safe fn farputi_flush_cxx_streams();
    fn ftrylockfile(stream: *mut FILE) -> c_int;
    fn funlockfile(stream: *mut FILE);
    fn fflush_unlocked(stream: *mut FILE) -> c_int;
    fn fileno_unlocked(stream: *mut FILE) -> c_int;
}

/// Whether a write to `fd` would still have to wait for its reader after `patience`.
fn is_full(fd: c_int, patience: Option<&Timespec>) -> bool {
    // A stream in memory has no descriptor.
    fd >= 0 && {
        // SAFETY: `poll` only looks, and reports a descriptor that is closed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::OUT)], patience)) == Ok(0)
    }
}

/// Calls `wait` with short times until it is done, or until `limit` has passed with no write to
/// `fds` held up by a reader. Says whether it is done.
pub(super) fn wait_beside_readers(
    fds: &[c_int],
    limit: Duration,
    mut wait: impl FnMut(Duration) -> bool,
) -> bool {
    let mut waited = Duration::ZERO;
    while waited < limit {
        if wait(TICK) {
            return true;
        }
        let is_held_up = fds.iter().any(|fd| is_full(*fd, Some(&Timespec::default())));
        waited = if is_held_up { Duration::ZERO } else { waited + TICK };
    }
    false
}

/// Waits for `limit`, counted from when the readers of `fds` last held up a write.
pub(super) fn sleep_beside_readers(fds: &[c_int], limit: Duration) {
    wait_beside_readers(fds, limit, |time| {
        std::thread::sleep(time);
        false
    });
}

/// Runs `step`, which writes to `fds`, on a thread that is left behind if it is stuck. Says whether
/// the step has completed.
pub(super) fn unless_stuck(fds: &[c_int], step: impl FnOnce() + Send + 'static) -> bool {
    let (running, wait) = mpsc::channel::<()>();
    let thread = farput_os::thread::spawn("farput-flush", move || {
        step();
        drop(running);
    });
    let has_ended = |time| wait.recv_timeout(time) != Err(RecvTimeoutError::Timeout);
    thread.is_ok_and(|thread| wait_beside_readers(fds, LOCKED, has_ended) && thread.join().is_ok())
}

/// # Safety
///
/// `stream` is open.
unsafe extern "C" fn flush(stream: *mut FILE) {
    // SAFETY: the caller's promise. A thread that has kept the lock for so long without writing is
    // not using the buffer.
    unsafe {
        let (fd, address) = (fileno_unlocked(stream), stream.expose_provenance());
        // A descriptor that does not block would refuse the output.
        is_full(fd, None);
        if ftrylockfile(stream) == 0 {
            fflush_unlocked(stream);
            funlockfile(stream);
        } else if !unless_stuck(&[fd], move || {
            _ = libc::fflush(ptr::with_exposed_provenance_mut(address))
        }) {
            fflush_unlocked(stream);
        }
    }
}

/// Flushes every C stream.
pub(super) fn flush_c() {
    farputi_each_unflushed_stream(flush);
}

/// Flushes C++'s standard streams, which take no output after this.
pub(super) fn flush_cxx() {
    if !farputi_stop_cxx_streams() {
        return;
    }
    // These streams have no lock. To flush one that a thread is writing out would double its text.
    if !farput_os::thread::is_programs_only_thread() {
        sleep_beside_readers(&STANDARD, SETTLING);
    }
    unless_stuck(&STANDARD, || farputi_flush_cxx_streams());
}
