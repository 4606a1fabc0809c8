//! One symmetric heap: its memory, its objects, and how much of it can be used.

use core::ops::Range;
use core::sync::atomic::AtomicU64;

use spin::mutex::SpinMutex;

use crate::error::require;
use crate::heap::Heap;
use crate::lent::Lent;
use crate::{Allocator, Block, Bootstrap, Error, Result, Segment};

const HUGE_PAGE_BITS: u32 = 21;

/// What must be done before objects use more of a heap, such as mapping it for GPUs. Places are
/// counted from the heap's start.
pub trait Growth: Sync {
    /// Makes `heap` usable at least to the end of `object`, and returns how many bytes are. That
    /// number is the same on all PEs, which call this together, inside an allocation.
    fn grow(&self, heap: &Segment, object: Range<u64>, members: &mut dyn Bootstrap) -> Result<u64>;

    /// The first place inside `object` where two pieces of this PE's heap meet, or would after
    /// growing. Allocation avoids such places if it can, since GPU drivers copy only within a piece.
    fn seam(&self, heap: &Segment, object: Range<u64>) -> Option<u64>;
}

/// This PE's part of a heap that all PEs have.
pub struct SymmetricHeap<'a> {
    pub(crate) segment: Segment,
    align: usize,
    pub(crate) allocator: &'a dyn Allocator,
    pub(crate) growth: Option<&'a dyn Growth>,
    /// How many bytes objects can use without growing it.
    pub(crate) usable: AtomicU64,
    pub(crate) blocks: SpinMutex<Heap<Lent<[Block]>>>,
}

impl core::fmt::Debug for SymmetricHeap<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("SymmetricHeap").field("segment", &self.segment).finish_non_exhaustive()
    }
}

impl<'a> SymmetricHeap<'a> {
    /// A heap in the first `size` bytes of `segment`, whose memory is aligned to `align`.
    ///
    /// # Safety
    ///
    /// The segment's region is a live one of `allocator` for as long as the heap is used. The heap
    /// is used only with the world whose PEs all have that segment attached.
    pub unsafe fn new(
        segment: Segment,
        size: usize,
        align: usize,
        allocator: &'a dyn Allocator,
        growth: Option<&'a dyn Growth>,
        blocks: &'a mut [Block],
    ) -> Self {
        let size = size.min(segment.region.len) as u64;
        // SAFETY: the heap holds the borrow for `'a`.
        let blocks = SpinMutex::new(Heap::new(unsafe { Lent::new(blocks) }, size));
        let usable = AtomicU64::new(if growth.is_some() { 0 } else { u64::MAX });
        Self { segment, align, allocator, growth, usable, blocks }
    }

    /// Its offsets, and this PE's memory.
    #[inline]
    pub fn segment(&self) -> Segment {
        self.segment
    }

    pub(crate) fn check_align(&self, align: usize) -> Result<()> {
        require(align.is_power_of_two(), "an alignment must be a power of two")?;
        // A GPU's driver promises little alignment, but gives a large heap much more.
        let region = self.segment.region;
        let given = region.device.filter(|_| region.host.is_none()).map_or(0, u64::trailing_zeros);
        let (need, limit) = (align as u64, (self.align as u64).max(1 << given.min(HUGE_PAGE_BITS)));
        let too_large =
            Error::Limit { what: "bytes of alignment", need, limit, remedy: "ask for less" };
        if need <= limit { Ok(()) } else { Err(too_large) }
    }

    /// As [`Growth::seam`], or `u64::MAX` if there is none.
    pub(crate) fn seam(&self, start: u64, len: u64) -> u64 {
        let object = start..start.saturating_add(len);
        self.growth.and_then(|growth| growth.seam(&self.segment, object)).unwrap_or(u64::MAX)
    }

    /// Sets memory aside for a block, and says whether the room for it is yet to be checked.
    pub(crate) fn reserve(&self, start: u64, len: u64) -> Result<bool> {
        assert!(start + len <= self.segment.region.len as u64);
        // SAFETY: the region is live and this allocator's, and the range was just checked.
        unsafe { self.allocator.reserve(&self.segment.region, start as usize, len as usize) }
    }

    /// Tells the allocator of a gap between blocks.
    pub(crate) fn unreserve(&self, gap: Range<u64>) {
        assert!(gap.end <= self.segment.region.len as u64);
        let len = (gap.end - gap.start) as usize;
        // SAFETY: as in `reserve`, and no PE has an object there.
        unsafe { self.allocator.unreserve(&self.segment.region, gap.start as usize, len) }
    }

    /// Has the allocator zero a block that no PE has been given yet, and says whether it could.
    pub(crate) fn zero(&self, start: u64, len: u64) -> bool {
        assert!(start + len <= self.segment.region.len as u64);
        // SAFETY: as in `reserve`, and nothing else knows of the block.
        unsafe { self.allocator.zero(&self.segment.region, start as usize, len as usize) }
    }
}
