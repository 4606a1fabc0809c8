//! Offering device memory to a NIC. Not run on hardware.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{CUdevice_attribute, CUmemRangeHandleType, CUpointer_attribute};
use farput_core::{Error, Result};

use super::{Cuda, driver};
use crate::vendor::returned;

/// A multiple of every host's page size, and the unit in which the GPU's memory is mapped for others.
const GPU_PAGE: u64 = 64 << 10;

impl Cuda {
    /// Prepares `len` bytes of an allocation for a NIC, and returns a dma-buf that holds them and
    /// their offset in it. If there is none, the NIC may still reach them as peer memory.
    pub fn export_to_nic(&self, address: u64, len: usize) -> Result<(OwnedFd, u64)> {
        let (_current, on) = (self.enter()?, 1_u32);
        // The driver's copies then end before they return, so the NIC never overtakes one.
        let synchronous = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: a context is current, and this attribute is a 32-bit flag.
        unsafe { driver!(cuPointerSetAttribute((&raw const on).cast(), synchronous, address)) }?;
        // A driver that lacks the call below lacks this attribute too.
        if self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)? == 0 {
            let remedy = "use NVIDIA's open kernel modules";
            return Err(Error::Unsupported { what: "dma-buf on this GPU", remedy });
        }
        let first = address - address % GPU_PAGE;
        let span = (address + len as u64).next_multiple_of(GPU_PAGE) - first;
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the driver checks the range, and writes a new descriptor that is then ours.
        unsafe {
            let file = returned(|file: *mut c_int| {
                driver!(cuMemGetHandleForAddressRange(file.cast(), first, span as usize, kind, 0))
            })?;
            Ok((OwnedFd::from_raw_fd(file), address - first))
        }
    }
}
