//! The memory that peers may reach, and the bounds check of every request.

use std::ptr::NonNull;

use farput_core::Segment;

/// The attached segments, under each window that they take.
#[derive(Default)]
pub struct Segments([Option<Segment>; Segment::WINDOWS]);

impl Segments {
    /// # Safety
    ///
    /// The segment's host memory is aligned to 8 bytes, stays valid until it is detached or this is
    /// dropped, and is never behind a plain reference.
    pub unsafe fn attach(&mut self, segment: &Segment) {
        self.0[segment.windows()].fill(Some(*segment));
    }

    pub fn detach(&mut self, segment: &Segment) {
        self.0[segment.windows()].fill(None);
    }

    /// The address of `len` bytes at `offset`, if they all lie within one segment.
    #[inline]
    pub fn find(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        let segment = self.0.get(Segment::window_of(offset))?.as_ref()?;
        let (start, within) = (segment.region.host?, (offset - segment.start) as usize);
        // SAFETY: the range has just been found to lie within the segment.
        (within.checked_add(len)? <= segment.region.len).then(|| unsafe { start.add(within) })
    }
}
