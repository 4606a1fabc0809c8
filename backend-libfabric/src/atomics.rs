//! The core's atomics and stores in libfabric's terms.

use std::ffi::c_int;

use farput_core::{AtomicOp, AtomicSet, Width};

use crate::raw::Domain;
use crate::sys::*;

/// A datatype, an operation, and a form: 0, `FI_FETCH_ATOMIC` or `FI_COMPARE_ATOMIC`.
pub(crate) type Encoded = (c_int, c_int, u64);

/// Returns `None` for an operation that libfabric does not have.
#[inline]
pub(crate) fn encode(op: AtomicOp, width: Width, fetches: bool) -> Option<Encoded> {
    let (integer, float) = match width {
        Width::Bits32 => (FI_UINT32, FI_FLOAT),
        Width::Bits64 => (FI_UINT64, FI_DOUBLE),
    };
    let form = if fetches { FI_FETCH_ATOMIC } else { 0 };
    Some(match op {
        AtomicOp::Fetch => (integer, FI_ATOMIC_READ, FI_FETCH_ATOMIC),
        AtomicOp::CompareSwap => (integer, FI_CSWAP, FI_COMPARE_ATOMIC),
        AtomicOp::Swap => (integer, FI_ATOMIC_WRITE, form),
        AtomicOp::Add => (integer, FI_SUM, form),
        AtomicOp::And => (integer, FI_BAND, form),
        AtomicOp::Or => (integer, FI_BOR, form),
        AtomicOp::Xor => (integer, FI_BXOR, form),
        AtomicOp::FloatAdd => (float, FI_SUM, form),
        _ => return None,
    })
}

/// An atomic write of 1, 2, 4 or 8 bytes.
#[inline]
pub(crate) fn encode_store(len: usize, fetches: bool) -> Encoded {
    let form = if fetches { FI_FETCH_ATOMIC } else { 0 };
    ([FI_UINT8, FI_UINT16, FI_UINT32, FI_UINT64][len.ilog2() as usize], FI_ATOMIC_WRITE, form)
}

fn executes(domain: &Domain, (datatype, op, form): Encoded) -> bool {
    domain.has_atomic(datatype, op, form)
}

pub(crate) fn has_atomic_stores(domain: &Domain) -> bool {
    [1, 2, 4, 8].into_iter().all(|len| executes(domain, encode_store(len, false)))
}

/// The atomics of this width that the provider has both with and without a result. Bit `n` stands
/// for `AtomicOp::ALL[n]`.
pub(crate) fn supported(domain: &Domain, width: Width) -> u32 {
    let has = |op, fetches| encode(op, width, fetches).is_some_and(|it| executes(domain, it));
    let bit = |&op: &AtomicOp| u32::from(has(op, false) && has(op, true)) << op as u32;
    AtomicOp::ALL.iter().map(bit).sum()
}

pub(crate) fn to_set(bits: u32) -> AtomicSet {
    let ops = AtomicOp::ALL.iter().filter(|&&op| bits >> op as u32 & 1 == 1);
    ops.fold(AtomicSet::NONE, |set, &op| set.with(op))
}
