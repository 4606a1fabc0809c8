//! Atomics on words of 4 and 8 bytes.

use std::ffi::c_int;

use farput::{AtomicInteger, AtomicScalar, CoreError};

use super::arguments::{chosen, given, natural, optional};
use super::context::ContextHandle;
use super::error::{Result, Status, call};
use crate::{Handle, Out};

/// `farput_atomic_op`.
#[derive(Clone, Copy)]
pub enum Op {
    Fetch,
    Set,
    Add,
    And,
    Or,
    Xor,
    FloatAdd,
}

impl Op {
    #[inline]
    pub fn chosen(op: c_int) -> Result<Self> {
        use Op::{Add, And, Fetch, FloatAdd, Or, Set, Xor};
        chosen(op, 0, &[Fetch, Set, Add, And, Or, Xor, FloatAdd], "farput_atomic_op")
    }
}

/// `F` is the float that is as large as the word `W`.
#[inline]
fn atomic<W: AtomicInteger, F: AtomicScalar>(
    handle: &ContextHandle,
    address: *const W,
    (op, value): (c_int, W),
    old: Out<W>,
    pe: c_int,
) -> Result<()> {
    use Op::{Add, And, Fetch, FloatAdd, Or, Set, Xor};
    let op = Op::chosen(op)?;
    let (context, on, pe) = (handle.context, handle.variable(address, "on")?, natural(pe, "pe")?);
    let float = || handle.variable(address.cast::<F>(), "on");
    let Some(old) = optional(old, "old")? else {
        return Ok(match op {
            Fetch => Err(CoreError::Invalid { rule: "a fetch needs an `old` that is not NULL" }),
            Set => context.set(on, value, pe),
            Add => context.add(on, value, pe),
            And => context.and(on, value, pe),
            Or => context.or(on, value, pe),
            Xor => context.xor(on, value, pe),
            FloatAdd => context.add(float()?, bytemuck::cast(value), pe),
        }?);
    };
    old.write(match op {
        Fetch => context.fetch(on, pe),
        Set => context.swap(on, value, pe),
        Add => context.fetch_add(on, value, pe),
        And => context.fetch_and(on, value, pe),
        Or => context.fetch_or(on, value, pe),
        Xor => context.fetch_xor(on, value, pe),
        FloatAdd => context.fetch_add(float()?, bytemuck::cast(value), pe).map(bytemuck::cast),
    }?);
    Ok(())
}

macro_rules! atomics {
    ($($word:ty, $float:ty: $atomic:ident, $compare_swap:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $atomic(
            context: Handle<ContextHandle>,
            on: *const $word,
            op: c_int,
            value: $word,
            old: Out<$word>,
            pe: c_int,
        ) -> Status {
            call(stringify!($atomic), || {
                atomic::<$word, $float>(given(context, "context")?, on, (op, value), old, pe)
            })
        }

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(
            context: Handle<ContextHandle>,
            on: *const $word,
            expected: $word,
            value: $word,
            old: Out<$word>,
            pe: c_int,
        ) -> Status {
            call(stringify!($compare_swap), || {
                let (handle, pe) = (given(context, "context")?, natural(pe, "pe")?);
                let on = handle.variable(on, "on")?;
                match optional(old, "old")? {
                    Some(old) => _ = old.write(handle.context.compare_swap(on, expected, value, pe)?),
                    None => handle.context.compare_set(on, expected, value, pe)?,
                }
                Ok(())
            })
        }
    )*};
}

atomics! {
    u32, f32: farput_atomic32, farput_compare_swap32;
    u64, f64: farput_atomic64, farput_compare_swap64;
}
