//! Checking what C passes.

use std::ffi::c_int;

use super::error::{Failure, Result};
use crate::Out;

/// The argument `name`, unless it is null.
#[inline]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failure::invalid(format!("`{name}` is NULL")))
}

/// Where a handle or an address is to go. It is null until the call has succeeded.
pub fn cleared<'a, T>(out: Out<'a, *const T>, name: &str) -> Result<&'a mut *const T> {
    Ok(given(out, name)?.write(std::ptr::null()))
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
