//! Flushing the program's streams, for a process that is about to end.
//!
//! A slow reader is waited for, however long it takes. A thread of the program's that keeps a
//! stream locked is not, since it may be waiting for the library.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use libc::{FILE, STDERR_FILENO, STDOUT_FILENO};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::piece::Piece;

/// How long a stream's lock is waited for, while its reader keeps up.
const LOCKED: Duration = Duration::from_secs(3);

/// How long a thread gets to complete the C++ output that it is in the middle of.
const SETTLING: Duration = Duration::from_millis(100);

const TICK: Duration = Duration::from_millis(20);

pub(super) const STANDARD: [c_int; 2] = [STDOUT_FILENO, STDERR_FILENO];

/// A C++ stream in static data: the address of its `basic_ios`, and its type of character.
#[derive(Clone, Copy)]
#[repr(C)]
struct Stream {
    ios: usize,
    is_wide: bool,
}

/// C only passes a pointer to it on.
struct Streams(Vec<Stream>);

type Visit = extern "C" fn(&mut Streams, Stream);

#[expect(improper_ctypes, reason = "C does not look into `Streams`")]
unsafe extern "C" {
    safe fn farputi_each_unflushed_stream(visit: unsafe extern "C" fn(*mut FILE));
    safe fn farputi_each_standard_stream(visit: Visit, list: &mut Streams);
    fn farputi_each_file_stream(
        data: usize,
        view: NonNull<u8>,
        len: usize,
        first: usize,
        end: usize,
        visit: Visit,
        list: &mut Streams,
    );
    fn farputi_stop_stream(stream: Stream);
    fn farputi_flush_stream(stream: Stream);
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

/// Flushes C++'s standard streams and the file streams in `statics`, which take no output after this.
pub(super) fn flush_cxx(statics: &[Piece]) {
    extern "C" fn add(list: &mut Streams, stream: Stream) {
        list.0.push(stream);
    }
    let mut list = Streams(Vec::new());
    for piece in statics {
        let (data, len, mut done) = (piece.pages.start, piece.pages.len(), 0);
        while let (Ok(Some(used)), Some(view)) = (piece.used_from(done), piece.region.host) {
            // SAFETY: the view has `len` bytes for good, and the used ones are whole pages of it.
            unsafe {
                farputi_each_file_stream(data, view, len, used.start, used.end, add, &mut list)
            };
            done = used.end;
        }
    }
    // These come last, since their readers may be slow.
    farputi_each_standard_stream(add, &mut list);
    let Streams(streams) = list;
    if streams.is_empty() {
        return;
    }
    // SAFETY: each was found to be a stream, in memory that lasts as long as the process.
    streams.iter().for_each(|&stream| unsafe { farputi_stop_stream(stream) });
    // These streams have no lock. To flush one that a thread is writing out would double its text.
    if !farput_os::thread::is_programs_only_thread() {
        sleep_beside_readers(&STANDARD, SETTLING);
    }
    unless_stuck(&STANDARD, || {
        // SAFETY: as above.
        streams.into_iter().for_each(|stream| unsafe { farputi_flush_stream(stream) })
    });
}
