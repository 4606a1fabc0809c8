//! Checking what C passes.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use farput::untyped::{DataType, Host};
use farput::{GpuArray, Slice};

use super::error::{Failure, Result};
use crate::handle::{Handled, Handles};
use crate::out::Problem;
use crate::{Handle, Out};

/// A pointer or a handle, which may be null or otherwise unusable.
pub trait Argument {
    type Checked;

    fn check(self) -> std::result::Result<Self::Checked, Problem>;
}

impl<T> Argument for Option<T> {
    type Checked = T;

    #[inline]
    fn check(self) -> std::result::Result<T, Problem> {
        self.ok_or("is NULL")
    }
}

impl<'a, T: Handled> Argument for &'a Handle<T> {
    type Checked = &'a T;

    #[inline]
    fn check(self) -> std::result::Result<&'a T, Problem> {
        self.get().ok_or(match *self == Handle::NULL {
            true => "is NULL",
            false => "is closed already, or is not a handle of that kind",
        })
    }
}

impl<T: 'static> Argument for Out<T> {
    type Checked = &'static mut MaybeUninit<T>;

    #[inline]
    fn check(self) -> std::result::Result<Self::Checked, Problem> {
        self.place()
    }
}

#[cold]
fn refuse(name: &str, problem: Problem) -> Failure {
    Failure::invalid(format!("`{name}` {problem}"))
}

/// The argument `name`, if it can be used.
#[inline]
pub fn required<A: Argument>(argument: A, name: &str) -> Result<A::Checked> {
    argument.check().map_err(|problem| refuse(name, problem))
}

/// Where a result is to go, or `None` if the caller does not want it.
#[inline]
pub fn optional<T>(out: Out<T>, name: &str) -> Result<Option<&'static mut MaybeUninit<T>>> {
    if out.is_null() { Ok(None) } else { required(out, name).map(Some) }
}

/// Where a handle or an address is to go. It is set to null now, so that a failed call leaves null.
pub fn cleared<T: Default>(out: Out<T>, name: &str) -> Result<&'static mut T> {
    out.write_checked(T::default()).map_err(|problem| refuse(name, problem))
}

/// Closes one of a job's handles, and returns its value. Like `free`, it ignores null.
pub fn close<T: Handled>(open: &Handles<T>, handle: Handle<T>, name: &str) -> Result<Option<T>> {
    if handle == Handle::NULL {
        return Ok(None);
    }
    required(&handle, name)?;
    let value = open.remove(handle);
    Ok(Some(*value.ok_or_else(|| refuse(name, "is another job's, or one that the job keeps"))?))
}

/// Closes a handle that no job owns, and returns its value. Like `free`, it ignores null.
///
/// # Safety
///
/// As for [`Handle::close`].
pub unsafe fn close_unowned<T: Handled>(handle: Handle<T>, name: &str) -> Result<Option<Box<T>>> {
    if handle != Handle::NULL {
        required(&handle, name)?;
    }
    // SAFETY: the caller's promise is passed on.
    Ok(unsafe { handle.close() })
}

/// The argument `name`, which is a rank, a size or a PE's number and so cannot be negative.
#[inline]
pub fn non_negative(number: c_int, name: &str) -> Result<usize> {
    number.try_into().map_err(|_| Failure::invalid(format!("`{name}` is {number}: use 0 or more")))
}

/// A rank or a size as C's `int`, or -1 if there is none.
pub fn or_minus_one(number: Option<usize>) -> c_int {
    number.map_or(-1, |number| number as c_int)
}

/// The `bytes` bytes of a symmetric heap that the argument `name` points at.
#[inline]
pub fn symmetric<'a, T>(
    host: &Host<'a>,
    address: *const T,
    bytes: usize,
    name: &str,
) -> Result<Slice<'a, u8>> {
    // SAFETY: the header asks the caller to name objects, and not to free them during a call.
    unsafe { host.bytes_at(address.addr(), bytes) }.ok_or_else(|| {
        Failure::invalid(format!(
            "`{name}`, {bytes} bytes at {address:p}, is not within this PE's symmetric heap: \
             use memory from farput_alloc"
        ))
    })
}

/// The `count` elements of GPU memory that the argument `name` points at.
pub fn on_gpu<'a, T>(
    address: *const T,
    count: usize,
    element: DataType,
    name: &str,
) -> Result<GpuArray<'a, u8>> {
    let is_usable = !address.is_null() && address.addr().is_multiple_of(element.size());
    let bytes = count.checked_mul(element.size());
    match bytes.filter(|&bytes| address.addr().checked_add(bytes).is_some()) {
        // SAFETY: an empty array is never touched. Its address is left out, since it may be misaligned.
        Some(0) => Ok(unsafe { GpuArray::from_raw(0, 0) }),
        // SAFETY: that the GPU reaches them is the caller's promise in the header.
        Some(bytes) if is_usable => Ok(unsafe { GpuArray::from_raw(address.addr() as u64, bytes) }),
        _ => Err(Failure::invalid(format!(
            "`{name}`, {address:p}, is not an aligned array of {count} elements"
        ))),
    }
}

/// Fills the C++ object at the argument `name` with `bytes`, if `size` says that it is of `class`.
///
/// # Safety
///
/// `object` is null, or valid for writes of `size` bytes.
pub unsafe fn fill(
    (object, size): (*mut c_void, usize),
    name: &str,
    class: &str,
    bytes: &[u8],
) -> Result<()> {
    let (object, right) = (required(NonNull::new(object), name)?, bytes.len());
    if size != right {
        return Err(Failure::invalid(format!("`size` is {size}, but a {class} has {right} bytes")));
    }
    // SAFETY: the caller's promise is passed on.
    unsafe { object.as_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), size) };
    Ok(())
}
