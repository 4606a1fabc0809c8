//! Puts and gets.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use farput::SignalOp;
use farput::untyped::{Host, Returns, Signal};

use super::arguments::{non_negative, required, symmetric};
use super::error::Result;
use super::export::{Enum, c_functions};
use super::handles::Context;
use crate::Handle;

/// The local side at the argument `name`, which may be null if it has no bytes.
#[inline]
fn local(address: *const c_void, bytes: usize, name: &str) -> Result<NonNull<u8>> {
    let unused = (bytes == 0).then(NonNull::dangling);
    required(unused.or(NonNull::new(address.cast_mut().cast())), name)
}

/// `to`, `from` and `bytes`, as C has passed them.
type Sides = (*const c_void, *const c_void, usize);

#[inline]
fn put(
    host: &Host<'_>,
    (to, from, bytes): Sides,
    signal: Option<Signal<'_>>,
    pe: c_int,
    returns: Returns,
) -> Result<()> {
    let (to, pe) = (symmetric(host, to, bytes, "to")?, non_negative(pe, "pe")?);
    // SAFETY: the header asks the caller for a local side that lasts as `returns` needs.
    Ok(unsafe { host.put(to, local(from, bytes, "from")?, signal, pe, returns) }?)
}

#[inline]
fn get(host: &Host<'_>, (to, from, bytes): Sides, pe: c_int, returns: Returns) -> Result<()> {
    let (from, pe) = (symmetric(host, from, bytes, "from")?, non_negative(pe, "pe")?);
    // SAFETY: as in `put`.
    Ok(unsafe { host.get(local(to, bytes, "to")?, from, pe, returns) }?)
}

/// A negative PE is out of range after the casts in these two, so the full call refuses it.
#[inline(always)]
fn put_at_once(
    context: Handle<Context>,
    (to, from, bytes): Sides,
    signal: Option<(usize, SignalOp, u64)>,
    pe: c_int,
) -> Option<()> {
    // SAFETY: the header asks the caller for a live object, and a local side of that length.
    unsafe {
        context.get()?.get().put_at_once((to.addr(), from.cast(), bytes), signal, pe as usize)
    }
}

#[inline(always)]
fn get_at_once(context: Handle<Context>, (to, from, bytes): Sides, pe: c_int) -> Option<()> {
    // SAFETY: as in `put_at_once`.
    unsafe {
        context.get()?.get().get_at_once((to.cast_mut().cast(), from.addr(), bytes), pe as usize)
    }
}

c_functions!(
    #[first(put_at_once(context, (to, from, bytes), None, pe))]
    fn farput_put(
        context: Handle<Context>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        put(required(&context, "context")?.get(), (to, from, bytes), None, pe, Returns::WhenDone)
    }

    #[first(get_at_once(context, (to, from, bytes), pe))]
    fn farput_get(
        context: Handle<Context>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        get(required(&context, "context")?.get(), (to, from, bytes), pe, Returns::WhenDone)
    }

    #[first(put_at_once(context, (to, from, bytes), None, pe))]
    fn farput_put_nbi(
        context: Handle<Context>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        put(required(&context, "context")?.get(), (to, from, bytes), None, pe, Returns::WhenStarted)
    }

    #[first(get_at_once(context, (to, from, bytes), pe))]
    fn farput_get_nbi(
        context: Handle<Context>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        pe: c_int,
    ) -> Result<()> {
        get(required(&context, "context")?.get(), (to, from, bytes), pe, Returns::WhenStarted)
    }

    #[first(put_at_once(context, (to, from, bytes), Some((signal.addr(), op.known()?, value)), pe))]
    fn farput_put_signal(
        context: Handle<Context>,
        to: *const c_void,
        from: *const c_void,
        bytes: usize,
        signal: *const u64,
        op: Enum<SignalOp>,
        value: u64,
        pe: c_int,
    ) -> Result<()> {
        let host = required(&context, "context")?.get();
        let signal =
            Signal { variable: symmetric(host, signal, 8, "signal")?, op: op.get()?, value };
        put(host, (to, from, bytes), Some(signal), pe, Returns::WhenDone)
    }
);
