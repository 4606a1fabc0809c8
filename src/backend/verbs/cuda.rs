//! What the verbs transport needs to know of an NVIDIA GPU. Not run on hardware.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use farput_backend_ibverbs::{DeviceMemory, Options, Port};
use farput_core::Region;
use farput_gpu::cuda::Cuda;

use crate::HeapKind;
use crate::device::Gpu;

/// Tells the transport where the GPU is, and how to reach its memory. Opening a GPU is slow, so it is
/// left alone where neither matters.
pub(super) fn beside(gpu: &Gpu, heap: HeapKind, mut options: Options) -> Options {
    let has_choice =
        || options.nics.len() != 1 && Port::all().iter().filter(|port| port.active).count() > 1;
    if (heap == HeapKind::Device || has_choice())
        && let Ok(cuda) = gpu.cuda()
    {
        options.gpu_pci_address = cuda.pci_address().ok();
        options.device_memory = Some(Arc::new(Exporter(cuda)));
    }
    options
}

/// It leaves the flush to the read through the NIC: a driver call could wait for the very kernel
/// that asks.
#[derive(Debug)]
struct Exporter(Arc<Cuda>);

impl DeviceMemory for Exporter {
    fn export(&self, region: &Region) -> Option<(OwnedFd, u64)> {
        let exported = self.0.export_to_nic(region.device?, region.len);
        exported.inspect_err(|error| log::info!("trying peer memory, since {error}")).ok()
    }
}
