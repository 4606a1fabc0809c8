//! Atomics on words of 4 and 8 bytes.

use std::ffi::c_int;

use farput::untyped::Width::{Bits32, Bits64};
use farput::untyped::{Atomic, AtomicOp, Width};

use super::arguments::{non_negative, optional, required, symmetric};
use super::error::{Failure, Result};
use super::export::{Enum, c_functions};
use super::handles::Context;
use crate::{Handle, Out};

/// `narrow` cuts the old value down to the word `W`.
#[inline(always)]
fn perform<W: 'static>(
    context: Handle<Context>,
    on: *const W,
    atomic: Atomic,
    (old, narrow): (Out<W>, fn(u64) -> W),
    pe: c_int,
) -> Result<()> {
    let host = required(&context, "context")?.get();
    let (on, pe) = (symmetric(host, on, size_of::<W>(), "on")?, non_negative(pe, "pe")?);
    match optional(old, "old")? {
        Some(old) => _ = old.write(narrow(host.fetch_atomic(on, atomic, pe)?)),
        None if atomic.op == AtomicOp::Fetch => return Err(fetch_without_old()),
        None => host.atomic(on, atomic, pe)?,
    }
    Ok(())
}

/// The shortcut for the same.
#[inline(always)]
fn at_once<W: 'static>(
    context: Handle<Context>,
    on: *const W,
    atomic: Atomic,
    (old, narrow): (Out<W>, fn(u64) -> W),
    pe: c_int,
) -> Option<()> {
    let host = context.get()?.get();
    // SAFETY: the header asks the caller for a live object.
    unsafe {
        if old.is_null() && atomic.op != AtomicOp::Fetch {
            return host.atomic_at_once(on.addr(), atomic, pe as usize);
        }
        let old = old.place().ok()?;
        old.write(narrow(host.fetch_atomic_at_once(on.addr(), atomic, pe as usize)?));
    }
    Some(())
}

#[cold]
pub fn fetch_without_old() -> Failure {
    Failure::invalid("a fetch needs an `old` that is not NULL")
}

#[inline]
pub fn compare_swap(width: Width, expected: u64, value: u64) -> Atomic {
    Atomic::new(AtomicOp::CompareSwap, width, value).expecting(expected)
}

c_functions!(
    #[first(at_once(context, on, Atomic::new(op.known()?, Bits32, value.into()), (old, |word| word as u32), pe))]
    fn farput_atomic32(
        context: Handle<Context>,
        on: *const u32,
        op: Enum<AtomicOp>,
        value: u32,
        old: Out<u32>,
        pe: c_int,
    ) -> Result<()> {
        let atomic = Atomic::new(op.get()?, Bits32, value.into());
        perform(context, on, atomic, (old, |word| word as u32), pe)
    }

    #[first(at_once(context, on, Atomic::new(op.known()?, Bits64, value), (old, |word| word), pe))]
    fn farput_atomic64(
        context: Handle<Context>,
        on: *const u64,
        op: Enum<AtomicOp>,
        value: u64,
        old: Out<u64>,
        pe: c_int,
    ) -> Result<()> {
        perform(context, on, Atomic::new(op.get()?, Bits64, value), (old, |word| word), pe)
    }

    #[first(at_once(context, on, compare_swap(Bits32, expected.into(), value.into()), (old, |word| word as u32), pe))]
    fn farput_compare_swap32(
        context: Handle<Context>,
        on: *const u32,
        expected: u32,
        value: u32,
        old: Out<u32>,
        pe: c_int,
    ) -> Result<()> {
        let atomic = compare_swap(Bits32, expected.into(), value.into());
        perform(context, on, atomic, (old, |word| word as u32), pe)
    }

    #[first(at_once(context, on, compare_swap(Bits64, expected, value), (old, |word| word), pe))]
    fn farput_compare_swap64(
        context: Handle<Context>,
        on: *const u64,
        expected: u64,
        value: u64,
        old: Out<u64>,
        pe: c_int,
    ) -> Result<()> {
        perform(context, on, compare_swap(Bits64, expected, value), (old, |word| word), pe)
    }
);
