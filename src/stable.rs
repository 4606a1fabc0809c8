//! Heap values that a sibling field borrows. The core borrows all its storage; this crate owns it.

use std::ptr::NonNull;

/// A box whose contents may be borrowed for as long as it lives, wherever it moves.
///
/// A struct declares each borrower before the `Stable` that it borrows, so that it drops first.
pub(crate) struct Stable<T: ?Sized> {
    value: NonNull<T>,
    leaked: bool,
}

// SAFETY: it owns its value, as a box does.
unsafe impl<T: ?Sized + Send> Send for Stable<T> {}
// SAFETY: through `&self` the value is reached only by `unsafe` calls, whose callers answer for
// threads, and by `get`, which asks for `Sync`.
unsafe impl<T: ?Sized> Sync for Stable<T> {}

impl<T: ?Sized> From<Box<T>> for Stable<T> {
    fn from(value: Box<T>) -> Self {
        Self { value: NonNull::from(Box::leak(value)), leaked: false }
    }
}

impl<T> Stable<T> {
    pub fn new(value: T) -> Self {
        Box::new(value).into()
    }
}

impl<T: Default> Stable<[T]> {
    pub fn filled(len: usize) -> Self {
        std::iter::repeat_with(T::default).take(len).collect::<Box<[T]>>().into()
    }
}

impl<T: ?Sized> Stable<T> {
    /// Keeps the value from ever being dropped.
    pub fn leak(&mut self) {
        self.leaked = true;
    }

    #[inline]
    pub fn get(&self) -> &T
    where
        T: Sync,
    {
        // SAFETY: the value lives as long as `self`, and `lend_mut` is never used beside this.
        unsafe { self.value.as_ref() }
    }

    /// # Safety
    ///
    /// The borrow ends before `self` is dropped.
    pub unsafe fn lend<'a>(&self) -> &'a T
    where
        T: Sync,
    {
        // SAFETY: the caller keeps the borrow within the value's life.
        unsafe { self.value.as_ref() }
    }

    /// # Safety
    ///
    /// The borrow ends before `self` is dropped, and the value is reached in no other way.
    pub unsafe fn lend_mut<'a>(&mut self) -> &'a mut T {
        // SAFETY: the caller keeps the borrow exclusive and within the value's life.
        unsafe { self.value.as_mut() }
    }
}

impl<T: ?Sized> Drop for Stable<T> {
    fn drop(&mut self) {
        if !self.leaked {
            // SAFETY: the pointer came from a box, and every borrow has ended.
            drop(unsafe { Box::from_raw(self.value.as_ptr()) });
        }
    }
}

impl<T: ?Sized + Sync + std::fmt::Debug> std::fmt::Debug for Stable<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}
