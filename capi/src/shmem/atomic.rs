//! Atomics, on any path.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;

use farput::farput_core::{Atomic, AtomicOp, Transfer, Width};
use farput_os::sanitizer::Ordered;

use super::call::Call;
use super::open::ContextHandle;

/// What becomes of the old value.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes them")]
enum Old {
    Dropped,
    Returned,
    /// At `fetch`, by the next quiet.
    Stored,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farputi_atomic(
    call: Call,
    context: ContextHandle,
    dest: *const c_void,
    bytes: usize,
    op: c_uint,
    operand: u64,
    comparand: u64,
    old: Old,
    fetch: *mut c_void,
    pe: c_int,
) -> u64 {
    let _ordered = Ordered::begin();
    let (target, op) = (call.target(context, pe), AtomicOp::ALL[op as usize]);
    let offset = match op {
        AtomicOp::Fetch => call.source_word("source", dest, bytes),
        _ => call.words("dest", dest, 1, bytes),
    };
    let (mut narrow, mut wide) = (0_u32, 0_u64);
    let (width, returned) = match bytes {
        4 => (Width::Bits32, NonNull::from(&mut narrow).cast()),
        _ => (Width::Bits64, NonNull::from(&mut wide).cast()),
    };
    let result = match old {
        Old::Dropped => None,
        Old::Returned => Some(returned),
        Old::Stored => Some(call.buffer("fetch", fetch)),
    };
    let atomic = Atomic::new(op, width, operand).expecting(comparand);
    // SAFETY: the word is aligned. A result is a local for a call that blocks, or else the
    // program's variable of the same type.
    unsafe {
        call.issue(target, offset, Transfer::Atomic { atomic, result }, None, old != Old::Stored)
    };
    u64::from(narrow) | wide
}
