//! A byte stream that never waits, and the buffering around one.
//!
//! Symmetric memory may change at any moment, so it is named here by pointers and never by slices.

use std::io;
use std::ptr::NonNull;

use farput_core::Transfer;

use crate::limits::RECEIVE_BUFFER;

/// Some bytes to send.
pub type Piece = libc::iovec;

pub fn piece(start: *const u8, len: usize) -> Piece {
    Piece { iov_base: start.cast_mut().cast(), iov_len: len }
}

/// A socket, or a test's stand-in. Each call returns how many bytes it moved, and 0 means "later".
/// The end of the stream is an error.
///
/// # Safety
///
/// A call touches only the memory that it is given, and no count exceeds that memory's length.
/// `receive` has written the bytes that it counts.
pub unsafe trait Stream {
    /// # Safety
    ///
    /// `into` is valid for writes of `len` bytes, and `len` is not 0.
    unsafe fn receive(&mut self, into: NonNull<u8>, len: usize) -> io::Result<usize>;

    /// # Safety
    ///
    /// Each piece is valid for reads.
    unsafe fn send(&mut self, pieces: &[Piece]) -> io::Result<usize>;
}

/// Appends `len` bytes to `buffer`. An aligned scalar is read whole.
///
/// # Safety
///
/// `source` is valid for `len` bytes, and is symmetric memory if `is_symmetric`.
#[inline]
pub unsafe fn append(buffer: &mut Vec<u8>, source: NonNull<u8>, len: usize, is_symmetric: bool) {
    buffer.reserve(len);
    let destination = NonNull::from(buffer.spare_capacity_mut()).cast();
    // SAFETY: the caller vouches for the source, and the reserved bytes are written before they count.
    unsafe {
        if is_symmetric {
            Transfer::Get { destination, len }.execute(source);
        } else {
            // A get's atomic load could fault on a caller's read-only memory.
            Transfer::Put { source, len }.execute(destination);
        }
        buffer.set_len(buffer.len() + len);
    }
}

/// Bytes that have been received and not yet used.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    used: usize,
    /// Whether the last bytes went straight to their place. The next may well do so too, which
    /// reading far ahead would spoil.
    follows_bulk: bool,
}

impl Inbox {
    /// From this length on, a system call of its own costs a payload less than a copy.
    const BULK: usize = 8 << 10;
    const SHORT_READ: usize = 256;

    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.used += len;
    }

    /// Receives more, and says whether any came. No more than a header may be unread.
    pub fn fill(&mut self, stream: &mut impl Stream) -> io::Result<bool> {
        self.bytes.drain(..std::mem::take(&mut self.used));
        let room = RECEIVE_BUFFER - self.bytes.len();
        self.bytes.reserve_exact(room);
        let len = if self.follows_bulk { Self::SHORT_READ } else { room };
        let spare = NonNull::from(self.bytes.spare_capacity_mut()).cast();
        // SAFETY: `room` bytes are reserved, and the stream has written as many as it counts.
        let received = unsafe {
            let received = stream.receive(spare, len)?;
            self.bytes.set_len(self.bytes.len() + received);
            received
        };
        self.follows_bulk &= received == 0;
        Ok(received > 0)
    }

    /// Moves up to `len` bytes of a payload to `into`, or skips them, and returns how many.
    ///
    /// # Safety
    ///
    /// `into` is valid for writes of `len` bytes, and `len` is not 0.
    #[inline]
    pub unsafe fn take_payload(
        &mut self,
        stream: &mut impl Stream,
        into: Option<NonNull<u8>>,
        len: usize,
    ) -> io::Result<usize> {
        if self.unread().is_empty() {
            if let Some(into) = into.filter(|_| len >= Self::BULK) {
                self.follows_bulk = true;
                // SAFETY: the caller's promise is passed on.
                return unsafe { stream.receive(into, len) };
            }
            self.fill(stream)?;
        }
        let len = len.min(self.unread().len());
        if let Some(into) = into {
            let source = NonNull::from(self.unread()).cast();
            // SAFETY: that many bytes are unread, and the caller vouches for `into`.
            unsafe { Transfer::Put { source, len }.execute(into) };
        }
        self.consume(len);
        Ok(len)
    }
}
