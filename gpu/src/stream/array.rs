//! The local side of an operation on a stream.

use std::ops::Range;

use farput_core::checks::{fits, require, span};
use farput_core::{Element, Result, Slice, Symmetric};

use crate::Buffer;
use crate::layout::stream::ElementType;

/// An array that this PE's GPU can reach: part of the heap, a [`Buffer`], or another library's.
#[derive(Clone, Copy, Debug)]
pub struct GpuArray<'a, T>(Place<'a, T>);

#[derive(Clone, Copy, Debug)]
enum Place<'a, T> {
    Heap(Slice<'a, T>),
    Elsewhere { address: u64, len: usize },
}

impl<'a, T: Element> GpuArray<'a, T> {
    /// `len` elements at a device address.
    ///
    /// # Safety
    ///
    /// The GPU can read and write them, and they are aligned.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self(Place::Elsewhere { address, len })
    }

    /// The elements in `range`.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        Ok(Self(match self.0 {
            Place::Heap(array) => Place::Heap(array.slice(range)?),
            Place::Elsewhere { address, len } => {
                fits(range.end, len).and(fits(range.start, range.end))?;
                let address = address + (range.start * size_of::<T>()) as u64;
                Place::Elsewhere { address, len: range.len() }
            }
        }))
    }

    /// Resolves the array's device address. `on_heap` does that for an array on the heap.
    pub(crate) fn locate(
        self,
        on_heap: impl FnOnce(Slice<'a, T>) -> Result<u64>,
    ) -> Result<Located> {
        let (address, len) = match self.0 {
            Place::Heap(array) => (on_heap(array)?, array.len()),
            Place::Elsewhere { address, len } => (address, len),
        };
        Ok(Located { address, len, unit: size_of::<T>() })
    }
}

impl<'a> GpuArray<'a, u8> {
    /// The same memory as elements of another type. See [`Slice::cast`].
    pub fn cast<T: Element>(self) -> Result<GpuArray<'a, T>> {
        Ok(GpuArray(match self.0 {
            Place::Heap(bytes) => Place::Heap(bytes.cast()?),
            Place::Elsewhere { address, len } => {
                let is_aligned = address.is_multiple_of(align_of::<T>() as u64);
                let rule = "these bytes are not a whole number of aligned elements";
                require(is_aligned && len.is_multiple_of(size_of::<T>()), rule)?;
                Place::Elsewhere { address, len: len.checked_div(size_of::<T>()).unwrap_or(0) }
            }
        }))
    }
}

impl<'a, T> From<Slice<'a, T>> for GpuArray<'a, T> {
    fn from(array: Slice<'a, T>) -> Self {
        Self(Place::Heap(array))
    }
}

impl<'a, T> From<&'a Symmetric<'_, T>> for GpuArray<'a, T> {
    fn from(array: &'a Symmetric<'_, T>) -> Self {
        Self(Place::Heap(array.into()))
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for GpuArray<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(Place::Elsewhere { address: buffer.address(), len: buffer.len() })
    }
}

/// An array by its device address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Located {
    pub address: u64,
    pub len: usize,
    unit: usize,
}

impl Located {
    pub fn bytes(self) -> usize {
        self.len * self.unit
    }

    /// Its first `need` elements, if it has as many.
    pub fn first(self, need: usize) -> Result<Self> {
        fits(need, self.len)?;
        Ok(Self { len: need, ..self })
    }

    /// The elements from the first to the last of `count` that lie `stride` apart.
    pub fn strided(self, count: usize, stride: usize) -> Result<Self> {
        self.first(span(count, stride)?)
    }

    /// Block `index` of `blocks` equal ones.
    pub fn block(self, index: usize, blocks: usize) -> Result<Self> {
        require(
            self.len.is_multiple_of(blocks),
            "this collective needs an equal block for each member",
        )?;
        let block = Self { len: self.len / blocks, ..self };
        Ok(Self { address: self.address + (index * block.bytes()) as u64, ..block })
    }

    /// Refuses arrays that overlap, since many threads copy at once and in any order.
    pub fn apart_from(self, other: Self) -> Result<()> {
        let end = |array: Self| array.address + array.bytes() as u64;
        let disjoint = self.address.max(other.address) >= end(self).min(end(other));
        require(disjoint, "on a stream, a destination must not overlap its source")
    }
}

/// A float of 16 bits, which Rust holds as a `u16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Float16 {
    /// IEEE's, with 5 bits of exponent.
    Half,
    /// The upper half of an `f32`.
    Bfloat16,
}

impl Float16 {
    pub(super) fn element(self) -> ElementType {
        if self == Self::Half { ElementType::Half } else { ElementType::Bfloat16 }
    }
}
