//! A PE's own part of a symmetric array, in place.

use core::cell::UnsafeCell;
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::fence;

use super::Context;
use crate::memory::{read, write};
use crate::{Element, Error, Result, Slice};

/// An element of symmetric memory, which peers and other threads may use at the same time. See
/// [`Context::local`].
///
/// A [`Scalar`](crate::Scalar) is loaded and stored whole. A larger element that is written during
/// a load may be read as a mixture of the two values. For a read-modify-write, aim one of the
/// context's atomics at this PE: only those are atomic beside the peers'.
#[repr(transparent)]
pub struct SharedCell<T>(UnsafeCell<T>);

// SAFETY: every access is atomic, as a whole or byte by byte, and any bytes are a `T`.
unsafe impl<T: Element> Sync for SharedCell<T> {}

impl<T: Element> SharedCell<T> {
    /// Reads the element, with acquire ordering.
    #[inline]
    pub fn load(&self) -> T {
        // SAFETY: the cell holds a `T`.
        let value = unsafe { read(NonNull::from(self).cast()) };
        // Orders this read before the thread's later accesses, for whoever wrote the element.
        fence(Acquire);
        value
    }

    /// Writes the element, with release ordering. Peers see it after the next barrier or sync.
    #[inline]
    pub fn store(&self, value: T) {
        // Orders the thread's earlier accesses before this write, for whoever reads the element.
        fence(Release);
        // SAFETY: the cell holds a `T`, and may be changed through a shared reference.
        unsafe { write(NonNull::from(self).cast(), value) }
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for SharedCell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load().fmt(f)
    }
}

impl Context<'_> {
    /// This PE's own part of `array`, to be loaded and stored in place. Threads may share it.
    ///
    /// ```
    /// # fn program(pe: farput_core::Context<'_>) -> farput_core::Result<()> {
    /// let squares = pe.alloc::<usize>(100)?;
    /// for (index, cell) in pe.local(&squares)?.iter().enumerate() {
    ///     cell.store(index * index);
    /// }
    /// pe.barrier_all()
    /// # }
    /// ```
    pub fn local<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
    ) -> Result<&'s [SharedCell<T>]> {
        let part = self.own_part(array.into())?;
        // SAFETY: the array is borrowed for `'s`, and cells allow others to change it meanwhile.
        Ok(unsafe { &*(part.as_ptr() as *const [SharedCell<T>]) })
    }

    /// This PE's own part of `array`, as an ordinary slice.
    ///
    /// # Safety
    ///
    /// While the slice is in use, nothing writes those elements: no peer, no kernel, and no call
    /// or thread of this PE. A barrier before and after it is the usual way to ensure that.
    pub unsafe fn local_slice<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
    ) -> Result<&'s [T]> {
        // SAFETY: the array is borrowed for `'s`, and the caller rules out writes.
        Ok(unsafe { self.own_part(array.into())?.as_ref() })
    }

    /// This PE's own part of `array`, as an ordinary mutable slice.
    ///
    /// # Safety
    ///
    /// While the slice is in use, nothing else reads or writes those elements: no peer, no kernel,
    /// no call or thread of this PE, and no other slice of them.
    pub unsafe fn local_slice_mut<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
    ) -> Result<&'s mut [T]> {
        // SAFETY: the array is borrowed for `'s`, and the caller rules out all other uses.
        Ok(unsafe { self.own_part(array.into())?.as_mut() })
    }

    fn own_part<T: Element>(&self, array: Slice<'_, T>) -> Result<NonNull<[T]>> {
        let first = self.address(array, self.pe())?.ok_or(Error::Unsupported {
            what: "the host's work in place on device memory",
            remedy: "copy with `read` and `write`, or allocate the array in host memory",
        })?;
        if !first.is_aligned() {
            return Err(Error::Misaligned { offset: array.offset(), align: align_of::<T>() });
        }
        Ok(NonNull::slice_from_raw_parts(first, array.len()))
    }
}
