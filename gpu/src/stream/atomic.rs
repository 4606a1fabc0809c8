//! Atomics on a stream. Like a signal, each follows all that the stream's earlier kernels have put
//! to its PE.

use farput_core::{AtomicInteger, AtomicOp, AtomicScalar, Result, Var};

use super::{BYTES, GpuArray, Kernel, ONE_THREAD, OnStream};
use crate::layout::stream::AtomicArguments;

impl OnStream<'_> {
    fn atomic<T: AtomicScalar>(
        &self,
        old: Option<GpuArray<'_, T>>,
        on: Var<'_, T>,
        op: AtomicOp,
        values: [T; 2],
        pe: usize,
    ) -> Result<()> {
        let old = old.map(|old| self.local(old)?.first(1)).transpose()?;
        let [operand, comparand] = values.map(T::into_word);
        let (old, on) = (old.map_or(0, |old| old.address), self.variable(on)?);
        let (op, bytes, peer) = (op as u64, size_of::<T>() as u64, self.peer(pe)?);
        let call = AtomicArguments { old, on, op, bytes, operand, comparand, peer };
        self.enqueue(Kernel::ATOMIC, BYTES, ONE_THREAD, call)
    }

    /// Reads a variable of `pe` atomically, into `value[0]`.
    pub fn fetch<'s, T: AtomicScalar>(
        &self,
        value: impl Into<GpuArray<'s, T>>,
        on: Var<'_, T>,
        pe: usize,
    ) -> Result<()> {
        self.atomic(Some(value.into()), on, AtomicOp::Fetch, [T::from_word(0); 2], pe)
    }

    /// Stores `value` if the variable equals `expected`. The old value goes to `old[0]` either way.
    pub fn compare_swap<'s, T: AtomicInteger>(
        &self,
        old: impl Into<GpuArray<'s, T>>,
        on: Var<'_, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<()> {
        self.atomic(Some(old.into()), on, AtomicOp::CompareSwap, [value, expected], pe)
    }
}

macro_rules! with_operand {
    ($($what:literal: $plain:ident, $fetching:ident, $bound:ident, $op:expr;)*) => {
        impl OnStream<'_> {$(
            #[doc = concat!($what, " atomically.")]
            pub fn $plain<T: $bound>(&self, on: Var<'_, T>, value: T, pe: usize) -> Result<()> {
                self.atomic(None, on, $op, [value; 2], pe)
            }

            #[doc = concat!($what, " atomically. The old value goes to `old[0]`.")]
            pub fn $fetching<'s, T: $bound>(
                &self,
                old: impl Into<GpuArray<'s, T>>,
                on: Var<'_, T>,
                value: T,
                pe: usize,
            ) -> Result<()> {
                self.atomic(Some(old.into()), on, $op, [value; 2], pe)
            }
        )*}
    };
}

with_operand! {
    "Stores `value`": set, swap, AtomicScalar, AtomicOp::Swap;
    "Adds `value` (integers wrap)": add, fetch_add, AtomicScalar, T::ADD;
    "Keeps the bits that `value` has": and, fetch_and, AtomicInteger, AtomicOp::And;
    "Sets the bits that `value` has": or, fetch_or, AtomicInteger, AtomicOp::Or;
    "Flips the bits that `value` has": xor, fetch_xor, AtomicInteger, AtomicOp::Xor;
}
