//! A device's rings and tables, shared by the threads that serve them.

use std::sync::Arc;

use farput_core::queue::Format;
use farput_gpu::{DeviceContext, DeviceContextOptions, KernelSegment, Platform};

use super::kernel_memory::SegmentTable;
use crate::Result;
use crate::instance::Instance;
use crate::owned::{Owned, borrower};

pub(crate) type OwnedDeviceContext<F> = Owned<DeviceContext<'static, F>, Instance>;

borrower!(DeviceContext<'static, F> => DeviceContext<'a, F>, for any F);

/// Allocates rings in the format `F`, as the instance's settings describe them.
pub(super) fn open<F: Format + 'static>(
    instance: &Arc<Instance>,
    platform: &Arc<dyn Platform>,
) -> Result<OwnedDeviceContext<F>> {
    let (settings, mut options) = (&instance.settings, DeviceContextOptions::default());
    options.rings = settings.proxy_threads;
    options.ring_size = settings.ring_size;
    options.rings_on_device = settings.ring_memory == crate::HeapKind::Device;
    options.timeout = settings.timeout;
    let heap = instance.kernel_memory.main_heap(platform, settings.direct)?;
    Owned::new(instance.clone(), |instance| {
        DeviceContext::new(instance.world(), platform, heap, &options)
    })
}

impl<F: Format + 'static> SegmentTable for OwnedDeviceContext<F> {
    fn set(&self, segment: &KernelSegment) -> farput_core::Result<()> {
        self.get().set_segment(segment)
    }

    fn remove(&self, offset: u64) -> farput_core::Result<()> {
        self.get().remove_segment(offset)
    }

    fn acknowledge(&self) {
        self.get().pass_on_acknowledgements();
    }
}
