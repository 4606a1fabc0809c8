//! A user's closure as the operator of a reduction.

use core::ptr::{self, NonNull};

use crate::Element;

/// A closure whose type is erased, so that reductions are compiled once for all closures.
#[derive(Clone, Copy, Debug)]
pub struct Closure {
    address: usize,
    combine: unsafe fn(address: usize, total: NonNull<u8>, other: NonNull<u8>, count: usize),
}

impl Closure {
    pub(super) fn new<T: Element, F: Fn(T, T) -> T>(function: &F) -> Self {
        unsafe fn combine<T: Element, F: Fn(T, T) -> T>(
            address: usize,
            total: NonNull<u8>,
            other: NonNull<u8>,
            count: usize,
        ) {
            // SAFETY: the caller vouches for the closure and for both arrays. Any bytes are a `T`.
            unsafe {
                let function = &*ptr::with_exposed_provenance::<F>(address);
                for nth in 0..count {
                    let (total, other) = (total.cast::<T>().add(nth), other.cast::<T>().add(nth));
                    total.write_unaligned(function(total.read_unaligned(), other.read_unaligned()));
                }
            }
        }
        Self { address: ptr::from_ref(function).expose_provenance(), combine: combine::<T, F> }
    }

    /// Folds `count` elements at `other` into those at `total`.
    ///
    /// # Safety
    ///
    /// The closure is still borrowed. The arrays are disjoint, and nothing else is using them.
    pub(super) unsafe fn combine(self, total: NonNull<u8>, other: NonNull<u8>, count: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { (self.combine)(self.address, total, other, count) }
    }
}
