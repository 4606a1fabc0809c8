//! Waits and tests.

use std::ffi::{c_int, c_void};

use farput::{Compare, Condition, Scalar};
use farput_os::sanitizer::Ordered;

use super::call::Call;
use super::types::{Kind, with_integer};

/// `SHMEM_CMP_EQ`, which the other comparisons follow.
const FIRST_COMPARISON: usize = 0x4651;

#[derive(Clone, Copy)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
enum Quorum {
    All,
    Any,
    Some,
}

/// A wait or test on a set of variables.
#[repr(C)]
struct Watch {
    variables: *const c_void,
    len: usize,
    indices: *mut usize,
    status: *const c_int,
    /// One value, or one for each variable if `is_vector`.
    values: *const c_void,
    compare: c_int,
    quorum: Quorum,
    is_vector: bool,
    blocks: bool,
}

impl Call {
    #[inline]
    fn compare(self, code: c_int) -> Compare {
        use Compare::{Eq, Ge, Gt, Le, Lt, Ne};
        let known =
            [Eq, Ne, Gt, Ge, Lt, Le].get((code as usize).wrapping_sub(FIRST_COMPARISON)).copied();
        known.unwrap_or_else(|| self.bad_constant("cmp", code.into(), "a SHMEM_CMP_ constant"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_watch_one(
    call: Call,
    address: *const c_void,
    compare: c_int,
    value: u64,
    kind: Kind,
    bytes: usize,
    blocks: bool,
) -> u64 {
    let _ordered = Ordered::begin();
    let (context, compare) = (call.library().context(), call.compare(compare));
    with_integer!(kind, bytes, T => {
        let variable = call.variable::<T>("ivar", address);
        if blocks {
            i128::from(call.check(context.wait_until(variable, compare, value as T))) as u64
        } else {
            call.check(context.test(variable, compare, value as T)).into()
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_watch_set(
    call: Call,
    watch: &Watch,
    kind: Kind,
    bytes: usize,
) -> usize {
    let _ordered = Ordered::begin();
    // SAFETY: the program's arrays are as long as the standard says.
    with_integer!(kind, bytes, T => unsafe { watch.run::<T>(call) })
}

impl Watch {
    /// # Safety
    ///
    /// Each local array that it names has `len` elements, or one if that is all it needs.
    unsafe fn run<T: Scalar>(&self, call: Call) -> usize {
        let (context, compare) = (call.library().context(), call.compare(self.compare));
        let variables = call.array::<T>("ivars", self.variables, self.len);
        // SAFETY: the caller's promise.
        let (condition, indices) = unsafe {
            let mut condition = if self.is_vector {
                let values = call.local("cmp_values", self.values.cast(), self.len);
                Condition::vector(variables, compare, values)
            } else {
                Condition::new(variables, compare, *self.values.cast())
            };
            if !self.status.is_null() {
                condition = condition.excluding(call.local("status", self.status, self.len));
            }
            let indices = match self.quorum {
                Quorum::Some if self.len > 0 => {
                    let first = call.buffer("indices", self.indices.cast());
                    std::slice::from_raw_parts_mut(first.as_ptr().cast(), self.len)
                }
                _ => &mut [],
            };
            (condition, indices)
        };
        let or_none = |index: Option<usize>| index.unwrap_or(usize::MAX);
        call.check(match (self.quorum, self.blocks) {
            (Quorum::All, true) => context.wait_until_all(condition).map(|()| 1),
            (Quorum::All, false) => context.test_all(condition).map(usize::from),
            (Quorum::Any, true) => context.wait_until_any(condition).map(or_none),
            (Quorum::Any, false) => context.test_any(condition).map(or_none),
            (Quorum::Some, true) => context.wait_until_some(condition, indices),
            (Quorum::Some, false) => context.test_some(condition, indices),
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_signal_fetch(call: Call, address: *const c_void) -> u64 {
    let _ordered = Ordered::begin();
    let signal = call.slice(call.source_word("sig_addr", address, 8), 1);
    call.check(call.library().context().signal_fetch(signal.at(0)))
}
