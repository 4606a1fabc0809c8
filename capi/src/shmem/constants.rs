//! The program's constants, as sources of gets, fetches and collectives. They are the same on every
//! PE, so reading a peer's reads this PE's own.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};

use farput::farput_core::Region;
use farput::{Context, CoreError};

#[derive(Default)]
pub(super) struct Constants {
    ranges: Vec<Range<usize>>,
    /// An address below all of them, and its symmetric offset.
    base: (usize, u64),
}

impl Constants {
    /// Gives symmetric offsets to `ranges` of the executable. All PEs call it together.
    pub fn add(context: &Context<'_>, ranges: Vec<Range<usize>>) -> Result<Self, CoreError> {
        let start = ranges.iter().map(|range| range.start / 64 * 64).min().unwrap_or(0);
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        let Some(first) = NonNull::new(ptr::with_exposed_provenance_mut(start)) else {
            return Ok(Self::default());
        };
        // SAFETY: the executable is never unloaded. `offset` gives out only the bytes of `ranges`,
        // and its callers only read them.
        let segment = unsafe { context.add_constants(Region::on_host(first, end - start)) }?;
        Ok(Self { ranges, base: (start, segment.start) })
    }

    /// The symmetric offset of these bytes, if all are constants. Nothing may write there.
    #[inline]
    pub fn offset(&self, address: *const c_void, bytes: usize) -> Option<u64> {
        let (start, (base, offset)) = (address.addr(), self.base);
        let holds = |range: &Range<usize>| range.contains(&start) && bytes <= range.end - start;
        self.ranges.iter().any(holds).then(|| offset + (start - base) as u64)
    }
}
