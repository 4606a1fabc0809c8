//! The calls of [`OnStream`] that need an element type. Each means what the typed one does.

use farput_core::{
    Atomic, AtomicInteger, AtomicOp, AtomicScalar, Compare, Error, Reduction, Slice, Team, Width,
};

use super::data_type::{DataType, with_number, with_scalar};
use super::host::from_bits;
use crate::{GpuArray, OnStream, Result};

/// As [`OnStream::put_strided`]. Each array comes with its stride, in elements.
pub fn put_strided(
    on: &OnStream<'_>,
    (to, to_stride): (Slice<'_, u8>, usize),
    (from, from_stride): (GpuArray<'_, u8>, usize),
    count: usize,
    data_type: DataType,
    pe: usize,
) -> Result<()> {
    with_scalar!(data_type, T => {
        on.put_strided(to.cast::<T>()?, to_stride, from.cast::<T>()?, from_stride, count, pe)
    })
}

/// As [`OnStream::get_strided`]. Each array comes with its stride, in elements.
pub fn get_strided(
    on: &OnStream<'_>,
    (to, to_stride): (GpuArray<'_, u8>, usize),
    (from, from_stride): (Slice<'_, u8>, usize),
    count: usize,
    data_type: DataType,
    pe: usize,
) -> Result<()> {
    with_scalar!(data_type, T => {
        on.get_strided(to.cast::<T>()?, to_stride, from.cast::<T>()?, from_stride, count, pe)
    })
}

/// As [`OnStream::wait_until_all`].
pub fn wait_until_all(
    on: &OnStream<'_>,
    variables: Slice<'_, u8>,
    data_type: DataType,
    compare: Compare,
    value: u64,
) -> Result<()> {
    with_scalar!(data_type, T => on.wait_until_all(variables.cast::<T>()?, compare, from_bits(value)))
}

/// Does `atomic` to the first word of `word` on `pe`. The old value goes to `old`, which a fetch and
/// a compare-and-swap need.
pub fn atomic(
    on: &OnStream<'_>,
    old: Option<GpuArray<'_, u8>>,
    word: Slice<'_, u8>,
    atomic: Atomic,
    pe: usize,
) -> Result<()> {
    match atomic.width {
        Width::Bits32 => atomic_as::<u32, f32>(on, old, word, atomic, pe),
        Width::Bits64 => atomic_as::<u64, f64>(on, old, word, atomic, pe),
    }
}

/// `W` and `F` are the integer and the float of the atomic's width.
fn atomic_as<W: AtomicInteger, F: AtomicScalar>(
    on: &OnStream<'_>,
    old: Option<GpuArray<'_, u8>>,
    word: Slice<'_, u8>,
    Atomic { op, operand, comparand, .. }: Atomic,
    pe: usize,
) -> Result<()> {
    use AtomicOp::{Add, And, CompareSwap, Fetch, FloatAdd, Or, Swap, Xor};
    let (float, word, value) =
        (word.cast::<F>()?.at(0), word.cast::<W>()?.at(0), from_bits(operand));
    match (op, old) {
        (Swap, None) => on.set(word, value, pe),
        (Add, None) => on.add(word, value, pe),
        (And, None) => on.and(word, value, pe),
        (Or, None) => on.or(word, value, pe),
        (Xor, None) => on.xor(word, value, pe),
        (FloatAdd, None) => on.add(float, from_bits(operand), pe),
        (Fetch | CompareSwap, None) => {
            Err(Error::Invalid { rule: "this atomic needs a place for the old value" })
        }
        (Fetch, Some(old)) => on.fetch(old.cast()?, word, pe),
        (Swap, Some(old)) => on.swap(old.cast()?, word, value, pe),
        (CompareSwap, Some(old)) => {
            on.compare_swap(old.cast()?, word, from_bits(comparand), value, pe)
        }
        (Add, Some(old)) => on.fetch_add(old.cast()?, word, value, pe),
        (And, Some(old)) => on.fetch_and(old.cast()?, word, value, pe),
        (Or, Some(old)) => on.fetch_or(old.cast()?, word, value, pe),
        (Xor, Some(old)) => on.fetch_xor(old.cast()?, word, value, pe),
        (FloatAdd, Some(old)) => on.fetch_add(old.cast()?, float, from_bits(operand), pe),
        _ => Err(Error::Unsupported {
            what: "an atomic minimum or maximum on a stream",
            remedy: "call it from the host",
        }),
    }
}

/// As [`OnStream::reduce`].
pub fn reduce(
    on: &OnStream<'_>,
    team: &Team<'_>,
    to: Slice<'_, u8>,
    from: Slice<'_, u8>,
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => on.reduce(team, to.cast::<T>()?, from.cast::<T>()?, reduction))
}

/// As [`OnStream::reduce_scatter`].
pub fn reduce_scatter(
    on: &OnStream<'_>,
    team: &Team<'_>,
    to: GpuArray<'_, u8>,
    from: Slice<'_, u8>,
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => on.reduce_scatter(team, to.cast::<T>()?, from.cast::<T>()?, reduction))
}
