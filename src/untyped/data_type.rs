//! Element types as values.

use farput_core::Error;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// IEEE's 16-bit float. Only reductions take it.
    F16,
    /// The upper half of an `f32`. Only reductions take it.
    Bf16,
}

pub(super) const NO_SCALAR: Error = Error::Invalid {
    rule: "only reductions take 16-bit floats: give others their bits, as unsigned integers",
};

/// Evaluates `$body` with `$T` as the [`Scalar`](farput_core::Scalar) that `$type` names. For a 16-bit
/// float it gives an error, or evaluates the arms that follow.
macro_rules! with_scalar {
    ($type:expr, $T:ident => $body:expr) => {
        with_scalar!($type, $T => $body, _ => Err($crate::untyped::data_type::NO_SCALAR))
    };
    ($type:expr, $T:ident => $body:expr, $($rest:tt)*) => {
        match $type {
            DataType::I8 => { type $T = i8; $body }
            DataType::I16 => { type $T = i16; $body }
            DataType::I32 => { type $T = i32; $body }
            DataType::I64 => { type $T = i64; $body }
            DataType::U8 => { type $T = u8; $body }
            DataType::U16 => { type $T = u16; $body }
            DataType::U32 => { type $T = u32; $body }
            DataType::U64 => { type $T = u64; $body }
            DataType::F32 => { type $T = f32; $body }
            DataType::F64 => { type $T = f64; $body }
            $($rest)*
        }
    };
}

/// Evaluates `$body` with `$T` as the [`Number`](farput_core::Number) that `$type` names.
macro_rules! with_number {
    ($type:expr, $T:ident => $body:expr) => {
        $crate::untyped::data_type::with_scalar!($type, $T => $body,
            DataType::F16 => { type $T = farput_core::f16; $body }
            DataType::Bf16 => { type $T = farput_core::bf16; $body }
        )
    };
}

pub(super) use {with_number, with_scalar};

impl DataType {
    /// The size of one element in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        with_number!(self, T => size_of::<T>())
    }
}
