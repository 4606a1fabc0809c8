//! Atomics. Those that fetch return the old value; the others may finish as late as the next quiet.

use core::ptr::NonNull;

use super::Context;
use crate::link::Work;
use crate::{Atomic, AtomicInteger, AtomicOp, AtomicScalar, Result, Transfer, Var};

#[inline(always)]
pub(super) fn atomic<T: AtomicScalar>(op: AtomicOp, operand: T) -> Atomic {
    Atomic::new(op, T::WIDTH, operand.into_word())
}

impl Context<'_> {
    #[inline(always)]
    pub(super) fn atomic_work<T: AtomicScalar>(
        &self,
        on: Var<'_, T>,
        atomic: Atomic,
        result: Option<&mut T>,
        pe: usize,
    ) -> Result<Work> {
        let result = result.map(|result| NonNull::from(result).cast());
        Ok(Work::new(pe, on.offset_in(self.world)?, Transfer::Atomic { atomic, result }))
    }

    #[inline(always)]
    fn post<T: AtomicScalar>(&self, on: Var<'_, T>, atomic: Atomic, pe: usize) -> Result<()> {
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.perform(self.atomic_work(on, atomic, None, pe)?) }
    }

    #[inline(always)]
    pub(super) fn exchange<T: AtomicScalar>(
        &self,
        on: Var<'_, T>,
        atomic: Atomic,
        pe: usize,
    ) -> Result<T> {
        let offset = on.offset_in(self.world)?;
        if let Some(word) = self.mapped(pe, offset, size_of::<T>())
            && self.world.routes.cpu_atomics(offset, T::WIDTH)
        {
            // SAFETY: a variable is aligned, and this one is mapped.
            return Ok(T::from_word(unsafe { atomic.execute(word) }));
        }
        let mut old = T::zeroed();
        // SAFETY: `old` outlives the call, and a variable is aligned.
        unsafe {
            self.spilled().perform_remote(self.atomic_work(on, atomic, Some(&mut old), pe)?)
        }?;
        Ok(old)
    }

    /// Reads a variable of `pe` atomically.
    #[inline]
    pub fn fetch<T: AtomicScalar>(&self, on: Var<'_, T>, pe: usize) -> Result<T> {
        self.exchange(on, atomic(AtomicOp::Fetch, T::zeroed()), pe)
    }

    /// Stores `value` if the variable equals `expected`. Returns the old value either way.
    #[inline]
    pub fn compare_swap<T: AtomicInteger>(
        &self,
        on: Var<'_, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<T> {
        self.exchange(on, atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()), pe)
    }

    /// Stores `value` if the variable equals `expected`. It may finish as late as the next quiet.
    #[inline]
    pub fn compare_set<T: AtomicInteger>(
        &self,
        on: Var<'_, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<()> {
        self.post(on, atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()), pe)
    }

    /// Adds 1 atomically.
    #[inline]
    pub fn inc<T: AtomicInteger>(&self, on: Var<'_, T>, pe: usize) -> Result<()> {
        self.add(on, T::from_word(1), pe)
    }

    /// Adds 1 atomically, and returns the old value.
    #[inline]
    pub fn fetch_inc<T: AtomicInteger>(&self, on: Var<'_, T>, pe: usize) -> Result<T> {
        self.fetch_add(on, T::from_word(1), pe)
    }
}

/// The atomics that take one operand: plain and fetching, each blocking, as a future and in a batch.
macro_rules! with_operand {
    ($($what:literal: $plain:ident, $fetching:ident, $bound:ident, $op:expr;)*) => {$(
        impl Context<'_> {
            #[doc = concat!($what, " atomically. It may finish as late as the next quiet.")]
            #[inline]
            pub fn $plain<T: $bound>(&self, on: Var<'_, T>, value: T, pe: usize) -> Result<()> {
                self.post(on, atomic($op, value), pe)
            }

            #[doc = concat!($what, " atomically, and returns the old value.")]
            #[inline]
            pub fn $fetching<T: $bound>(&self, on: Var<'_, T>, value: T, pe: usize) -> Result<T> {
                self.exchange(on, atomic($op, value), pe)
            }
        }

        impl super::Nonblocking<'_> {
            #[doc = concat!("[`Context::", stringify!($plain), "`] as a future.")]
            pub fn $plain<T: $bound>(self, on: Var<'_, T>, value: T, pe: usize) -> impl Future<Output = Result<()>> + Send {
                self.post(on, atomic($op, value), pe)
            }

            #[doc = concat!("[`Context::", stringify!($fetching), "`] as a future.")]
            pub fn $fetching<T: $bound>(self, on: Var<'_, T>, value: T, pe: usize) -> impl Future<Output = Result<T>> + Send {
                self.exchange(on, atomic($op, value), pe)
            }
        }

        impl<'env> super::Batch<'_, 'env> {
            #[doc = concat!($what, " atomically, by the time the batch ends.")]
            #[inline]
            pub fn $plain<T: $bound>(&self, on: Var<'env, T>, value: T, pe: usize) -> Result<()> {
                self.post(on, atomic($op, value), pe)
            }

            #[doc = concat!($what, " atomically. `old` has the old value when the batch ends.")]
            pub fn $fetching<T: $bound>(&self, old: &'env mut T, on: Var<'env, T>, value: T, pe: usize) -> Result<()> {
                self.exchange(old, on, atomic($op, value), pe)
            }
        }
    )*};
}

with_operand! {
    "Stores `value`": set, swap, AtomicScalar, AtomicOp::Swap;
    "Adds `value` (integers wrap)": add, fetch_add, AtomicScalar, T::ADD;
    "Keeps the lesser of the variable and `value`": min, fetch_min, AtomicScalar, T::MIN_MAX[0];
    "Keeps the greater of the variable and `value`": max, fetch_max, AtomicScalar, T::MIN_MAX[1];
    "Keeps the bits that `value` has": and, fetch_and, AtomicInteger, AtomicOp::And;
    "Sets the bits that `value` has": or, fetch_or, AtomicInteger, AtomicOp::Or;
    "Flips the bits that `value` has": xor, fetch_xor, AtomicInteger, AtomicOp::Xor;
}
