//! Typed names for symmetric memory.
//!
//! They are names, not references: peers change that memory at any time, so it is read and written
//! only through a [`Context`](crate::Context), which also [lends](crate::Context::local) a PE its
//! own part.

use core::marker::PhantomData;
use core::ops::{Bound, RangeBounds};

use crate::error::{fits, require};
use crate::{Element, Result, World};

/// An array on the symmetric heap: every PE has one at the same offset.
///
/// Freeing is collective, so dropping the handle does not free it: it stays allocated until
/// [`Context::free`](crate::Context::free) or the end of the job.
#[derive(Debug)]
pub struct Symmetric<'a, T> {
    pub(crate) whole: Slice<'a, T>,
    pub(crate) heap: &'a crate::SymmetricHeap<'a>,
    pub(crate) align: usize,
}

/// Consecutive elements of a symmetric array. It borrows the array, which cannot be freed meanwhile.
#[derive(Debug)]
pub struct Slice<'a, T> {
    world: &'a World<'a>,
    offset: u64,
    len: usize,
    element: PhantomData<T>,
}

/// One element of a symmetric array. The call that uses it checks the index.
#[derive(Debug)]
pub struct Var<'a, T> {
    array: Slice<'a, T>,
    index: usize,
}

impl<T> Copy for Slice<'_, T> {}
impl<T> Clone for Slice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Var<'_, T> {}
impl<T> Clone for Var<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Element> Symmetric<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.whole.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.whole.is_empty()
    }

    /// The symmetric offset of the first element.
    pub fn offset(&self) -> u64 {
        self.whole.offset
    }

    /// One element.
    #[inline]
    pub fn at(&self, index: usize) -> Var<'_, T> {
        self.whole.at(index)
    }

    /// A range of elements.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        self.whole.slice(range)
    }
}

impl<'a, T> From<&'a Symmetric<'_, T>> for Slice<'a, T> {
    #[inline]
    fn from(array: &'a Symmetric<'_, T>) -> Self {
        array.whole
    }
}

impl<'a, T: Element> Slice<'a, T> {
    /// The offset is aligned for `T`, and the range was symmetric memory when this was called.
    pub(crate) fn new(world: &'a World<'a>, offset: u64, len: usize) -> Self {
        Self { world, offset, len, element: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The symmetric offset of the first element.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// One element.
    #[inline]
    pub fn at(&self, index: usize) -> Var<'a, T> {
        Var { array: *self, index }
    }

    /// A range of elements.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        fits(start.max(end), self.len)?;
        require(start <= end, "a range cannot end before it starts")?;
        Ok(Self::new(self.world, self.offset + (start * size_of::<T>()) as u64, end - start))
    }

    /// The same memory as bytes.
    #[inline]
    pub fn as_bytes(&self) -> Slice<'a, u8> {
        Slice::new(self.world, self.offset, self.bytes())
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Its [`offset`](Self::offset), after checking that it is `world`'s memory and has at least
    /// `need` elements.
    #[inline(always)]
    pub fn offset_in(&self, world: &World<'_>, need: usize) -> Result<u64> {
        require(
            core::ptr::addr_eq(self.world, world),
            "a symmetric object works only with the PE that made it",
        )?;
        fits(need, self.len)?;
        Ok(self.offset)
    }
}

impl<'a> Slice<'a, u8> {
    /// The same memory as elements of another type, if it is aligned for them and holds a whole
    /// number of them.
    #[inline]
    pub fn cast<T: Element>(&self) -> Result<Slice<'a, T>> {
        crate::link::check_aligned(self.offset, align_of::<T>())?;
        let len = self.len.checked_div(size_of::<T>()).unwrap_or(0);
        require(
            len * size_of::<T>() == self.len,
            "these bytes are not a whole number of elements",
        )?;
        Ok(Slice::new(self.world, self.offset, len))
    }
}

impl<'a, T: Element> Var<'a, T> {
    /// It as an array of one, if its index is within its array.
    pub fn as_slice(&self) -> Result<Slice<'a, T>> {
        self.array.slice(self.index..=self.index)
    }

    #[inline(always)]
    pub(crate) fn offset_in(&self, world: &World<'_>) -> Result<u64> {
        let first = self.array.offset_in(world, self.index.saturating_add(1))?;
        Ok(first + (self.index * size_of::<T>()) as u64)
    }
}
