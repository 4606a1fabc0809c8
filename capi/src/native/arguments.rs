//! Checking what C passes.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use farput::{Compare, Reduction, SignalOp};

use super::error::{Failure, Result};
use crate::handle::{Handled, Handles};
use crate::out::Flaw;
use crate::{Handle, Out};

/// A pointer or a handle, which may be null or otherwise unusable.
pub trait Argument {
    type Checked;

    fn check(self) -> std::result::Result<Self::Checked, Flaw>;
}

impl<T> Argument for Option<T> {
    type Checked = T;

    #[inline]
    fn check(self) -> std::result::Result<T, Flaw> {
        self.ok_or("is NULL")
    }
}

impl<T: Handled> Argument for Handle<T> {
    type Checked = &'static T;

    #[inline]
    fn check(self) -> std::result::Result<&'static T, Flaw> {
        self.get().ok_or(match self == Self::NULL {
            true => "is NULL",
            false => "is closed already, or is not a handle of that kind",
        })
    }
}

impl<T: 'static> Argument for Out<T> {
    type Checked = &'static mut MaybeUninit<T>;

    #[inline]
    fn check(self) -> std::result::Result<Self::Checked, Flaw> {
        self.place()
    }
}

#[cold]
fn refuse(name: &str, flaw: Flaw) -> Failure {
    Failure::invalid(format!("`{name}` {flaw}"))
}

/// The argument `name`, if it can be used.
#[inline]
pub fn given<A: Argument>(argument: A, name: &str) -> Result<A::Checked> {
    argument.check().map_err(|flaw| refuse(name, flaw))
}

/// Where a result is to go, or `None` if the caller does not want it.
#[inline]
pub fn optional<T>(out: Out<T>, name: &str) -> Result<Option<&'static mut MaybeUninit<T>>> {
    if out.is_null() { Ok(None) } else { given(out, name).map(Some) }
}

/// Where a handle or an address is to go. It is null until the call has succeeded.
pub fn cleared<T: Default>(out: Out<T>, name: &str) -> Result<&'static mut T> {
    out.write_checked(T::default()).map_err(|flaw| refuse(name, flaw))
}

/// Closes one of a job's handles, and gives its value. Null is nothing, as for `free`.
pub fn close<T: Handled>(open: &Handles<T>, handle: Handle<T>, name: &str) -> Result<Option<T>> {
    if handle == Handle::NULL {
        return Ok(None);
    }
    given(handle, name)?;
    let value = open.remove(handle);
    Ok(Some(*value.ok_or_else(|| refuse(name, "is another job's, or one that the job keeps"))?))
}

/// Closes a handle that C owns, and gives its value. Null is nothing, as for `free`.
///
/// # Safety
///
/// As for [`Handle::close`].
pub unsafe fn reclaim<T: Handled>(handle: Handle<T>, name: &str) -> Result<Option<Box<T>>> {
    if handle != Handle::NULL {
        given(handle, name)?;
    }
    // SAFETY: the caller's promise is passed on.
    Ok(unsafe { handle.close() })
}

/// A rank, a size or a PE's number.
#[inline]
pub fn natural(number: c_int, name: &str) -> Result<usize> {
    number.try_into().map_err(|_| Failure::invalid(format!("`{name}` is {number}: use 0 or more")))
}

/// What a value of the C enum `name` stands for, given its `meanings` in order from `first`.
#[inline]
pub fn chosen<T: Copy>(value: c_int, first: c_int, meanings: &[T], name: &str) -> Result<T> {
    let index = value.checked_sub(first).and_then(|index| usize::try_from(index).ok());
    let meaning = index.and_then(|index| meanings.get(index).copied());
    meaning.ok_or_else(|| Failure::invalid(format!("{value} is not a {name} of this version")))
}

/// A rank or a size for C, to whom -1 is none.
pub fn or_none(number: Option<usize>) -> c_int {
    number.map_or(-1, |number| number as c_int)
}

pub fn comparison(compare: c_int) -> Result<Compare> {
    use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
    chosen(compare, 0, &[Eq, Ne, Gt, Ge, Lt, Le], "farput_compare")
}

#[inline]
pub fn signal_op(op: c_int) -> Result<SignalOp> {
    chosen(op, 0, &[SignalOp::Set, SignalOp::Add], "farput_signal_op")
}

pub fn reduction(how: c_int) -> Result<Reduction> {
    use Reduction::{And, Max, Min, Or, Product, Sum, Xor};
    chosen(how, 64, &[Sum, Product, Min, Max, And, Or, Xor], "farput_reduction")
}

/// `$function::<T>` for the `farput_type` `$element`, which may be any of the `scalars` or of the `numbers`.
macro_rules! by_type {
    ($element:expr, scalars, $($function:tt)*) => {
        by_type!(@among $element, [$($function)*], i8, i16, i32, i64, u8, u16, u32, u64, f32, f64)
    };
    ($element:expr, numbers, $($function:tt)*) => {
        by_type!(@among $element, [$($function)*], i8, i16, i32, i64, u8, u16, u32, u64, f32, f64, farput::f16, farput::bf16)
    };
    (@among $element:expr, $function:tt, $($type:ty),*) => {
        super::arguments::chosen($element, 0, &[$(by_type!(@one $function, $type)),*], "farput_type")
    };
    (@one [$($function:tt)*], $type:ty) => { $($function)*::<$type> };
}
pub(super) use by_type;
