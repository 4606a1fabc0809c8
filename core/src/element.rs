//! The types that symmetric memory can hold.

use core::ptr::NonNull;

use crate::{AtomicOp, Width};

/// How a reduction combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap.
    Sum,
    /// Integers wrap.
    Product,
    /// Floats pass over a NaN unless all are.
    Min,
    /// Floats pass over a NaN unless all are.
    Max,
    /// Integers only.
    And,
    /// Integers only.
    Or,
    /// Integers only.
    Xor,
}

/// Folds `count` elements at `other` into those at `total`. Both are aligned, and they are disjoint.
pub type Combine = unsafe fn(total: NonNull<u8>, other: NonNull<u8>, count: usize);

pub(crate) mod sealed {
    use super::{AtomicOp, Combine, Reduction, Width};

    pub trait Element: bytemuck::Pod + Send + Sync {}

    pub trait Scalar: Sized {
        /// The atomic that adds values of this type.
        const ADD: AtomicOp;
        fn into_word(self) -> u64;
        fn from_word(word: u64) -> Self;
        fn combiner(reduction: Reduction) -> Option<Combine>;
    }

    pub trait AtomicScalar {
        const WIDTH: Width;
    }
}

/// A type of which every bit pattern is a value: integers, floats, and arrays of them.
pub trait Element: sealed::Element {}

/// An integer or float of up to 8 bytes. One is always read and written whole.
pub trait Scalar: Element + sealed::Scalar + PartialOrd {}

/// An integer or float of 4 or 8 bytes, on which atomics work.
pub trait AtomicScalar: Scalar + sealed::AtomicScalar {}

/// An integer of 4 or 8 bytes, on which bitwise atomics and compare-and-swap work too.
pub trait AtomicInteger: AtomicScalar {}

impl<T: Element, const N: usize> sealed::Element for [T; N] {}
impl<T: Element, const N: usize> Element for [T; N] {}
impl sealed::Element for u128 {}
impl Element for u128 {}
impl sealed::Element for i128 {}
impl Element for i128 {}

/// A [`Combine`] for one operator: a plain loop over two slices, which the compiler vectorises.
macro_rules! combine {
    ($type:ty, $operator:expr) => {
        Some(|total: NonNull<u8>, other: NonNull<u8>, count: usize| {
            #[inline(never)]
            fn fold(total: &mut [$type], other: &[$type]) {
                total
                    .iter_mut()
                    .zip(other)
                    .for_each(|(total, &other)| *total = $operator(*total, other));
            }
            // SAFETY: `Combine`'s caller passes aligned, disjoint arrays that nobody else is using.
            unsafe {
                fold(
                    NonNull::slice_from_raw_parts(total.cast(), count).as_mut(),
                    NonNull::slice_from_raw_parts(other.cast(), count).as_ref(),
                );
            }
        })
    };
}

macro_rules! scalars {
    ($add:ident, $operators:tt: $($type:ty as $bits:ty),*) => {$(
        scalars!(@one $add, $operators, $type, $bits);
    )*};
    (@one $add:ident, [$($reduction:ident $method:ident),*], $type:ty, $bits:ty) => {
        impl sealed::Element for $type {}
        impl Element for $type {}
        impl Scalar for $type {}
        impl sealed::Scalar for $type {
            const ADD: AtomicOp = AtomicOp::$add;

            #[inline(always)]
            fn into_word(self) -> u64 {
                bytemuck::cast::<Self, $bits>(self) as u64
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                bytemuck::cast(word as $bits)
            }

            #[allow(unreachable_patterns, reason = "integers have every operator")]
            fn combiner(reduction: Reduction) -> Option<Combine> {
                #[allow(unused_imports, reason = "integers and floats use different ones")]
                use core::ops::{Add, BitAnd, BitOr, BitXor, Mul};
                match reduction {
                    $(Reduction::$reduction => combine!($type, <$type>::$method),)*
                    _ => None,
                }
            }
        }
    };
}

scalars!(Add, [Sum wrapping_add, Product wrapping_mul, Min min, Max max, And bitand, Or bitor, Xor bitxor]:
    u8 as u8, u16 as u16, u32 as u32, u64 as u64, usize as usize,
    i8 as u8, i16 as u16, i32 as u32, i64 as u64, isize as usize);
scalars!(FloatAdd, [Sum add, Product mul, Min min, Max max]: f32 as u32, f64 as u64);

macro_rules! atomics {
    ($($type:ty $(: $integer:ident)?),*) => {$(
        impl sealed::AtomicScalar for $type {
            const WIDTH: Width = if size_of::<Self>() == 4 { Width::Bits32 } else { Width::Bits64 };
        }
        impl AtomicScalar for $type {}
        $(impl $integer for $type {})?
    )*};
}

atomics!(u32: AtomicInteger, u64: AtomicInteger, usize: AtomicInteger, f32);
atomics!(i32: AtomicInteger, i64: AtomicInteger, isize: AtomicInteger, f64);
