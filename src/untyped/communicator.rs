//! The calls of [`CommunicatorOnStream`] that need an element type. Each means what the typed one does.

use farput_core::Reduction;

use super::data_type::{DataType, with_number};
use crate::{CommunicatorOnStream, GpuArray, Result};

/// As [`CommunicatorOnStream::all_reduce`].
pub fn all_reduce(
    on: &CommunicatorOnStream<'_>,
    to: GpuArray<'_, u8>,
    from: GpuArray<'_, u8>,
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => on.all_reduce(to.cast::<T>()?, from.cast::<T>()?, reduction))
}

/// As [`CommunicatorOnStream::reduce`].
pub fn reduce(
    on: &CommunicatorOnStream<'_>,
    to: GpuArray<'_, u8>,
    from: GpuArray<'_, u8>,
    data_type: DataType,
    reduction: Reduction,
    root: usize,
) -> Result<()> {
    with_number!(data_type, T => on.reduce(to.cast::<T>()?, from.cast::<T>()?, reduction, root))
}

/// As [`CommunicatorOnStream::reduce_scatter`].
pub fn reduce_scatter(
    on: &CommunicatorOnStream<'_>,
    to: GpuArray<'_, u8>,
    from: GpuArray<'_, u8>,
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => on.reduce_scatter(to.cast::<T>()?, from.cast::<T>()?, reduction))
}
