//! A copy between host and device memory, done at once or by the worker.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use farput_core::{Error, Result, Transfer};

use crate::{Platform, locked};

/// The worker copies through a buffer of this size, so that the driver never holds the caller's buffer.
const PIECE: usize = 1 << 20;

const UNKNOWN: Error =
    Error::Unsupported { what: "this operation on a device heap", remedy: "set FARPUT_HEAP=host" };

/// Does a store, put or get, with the driver reading or writing the caller's buffer.
///
/// # Safety
///
/// `target` and the buffer are valid.
pub(super) unsafe fn copy(platform: &dyn Platform, target: u64, transfer: Transfer) -> Result<()> {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        match transfer {
            Transfer::Store { value, len } => {
                platform.upload(target, NonNull::from(&value.to_le_bytes()).cast(), len)
            }
            Transfer::Put { source, len } => platform.upload(target, source, len),
            Transfer::Get { destination, len } => platform.download(destination, target, len),
            _ => Err(UNKNOWN),
        }
    }
}

/// The local side of a transfer. The worker holds the lock only while it copies within host memory,
/// so the caller can reclaim its buffer at any time, however long the driver takes.
#[derive(Clone, Debug)]
pub(super) struct LocalSide(Arc<Mutex<(Option<Transfer>, Vec<u8>)>>);

impl LocalSide {
    pub fn new(transfer: Transfer) -> Self {
        Self(Arc::new(Mutex::new((Some(transfer), Vec::new()))))
    }

    /// Gives up on what has not been copied yet.
    pub fn cancel(&self) {
        locked(&self.0).0 = None;
    }

    /// Stops using the caller's buffer if it overlaps `range`. A put continues from a private copy.
    pub fn release(&self, range: &Range<usize>) {
        let (transfer, kept) = &mut *locked(&self.0);
        let overlaps = |buffer: NonNull<u8>, len: usize| {
            buffer.addr().get() < range.end && range.start < buffer.addr().get() + len
        };
        match *transfer {
            Some(put @ Transfer::Put { source, len }) if overlaps(source, len) => {
                let mut copy = vec![0; len];
                let source = NonNull::from(&mut copy[..]).cast();
                // SAFETY: the caller's buffer is valid until this returns, and the copy is as long.
                unsafe { put.execute(source) };
                (*transfer, *kept) = (Some(Transfer::Put { source, len }), copy);
            }
            Some(Transfer::Get { destination: buffer, len }) if overlaps(buffer, len) => {
                *transfer = None;
            }
            Some(Transfer::Atomic { result: Some(buffer), atomic })
                if overlaps(buffer, atomic.width.bytes()) =>
            {
                *transfer = None;
            }
            _ => {}
        }
    }

    /// Writes an atomic's old value to the caller's buffer, unless that has been released.
    pub fn answer(&self, value: u64) {
        if let Some(Transfer::Atomic { result: Some(result), atomic }) = locked(&self.0).0 {
            // SAFETY: the caller keeps this aligned buffer valid until it cancels or releases it.
            unsafe { Transfer::Store { value, len: atomic.width.bytes() }.execute(result) };
        }
    }

    /// Does a store, put or get, piece by piece.
    ///
    /// # Safety
    ///
    /// `target` is valid, and so is the buffer until it is cancelled or released.
    pub unsafe fn copy_in_pieces(&self, platform: &dyn Platform, target: u64) -> Result<()> {
        let Some(whole) = locked(&self.0).0 else { return Ok(()) };
        let mut buffer = vec![0_u8; whole.bytes().min(PIECE)];
        let piece = NonNull::from(&mut buffer[..]).cast();
        for done in (0..whole.bytes()).step_by(PIECE) {
            let (target, len) = (target + done as u64, PIECE.min(whole.bytes() - done));
            // SAFETY: the piece lies within both sides, and the lock shows the buffer to be lent still.
            unsafe {
                if matches!(whole, Transfer::Get { .. }) {
                    platform.download(piece, target, len)?;
                }
                let local = locked(&self.0);
                match local.0 {
                    None => break,
                    Some(Transfer::Get { destination, .. }) => {
                        Transfer::Put { source: piece, len }.execute(destination.add(done));
                    }
                    Some(Transfer::Put { source, .. }) => {
                        Transfer::Put { source: source.add(done), len }.execute(piece);
                        drop(local);
                        platform.upload(target, piece, len)?;
                    }
                    Some(store) => {
                        drop(local);
                        copy(platform, target, store)?;
                    }
                }
            }
        }
        Ok(())
    }
}
