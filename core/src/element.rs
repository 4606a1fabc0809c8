//! The types that symmetric memory can hold.

use core::ops::Range;
use core::ptr::NonNull;

use crate::memory::{self, read, write};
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

/// Sets each of `count` elements at `to` from those at `left` and `right`, which need no alignment.
/// `to` is either the same as each of them or disjoint from it. Peers may be changing all three.
pub(crate) type Merge = unsafe fn(to: NonNull<u8>, sources: [NonNull<u8>; 2], count: usize);

pub(crate) mod sealed {
    use super::{AtomicOp, Merge, Reduction, Width};

    pub trait Scalar: Sized {
        /// The atomic that adds values of this type.
        const ADD: AtomicOp;
        /// The atomics that keep the lesser and the greater of two values of this type.
        const MIN_MAX: [AtomicOp; 2];
        fn into_word(self) -> u64;
        fn from_word(word: u64) -> Self;
        fn merger(reduction: Reduction) -> Option<Merge>;
    }

    pub trait Addend {
        type Scalar: super::AtomicScalar;
    }

    pub trait AtomicScalar {
        const WIDTH: Width;
    }
}

/// What symmetric memory can hold: any [`bytemuck::Pod`] type, since peers may write any bytes.
///
/// Those are integers, floats, arrays of them, and your own `#[repr(C)]` structures that derive
/// `Pod`.
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

/// An integer or float of up to 8 bytes. One is always read and written whole.
pub trait Scalar: Element + sealed::Scalar + PartialOrd {}

/// An integer or float of 4 or 8 bytes, on which atomics work.
pub trait AtomicScalar: Scalar + sealed::AtomicScalar {}

/// An integer of 4 or 8 bytes, on which bitwise atomics and compare-and-swap work too.
pub trait AtomicInteger: AtomicScalar {}

/// What [`scatter_add`](crate::Context::scatter_add) adds: an [`AtomicScalar`], or an array of them.
pub trait Addend: Element + sealed::Addend {}

impl<T: AtomicScalar> Addend for T {}
impl<T: AtomicScalar, const N: usize> Addend for [T; N] {}

impl<T: AtomicScalar> sealed::Addend for T {
    type Scalar = T;
}

impl<T: AtomicScalar, const N: usize> sealed::Addend for [T; N] {
    type Scalar = T;
}

/// Merges as many whole blocks of `N` elements as `range` has, and returns where they end. A block
/// is read before it is written, so the compiler can vectorise it though the arrays may be the same.
///
/// # Safety
///
/// As for a [`Merge`] of the elements in `range`.
#[inline(always)]
unsafe fn merge_blocks<T: bytemuck::Pod, const N: usize>(
    to: NonNull<u8>,
    [left, right]: [NonNull<u8>; 2],
    range: Range<usize>,
    operator: impl Fn(T, T) -> T,
) -> usize
where
    [T; N]: bytemuck::Pod,
{
    let mut next = range.start;
    while range.end - next >= N {
        let skip = next * size_of::<T>();
        // SAFETY: the block lies within all three arrays.
        unsafe {
            let (left, right) = (read::<[T; N]>(left.add(skip)), read::<[T; N]>(right.add(skip)));
            write::<[T; N]>(
                to.add(skip),
                core::array::from_fn(|nth| operator(left[nth], right[nth])),
            );
        }
        next += N;
    }
    next
}

/// The [`Merge`] of one operator.
macro_rules! merge {
    ($type:ty, $operator:expr) => {{
        unsafe fn merge(to: NonNull<u8>, sources: [NonNull<u8>; 2], count: usize) {
            const LINE: usize = memory::LINE / size_of::<$type>();
            // SAFETY: the caller's promise is passed on.
            unsafe {
                let done = merge_blocks::<$type, LINE>(to, sources, 0..count, $operator);
                merge_blocks::<$type, 1>(to, sources, done..count, $operator);
            }
        }
        merge
    }};
}

macro_rules! scalars {
    ($add:ident, $operators:tt: $($min_max:ident $type:ty as $bits:ty),*) => {$(
        scalars!(@one $add, $operators, $min_max, $type, $bits);
    )*};
    (@one $add:ident, [$($reduction:ident $method:ident),*], $min_max:ident, $type:ty, $bits:ty) => {
        impl Scalar for $type {}
        impl sealed::Scalar for $type {
            const ADD: AtomicOp = AtomicOp::$add;
            const MIN_MAX: [AtomicOp; 2] = $min_max;

            #[inline(always)]
            fn into_word(self) -> u64 {
                bytemuck::cast::<Self, $bits>(self) as u64
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                bytemuck::cast(word as $bits)
            }

            #[allow(unreachable_patterns, reason = "integers have every operator")]
            fn merger(reduction: Reduction) -> Option<Merge> {
                #[allow(unused_imports, reason = "integers and floats use different ones")]
                use core::ops::{Add, BitAnd, BitOr, BitXor, Mul};
                match reduction {
                    $(Reduction::$reduction => Some(merge!($type, <$type>::$method)),)*
                    _ => None,
                }
            }
        }
    };
}

const UNSIGNED: [AtomicOp; 2] = [AtomicOp::UnsignedMin, AtomicOp::UnsignedMax];
const SIGNED: [AtomicOp; 2] = [AtomicOp::SignedMin, AtomicOp::SignedMax];
const FLOAT: [AtomicOp; 2] = [AtomicOp::FloatMin, AtomicOp::FloatMax];

scalars!(Add, [Sum wrapping_add, Product wrapping_mul, Min min, Max max, And bitand, Or bitor, Xor bitxor]:
    UNSIGNED u8 as u8, UNSIGNED u16 as u16, UNSIGNED u32 as u32, UNSIGNED u64 as u64,
    SIGNED i8 as u8, SIGNED i16 as u16, SIGNED i32 as u32, SIGNED i64 as u64,
    UNSIGNED usize as usize, SIGNED isize as usize);
scalars!(FloatAdd, [Sum add, Product mul, Min min, Max max]: FLOAT f32 as u32, FLOAT f64 as u64);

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

#[cfg(test)]
mod tests {
    use super::*;

    /// Three arrays in a row, `skew` bytes off their alignment. The result goes to the left, the right
    /// or the third.
    fn check<T: Scalar + From<u8>>(skew: usize, reduction: Reduction, operator: fn(T, T) -> T) {
        const LEN: usize = 150;
        let before: [[T; LEN]; 3] = core::array::from_fn(|array| {
            core::array::from_fn(|nth| T::from((nth * (7 + 30 * array) + array) as u8))
        });
        for (to, count) in (0..3).flat_map(|to| (0..LEN).map(move |count| (to, count))) {
            let (mut expected, mut words) = (before, [0_u64; 1 + 3 * LEN]);
            (0..count).for_each(|nth| expected[to][nth] = operator(before[0][nth], before[1][nth]));
            let bytes =
                &mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[skew..][..size_of_val(&before)];
            bytes.copy_from_slice(bytemuck::bytes_of(&before));
            let first = bytes.as_mut_ptr();
            let array =
                |nth: usize| NonNull::new(first.wrapping_add(nth * size_of::<[T; LEN]>())).unwrap();
            // SAFETY: each array has more than `count` elements, and they are the same or disjoint.
            unsafe { T::merger(reduction).unwrap()(array(to), [array(0), array(1)], count) };
            assert!(bytes == bytemuck::bytes_of(&expected), "{count} elements into array {to}");
        }
    }

    #[test]
    fn a_merge_covers_whole_blocks_and_the_rest_even_in_place() {
        for skew in [0, 1] {
            check(skew, Reduction::Sum, u8::wrapping_add);
            check(skew, Reduction::Min, i16::min);
            check(skew, Reduction::Product, |a: f32, b| a * b);
            check(skew, Reduction::Max, f64::max);
        }
    }
}
