//! The types that reductions take: scalars, and floats of 16 bits.

use core::ptr::NonNull;

use half::{bf16, f16};

use crate::collective::Operator;
use crate::element::Combine;
use crate::{AtomicOp, Element, Reduction, Scalar};

/// What a [`Number`]'s bits mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberKind {
    /// An unsigned integer.
    Unsigned,
    /// A signed integer.
    Signed,
    /// An `f32` or an `f64`.
    Float,
    /// IEEE's 16-bit float.
    Half,
    /// The upper half of an `f32`.
    Bfloat16,
}

/// How a reduction keeps the totals of 16-bit floats as `f32`s, so that it rounds only once.
#[derive(Clone, Copy, Debug)]
pub struct Widening {
    /// Turns `count` elements into totals, in place. There is room for those.
    pub(crate) widen: unsafe fn(NonNull<u8>, usize),
    /// Folds elements into the totals.
    pub(crate) combine: Combine,
    /// Rounds `count` totals to elements, in place.
    pub(crate) narrow: unsafe fn(NonNull<u8>, usize),
}

pub(crate) mod sealed {
    use super::{NumberKind, Operator, Reduction};

    pub trait Number {
        fn kind() -> NumberKind;
        fn operator(reduction: Reduction) -> Option<Operator>;
    }
}

/// A [`Scalar`], or the `half` crate's [`f16`](struct@f16) or [`bf16`]. Those two are combined as `f32`s, and
/// rounded once at the end.
pub trait Number: Element + sealed::Number {}

impl<T: Scalar> Number for T {}

impl<T: Scalar> sealed::Number for T {
    fn kind() -> NumberKind {
        match T::ADD {
            AtomicOp::FloatAdd => NumberKind::Float,
            _ if T::from_word(u64::MAX) < T::from_word(0) => NumberKind::Signed,
            _ => NumberKind::Unsigned,
        }
    }

    fn operator(reduction: Reduction) -> Option<Operator> {
        T::merger(reduction).map(Operator::BuiltIn)
    }
}

/// The [`Combine`] of one operator on totals.
macro_rules! combine {
    ($type:ty, $operator:expr) => {{
        unsafe fn combine(totals: NonNull<u8>, other: NonNull<u8>, count: usize) {
            let (totals, other) = (totals.cast::<f32>(), other.cast::<$type>());
            for nth in 0..count {
                // SAFETY: both arrays are aligned and have `count` elements, of any bits.
                unsafe {
                    let value = other.add(nth).read().to_f32();
                    totals.add(nth).write($operator(totals.add(nth).read(), value));
                }
            }
        }
        combine
    }};
}

macro_rules! float16 {
    ($($type:ty: $kind:ident),*) => {$(
        impl Number for $type {}

        impl sealed::Number for $type {
            fn kind() -> NumberKind {
                NumberKind::$kind
            }

            fn operator(reduction: Reduction) -> Option<Operator> {
                unsafe fn widen(array: NonNull<u8>, count: usize) {
                    for nth in (0..count).rev() {
                        // SAFETY: the array is aligned, and has room for `count` totals. Going
                        // backwards, each total overwrites only elements that are done.
                        unsafe {
                            let value = array.cast::<$type>().add(nth).read();
                            array.cast::<f32>().add(nth).write(value.to_f32());
                        }
                    }
                }
                unsafe fn narrow(array: NonNull<u8>, count: usize) {
                    for nth in 0..count {
                        // SAFETY: the array is aligned, and has `count` totals.
                        unsafe {
                            let total = array.cast::<f32>().add(nth).read();
                            array.cast::<$type>().add(nth).write(<$type>::from_f32(total));
                        }
                    }
                }
                let combine: Combine = match reduction {
                    Reduction::Sum => combine!($type, core::ops::Add::add),
                    Reduction::Product => combine!($type, core::ops::Mul::mul),
                    Reduction::Min => combine!($type, f32::min),
                    Reduction::Max => combine!($type, f32::max),
                    _ => return None,
                };
                Some(Operator::Widened(Widening { widen, combine, narrow }))
            }
        }
    )*};
}

float16!(f16: Half, bf16: Bfloat16);

/// What a `T`'s bits mean.
pub fn number_kind<T: Number>() -> NumberKind {
    T::kind()
}
