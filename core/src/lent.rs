//! Exclusive borrows that are stored without their lifetime.
//!
//! A `&'a mut T` behind a lock would make `World<'a>` invariant in `'a`, so that a `&World<'long>`
//! could not be passed where a `&World<'short>` is wanted. The public type carries `'a` instead.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use crate::Endpoint;

/// A `&mut T` whose lifetime is carried by the public type that holds it.
pub(crate) struct Lent<T: ?Sized>(NonNull<T>);

// SAFETY: it stands for a `&mut T`.
unsafe impl<T: ?Sized + Send> Send for Lent<T> {}

impl<T: ?Sized> Lent<T> {
    /// # Safety
    ///
    /// The result is not used after the borrow ends.
    pub(crate) unsafe fn new(borrow: &mut T) -> Self {
        Self(NonNull::from(borrow))
    }
}

impl Lent<dyn Endpoint> {
    /// # Safety
    ///
    /// The result is not used after the borrow ends.
    pub(crate) unsafe fn endpoint<'a>(borrow: &'a mut (dyn Endpoint + 'a)) -> Self {
        // SAFETY: only the object's lifetime bound changes, and the caller keeps within it.
        Self(unsafe {
            core::mem::transmute::<NonNull<dyn Endpoint + 'a>, NonNull<dyn Endpoint>>(borrow.into())
        })
    }
}

impl<T: ?Sized> Deref for Lent<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the borrow is still live, as the constructor's caller promised.
        unsafe { self.0.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Lent<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the borrow is still live, and it was exclusive.
        unsafe { self.0.as_mut() }
    }
}
