//! Offering device memory to a NIC. Not run on hardware.

use std::os::fd::{FromRawFd, OwnedFd};

use farput_core::{Error, Result};

use super::{Cuda, sys};
use crate::driver::returned;

/// A multiple of every host's page size, and the unit in which the GPU's memory is mapped for others.
const GPU_PAGE: u64 = 64 << 10;

impl Cuda {
    /// Prepares `len` bytes of an allocation for a NIC, and returns a dma-buf that holds them and
    /// their offset in it. If there is none, the NIC may still reach them as peer memory.
    pub fn export_to_nic(&self, address: u64, len: usize) -> Result<(OwnedFd, u64)> {
        // Makes the driver's copies synchronous, so that the NIC never overtakes one.
        // SAFETY: this attribute is a 32-bit flag.
        self.with(|_| unsafe {
            sys::cuPointerSetAttribute(&1, sys::POINTER_SYNC_MEMOPS, address)
        })?;
        if !self.driver.has(sys::DEVICE_DMA_BUF_SUPPORTED) {
            let remedy = "use NVIDIA's open kernel modules";
            return Err(Error::Unsupported { what: "dma-buf on this GPU", remedy });
        }
        let first = address - address % GPU_PAGE;
        let span = ((address + len as u64).next_multiple_of(GPU_PAGE) - first) as usize;
        let (kind, _standard) = (sys::RANGE_HANDLE_DMA_BUF, farput_os::descriptor::hold_standard());
        // SAFETY: the driver checks the range, and writes a new descriptor that is then ours.
        self.with(|_| unsafe {
            let file =
                returned(|file| sys::cuMemGetHandleForAddressRange(file, first, span, kind, 0))?;
            Ok((OwnedFd::from_raw_fd(file), address - first))
        })
    }
}
