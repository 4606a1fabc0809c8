//! The offset space in which all symmetric memory lives.

use crate::Region;

/// Symmetric offsets are below `1 << OFFSET_BITS`.
pub const OFFSET_BITS: u32 = 40;

/// The most PEs that a job can have.
pub const MAX_PES: usize = 1 << 16;

/// The offset space is cut into windows of `1 << WINDOW_BITS` bytes (32 GiB). A segment begins at
/// the start of a window and takes as many as it needs, so one shift finds the segment of any offset.
pub(crate) const WINDOW_BITS: u32 = 35;

/// One PE's part of a piece of symmetric memory: a region, and the offsets that name it.
///
/// Every PE that shares a segment has it at the same offsets and with the same length. Offsets are
/// cut into *windows* of 32 GiB, and no two segments share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The offset of its first byte.
    pub start: u64,
    /// This PE's memory.
    pub region: Region,
}

impl Segment {
    /// How many windows the offset space has, and so the most segments that a PE can hold.
    pub const WINDOWS: usize = 1 << (OFFSET_BITS - WINDOW_BITS);

    /// The segment that begins at window number `window`.
    pub const fn new(window: usize, region: Region) -> Self {
        Self { start: (window as u64) << WINDOW_BITS, region }
    }

    /// The window that holds `offset`: an index for a transport's table of segments.
    #[inline]
    pub const fn window_of(offset: u64) -> usize {
        (offset >> WINDOW_BITS) as usize
    }

    /// The numbers of the windows that this segment takes.
    pub const fn windows(&self) -> core::ops::Range<usize> {
        let first = Self::window_of(self.start);
        first..first + (self.region.len as u64).div_ceil(1 << WINDOW_BITS) as usize
    }
}
