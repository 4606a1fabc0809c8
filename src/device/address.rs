//! Handing a device heap to other GPU libraries.

use farput_core::{Element, Slice};

use crate::{CoreError, Job, Result};

impl Job {
    /// Where this PE's GPU reaches `pe`'s part of an array on a device heap, or `None` if it has
    /// not mapped that PE. This PE's own part is always mapped.
    ///
    /// It is an ordinary device pointer in the GPU's primary context, which any CUDA or HIP library
    /// can use in place until the array is freed. For a host heap, see
    /// [`Device::address`](crate::Device::address).
    pub fn device_address<'s, T: Element>(
        &self,
        array: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> Result<Option<u64>> {
        let (array, context) = (array.into(), self.context());
        context.address(array, pe)?;
        let heap = context.world().heap();
        let on_heap = heap.windows().contains(&farput_core::Segment::window_of(array.offset()));
        let own = heap.region.device.filter(|_| on_heap && heap.region.host.is_none());
        let own = own.ok_or(CoreError::Unsupported {
            what: "a device address outside a device heap",
            remedy: "set FARPUT_HEAP=device, or for a host heap use Device::address",
        })?;
        let mapped = || Some(self.instance.device_heap.addresses()?[pe]);
        let start = if pe == context.pe() { Some(own) } else { mapped().filter(|&at| at != 0) };
        Ok(start.map(|start| start + (array.offset() - heap.start)))
    }
}
