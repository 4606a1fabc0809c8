//! The operators of reductions: the built-in ones, and users' closures.

use core::ptr::{self, NonNull};

use super::Reducer;
use crate::error::require;
use crate::{Element, Error, Number, Reduction, Result, World};

/// How a reduction or a scan combines two values: a [`Reduction`] for a [`Number`], or a function
/// `Fn(T, T) -> T` for any element.
///
/// All members must pass the same function, which is not checked. It must be associative, but need
/// not be commutative: its first argument comes from the lower ranks.
///
/// ```
/// # fn program(pe: farput_core::Context<'_>, score: u64) -> farput_core::Result<()> {
/// let better = |left: [u64; 2], right: [u64; 2]| if right[0] > left[0] { right } else { left };
/// let [best, winner] = pe.reduce_value(&pe.team_world(), [score, pe.pe() as u64], better)?;
/// # Ok(())
/// # }
/// ```
pub trait Combiner<T>: sealed::Combiner<T> + Send {}

impl<T: Number> Combiner<T> for Reduction {}
impl<T: Element, F: Fn(T, T) -> T + Send> Combiner<T> for F {}

pub(super) mod sealed {
    use super::{Reducer, Result, World};

    pub trait Combiner<T> {
        /// # Safety
        ///
        /// The reducer is used only while `self` is borrowed, and by one thread at a time.
        unsafe fn reducer(&self, world: &World<'_>) -> Result<Reducer>;
    }
}

impl<T: Number> sealed::Combiner<T> for Reduction {
    #[inline]
    unsafe fn reducer(&self, _: &World<'_>) -> Result<Reducer> {
        Reducer::of::<T>(*self)
    }
}

impl<T: Element, F: Fn(T, T) -> T> sealed::Combiner<T> for F {
    unsafe fn reducer(&self, world: &World<'_>) -> Result<Reducer> {
        require(size_of::<T>() > 0, "a reduction needs elements of at least one byte")?;
        // A reduction works on tiles of whole elements, which are at least as large as the scratch.
        let (need, limit) = (size_of::<T>() as u64, world.control.scratch as u64);
        if need > limit {
            let (what, remedy) =
                ("bytes in an element of a reduction", "reduce its parts as an array");
            return Err(Error::Limit { what, need, limit, remedy });
        }
        // SAFETY: the size has just been checked, and the caller's promise is passed on.
        Ok(unsafe { Reducer::calling(self) })
    }
}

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
