//! Handing a device heap to other GPU libraries.

use farput_core::{Element, Slice};

use crate::{Job, Result};

impl Job {
    /// Where this PE's GPU reaches `pe`'s part of an array in device memory, or `None` if it has
    /// not mapped that PE. This PE's own part is always mapped.
    ///
    /// It is an ordinary device pointer in the GPU's primary context, which any CUDA or HIP library
    /// can use in place until the array is freed. For host memory, see
    /// [`Device::address`](crate::Device::address).
    pub fn device_address<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<Option<u64>> {
        let (array, context) = (array.into(), self.context());
        context.address(array, pe)?;
        Ok(self.instance.kernel_memory.device_address(array.offset(), pe)?)
    }
}
