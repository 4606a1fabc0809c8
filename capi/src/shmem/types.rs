//! C's types, as their kind and size, and their reductions.

use std::ffi::c_void;
use std::ptr::NonNull;

use farput::farput_core::resumable::{Combine, Reducer};
use farput::{CoreError, Reduction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
pub(super) enum Kind {
    Unsigned,
    Signed,
    Float,
    LongDouble,
    Complex,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
pub(super) enum Operator {
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// Evaluates `$body` with `$type` as the integer of this kind and size.
macro_rules! with_integer {
    ($kind:expr, $bytes:expr, $type:ident => $body:expr) => {
        with_integer!(@ ($kind == $crate::shmem::types::Kind::Signed, $bytes), $type => $body;
            (false, 1) u8, (false, 2) u16, (false, 4) u32, (false, _) u64,
            (true, 1) i8, (true, 2) i16, (true, 4) i32, (true, _) i64)
    };
    (@ $key:expr, $type:ident => $body:expr; $($pattern:tt $integer:ty),*) => {
        match $key {
            $($pattern => {
                type $type = $integer;
                $body
            })*
        }
    };
}
pub(super) use with_integer;

/// A function of `c/combine.c` as a [`Combine`].
macro_rules! in_c {
    ($name:ident) => {{
        unsafe extern "C" {
            fn $name(totals: NonNull<c_void>, others: NonNull<c_void>, count: usize);
        }
        // SAFETY: it asks what a `Combine` asks.
        |totals, others, count| unsafe { $name(totals.cast(), others.cast(), count) }
    }};
}

pub(super) fn reducer(kind: Kind, bytes: usize, operator: Operator) -> Result<Reducer, CoreError> {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    let reduction = [Sum, Product, Min, Max, And, Or, Xor][operator as usize];
    let combine: Combine = match (kind, bytes, reduction) {
        (Kind::Unsigned | Kind::Signed, ..) => {
            return with_integer!(kind, bytes, T => Reducer::of::<T>(reduction));
        }
        (Kind::Float, 4, _) => return Reducer::of::<f32>(reduction),
        (Kind::Float, ..) => return Reducer::of::<f64>(reduction),
        (Kind::LongDouble, _, Sum) => in_c!(farputi_combine_longdouble_sum),
        (Kind::LongDouble, _, Product) => in_c!(farputi_combine_longdouble_prod),
        (Kind::LongDouble, _, Min) => in_c!(farputi_combine_longdouble_min),
        (Kind::LongDouble, _, Max) => in_c!(farputi_combine_longdouble_max),
        (Kind::Complex, 8, Sum) => in_c!(farputi_combine_complexf_sum),
        (Kind::Complex, 8, Product) => in_c!(farputi_combine_complexf_prod),
        (Kind::Complex, _, Sum) => in_c!(farputi_combine_complexd_sum),
        (Kind::Complex, _, Product) => in_c!(farputi_combine_complexd_prod),
        _ => unreachable!("the table of types has no {operator:?} of {kind:?}"),
    };
    // Above the codes of the core's own reducers.
    let code = (kind as u64) << 16 | operator as u64;
    // SAFETY: the function is for elements of this size, which is a multiple of their alignment,
    // and floating-point arithmetic is sound on any bits.
    Ok(unsafe { Reducer::new(combine, bytes, code) })
}
