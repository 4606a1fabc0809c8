//! The calls of [`HostCommunicator`] that need an element type. Each means what the typed one does.

use bytemuck::{try_cast_slice, try_cast_slice_mut};
use farput_core::{Element, Reduction};

use super::data_type::{DataType, with_number};
use crate::{Error, HostCommunicator, Result};

const NOT_ELEMENTS: Error =
    Error::Invalid { rule: "these bytes are not a whole number of aligned elements" };

/// No bytes may be at any address.
fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    if bytes.is_empty() { Ok(&[]) } else { try_cast_slice(bytes).or(Err(NOT_ELEMENTS)) }
}

fn cast_mut<T: Element>(bytes: &mut [u8]) -> Result<&mut [T]> {
    if bytes.is_empty() { Ok(&mut []) } else { try_cast_slice_mut(bytes).or(Err(NOT_ELEMENTS)) }
}

/// As [`HostCommunicator::all_reduce`].
pub fn all_reduce(
    communicator: &HostCommunicator,
    data: &mut [u8],
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => communicator.all_reduce(cast_mut::<T>(data)?, reduction))
}

/// As [`HostCommunicator::reduce`].
pub fn reduce(
    communicator: &HostCommunicator,
    data: &mut [u8],
    data_type: DataType,
    reduction: Reduction,
    root: usize,
) -> Result<()> {
    with_number!(data_type, T => communicator.reduce(cast_mut::<T>(data)?, reduction, root))
}

/// As [`HostCommunicator::reduce_scatter`].
pub fn reduce_scatter(
    communicator: &HostCommunicator,
    to: &mut [u8],
    from: &[&[u8]],
    data_type: DataType,
    reduction: Reduction,
) -> Result<()> {
    with_number!(data_type, T => {
        let from = from.iter().map(|block| cast::<T>(block)).collect::<Result<Vec<_>>>()?;
        communicator.reduce_scatter(cast_mut::<T>(to)?, &from, reduction)
    })
}
