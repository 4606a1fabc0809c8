//! Atomic operations as data, and their meaning on the CPU.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

/// The size of an atomic's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes.
    Bits32,
    /// Eight bytes.
    Bits64,
}

impl Width {
    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        4 << self as usize
    }

    /// Clears the bits of `value` that a word of this size lacks.
    #[inline]
    pub const fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - 8 * self.bytes()))
    }
}

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Leaves it as it is.
    Fetch,
    /// Replaces it with the operand.
    Swap,
    /// Replaces it with the operand if it equals the comparand.
    CompareSwap,
    /// Adds the operand, wrapping.
    Add,
    /// Keeps the bits that the operand has.
    And,
    /// Sets the bits that the operand has.
    Or,
    /// Flips the bits that the operand has.
    Xor,
    /// Adds the operand, reading both as `f32` or `f64`.
    FloatAdd,
    /// Keeps the lesser of it and the operand, as unsigned integers.
    UnsignedMin,
    /// Keeps the greater, as unsigned integers.
    UnsignedMax,
    /// Keeps the lesser, as signed integers.
    SignedMin,
    /// Keeps the greater, as signed integers.
    SignedMax,
    /// Keeps the lesser, as floats. A NaN loses to any number.
    FloatMin,
    /// Keeps the greater, as floats. A NaN loses to any number.
    FloatMax,
}

impl AtomicOp {
    /// The operations that rings carry, at the index that `op as usize` gives them. Minimum and
    /// maximum are for the host only.
    pub const ALL: &'static [Self] = &[
        Self::Fetch,
        Self::Swap,
        Self::CompareSwap,
        Self::Add,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::FloatAdd,
    ];

    /// The operation for which `op as usize` gives `index`.
    pub(crate) fn from_index(index: usize) -> Option<Self> {
        use AtomicOp::{FloatMax, FloatMin, SignedMax, SignedMin, UnsignedMax, UnsignedMin};
        let others = [UnsignedMin, UnsignedMax, SignedMin, SignedMax, FloatMin, FloatMax];
        Self::ALL.iter().copied().chain(others).nth(index)
    }
}

/// A set of [`AtomicOp`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicSet(u32);

impl AtomicSet {
    /// No atomics.
    pub const NONE: Self = Self(0);

    /// The eight operations from [`AtomicOp::Fetch`] to [`AtomicOp::FloatAdd`]. It will not grow
    /// when operations are added, so a transport is never sent one that it does not know.
    pub const STANDARD: Self = Self(0xff);

    /// This set and `op`.
    #[must_use]
    pub const fn with(self, op: AtomicOp) -> Self {
        Self(self.0 | 1 << op as u32)
    }

    /// This set less `op`.
    #[must_use]
    pub const fn without(self, op: AtomicOp) -> Self {
        Self(self.0 & !(1 << op as u32))
    }

    /// Whether `op` is in the set.
    pub const fn contains(self, op: AtomicOp) -> bool {
        self.0 >> op as u32 & 1 == 1
    }
}

/// An atomic operation with its arguments, which are zero-extended bit patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Atomic {
    /// What it does.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: Width,
    /// The value to store, add or combine.
    pub operand: u64,
    /// The value that [`AtomicOp::CompareSwap`] expects.
    pub comparand: u64,
}

impl Atomic {
    /// An atomic with a comparand of 0.
    #[inline]
    pub const fn new(op: AtomicOp, width: Width, operand: u64) -> Self {
        Self { op, width, operand: width.truncate(operand), comparand: 0 }
    }

    /// The same with another comparand.
    #[inline]
    #[must_use]
    pub const fn expecting(self, comparand: u64) -> Self {
        Self { comparand: self.width.truncate(comparand), ..self }
    }

    /// What a word that holds `old` holds afterwards.
    #[inline]
    pub fn apply(&self, old: u64) -> u64 {
        let (operand, width) = (self.operand, self.width);
        let signed = |word: u64| (word << (64 - 8 * width.bytes())) as i64;
        let floats = |narrow: fn(f32, f32) -> f32, wide: fn(f64, f64) -> f64| match width {
            Width::Bits32 => {
                narrow(f32::from_bits(old as u32), f32::from_bits(operand as u32)).to_bits().into()
            }
            Width::Bits64 => wide(f64::from_bits(old), f64::from_bits(operand)).to_bits(),
        };
        width.truncate(match self.op {
            AtomicOp::Swap => operand,
            AtomicOp::CompareSwap if old == self.comparand => operand,
            AtomicOp::Fetch | AtomicOp::CompareSwap => old,
            AtomicOp::Add => old.wrapping_add(operand),
            AtomicOp::And => old & operand,
            AtomicOp::Or => old | operand,
            AtomicOp::Xor => old ^ operand,
            AtomicOp::FloatAdd => floats(|a, b| a + b, |a, b| a + b),
            AtomicOp::UnsignedMin => old.min(operand),
            AtomicOp::UnsignedMax => old.max(operand),
            AtomicOp::SignedMin if signed(operand) < signed(old) => operand,
            AtomicOp::SignedMax if signed(operand) > signed(old) => operand,
            AtomicOp::SignedMin | AtomicOp::SignedMax => old,
            AtomicOp::FloatMin => floats(f32::min, f64::min),
            AtomicOp::FloatMax => floats(f32::max, f64::max),
        })
    }

    /// Executes it with the CPU's own atomics, and returns the old value.
    ///
    /// # Safety
    ///
    /// `word` is valid for reads and writes of the atomic's width, aligned to it, and not behind
    /// any plain reference.
    #[inline(always)]
    pub unsafe fn execute(&self, word: NonNull<u8>) -> u64 {
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the caller vouches for the word.
                let word = unsafe { <$atomic>::from_ptr(word.as_ptr().cast()) };
                let operand = self.operand as _;
                u64::from(match self.op {
                    AtomicOp::Fetch => word.load(SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(self.comparand as _, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    _ => word
                        .fetch_update(SeqCst, Relaxed, |old| Some(self.apply(old.into()) as _))
                        .unwrap_or_else(|old| old),
                })
            }};
        }
        match self.width {
            Width::Bits32 => on!(AtomicU32),
            Width::Bits64 => on!(AtomicU64),
        }
    }
}
