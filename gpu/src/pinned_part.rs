//! Host memory that is registered with a GPU gradually, as it comes into use.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use farput_core::Result;

use crate::Platform;

/// One PE's part of a host segment, which kernels reach until this is dropped. Registering memory
/// commits it, so a heap is registered piece by piece.
#[derive(Debug)]
pub struct PinnedPart {
    platform: Arc<dyn Platform>,
    host: NonNull<u8>,
    /// The GPU's address for the first byte.
    address: u64,
    /// The offset of the last piece, which extends to the end and is registered up front.
    tail: usize,
    /// The pieces before the tail, in order and with no gaps.
    pieces: Vec<Range<usize>>,
}

// SAFETY: the address is only given to the platform, which any thread may call.
unsafe impl Send for PinnedPart {}

impl PinnedPart {
    /// Registers the bytes at `host` from `tail` to `len`. If the GPU would not give adjacent
    /// pieces adjacent addresses, it registers all `len` bytes instead.
    ///
    /// # Safety
    ///
    /// The pages stay mapped until this is dropped, and kernels have stopped using them by then.
    pub unsafe fn new(
        platform: &Arc<dyn Platform>,
        host: NonNull<u8>,
        tail: usize,
        len: usize,
    ) -> Result<Self> {
        let tail = if platform.keeps_host_addresses() { tail.min(len - 1) } else { 0 };
        let tail = tail - tail % rustix::param::page_size();
        // SAFETY: the piece is within the pages, for which the caller vouches.
        let address = unsafe { platform.register(host.add(tail), len - tail) }? - tail as u64;
        Ok(Self { platform: platform.clone(), host, address, tail, pieces: Vec::new() })
    }

    /// The GPU's address for the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Registers whatever is missing of the first `len` bytes.
    pub fn extend(&mut self, len: usize) -> Result<()> {
        let start = self.pieces.last().map_or(0, |piece| piece.end);
        let piece = start..len.next_multiple_of(rustix::param::page_size()).min(self.tail);
        if !piece.is_empty() {
            // SAFETY: the piece is within the pages, for which `new`'s caller vouches.
            unsafe { self.platform.register(self.host.add(start), piece.len()) }?;
            self.pieces.push(piece);
        }
        Ok(())
    }

    /// The first offset after `start` at which one registration ends or another begins.
    pub fn seam_after(&self, start: usize) -> Option<usize> {
        let next = self.pieces.get(self.pieces.partition_point(|piece| piece.end <= start));
        next.map(|piece| piece.end).or(Some(self.tail).filter(|&tail| tail > start))
    }
}

impl Drop for PinnedPart {
    fn drop(&mut self) {
        for start in self.pieces.iter().map(|piece| piece.start).chain([self.tail]) {
            // SAFETY: each was registered here, and kernels have stopped using it.
            unsafe { self.platform.unregister(self.host.add(start)) };
        }
    }
}
