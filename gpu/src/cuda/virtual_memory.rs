//! CUDA's virtual-memory calls.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use farput_core::{Error, Result};
use rustix::io::{FdFlags, fcntl_setfd};

use super::{Cuda, sys};
use crate::driver::memory::suggest_host_heap;
use crate::driver::release::allocating;
use crate::driver::{Driver, returned};
use crate::{GRANULE, VirtualMemory};

impl Cuda {
    /// Whether the GPU can map memory in multiples of [`GRANULE`], and share it by descriptor.
    pub(super) fn has_virtual_memory(&self) -> bool {
        // SAFETY: the pointers are valid.
        let ask = |len| unsafe { sys::cuMemGetAllocationGranularity(len, &self.properties(), 0) };
        self.driver.has(sys::DEVICE_VIRTUAL_MEMORY_SUPPORTED)
            && self.driver.has(sys::DEVICE_FILE_DESCRIPTOR_SUPPORTED)
            && self.with(|_| returned(ask)).is_ok_and(|len| GRANULE.is_multiple_of(len))
    }

    fn location(&self) -> sys::Location {
        sys::Location { kind: sys::LOCATION_DEVICE, id: self.driver.device }
    }

    fn properties(&self) -> sys::AllocationProperties {
        sys::AllocationProperties {
            kind: sys::ALLOCATION_PINNED,
            handle_types: sys::HANDLE_FILE_DESCRIPTOR,
            location: self.location(),
            windows_only: 0,
            flags: [0; 8],
        }
    }
}

/// A handle to physical memory, which lasts until the handle, its mappings and its files are gone.
struct Physical(u64);

impl Physical {
    fn export(&self) -> Result<OwnedFd> {
        farput_os::descriptor::make_room(1)?;
        let (kind, _standard) =
            (sys::HANDLE_FILE_DESCRIPTOR, farput_os::descriptor::hold_standard());
        // SAFETY: the handle is live, and the driver writes a new descriptor that is then ours.
        let file = unsafe {
            let file = returned(|file| sys::cuMemExportToShareableHandle(file, self.0, kind, 0))?;
            OwnedFd::from_raw_fd(file)
        };
        // A program that this process starts must not keep the memory alive.
        fcntl_setfd(&file, FdFlags::CLOEXEC).map_err(|e| Error::os("fcntl", e.raw_os_error()))?;
        Ok(file)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        let _ = unsafe { sys::cuMemRelease(self.0) };
    }
}

// SAFETY: each method is the driver's call of that meaning, and new memory is cleared here.
unsafe impl VirtualMemory for Cuda {
    fn total(&self) -> Result<usize> {
        self.with(|driver| driver.memory()).map(|(_, total)| total)
    }

    fn reserve(&self, len: usize) -> Result<u64> {
        // SAFETY: the pointer is valid.
        let reserve = |start| unsafe { sys::cuMemAddressReserve(start, len, GRANULE, 0, 0) };
        self.with(|_| returned(reserve))
    }

    unsafe fn unreserve(&self, start: u64, len: usize) {
        // SAFETY: the caller's promise is passed on.
        let _ = self.with(|_| unsafe { sys::cuMemAddressFree(start, len) });
    }

    unsafe fn create(&self, address: u64, len: usize) -> Result<OwnedFd> {
        // SAFETY: the caller vouches for the range, and only the new memory is cleared or unmapped.
        self.with(|driver| unsafe {
            let create = || returned(|new| sys::cuMemCreate(new, len, &self.properties(), 0));
            let memory = allocating(create).map_err(|error| driver.explain_shortage(error, len));
            let memory = Physical(memory?);
            let file = memory.export()?;
            sys::cuMemMap(address, len, 0, memory.0, 0)?;
            let clear = |()| self.complete(|driver, stream| driver.zero(stream, address, len));
            let cleared = self.allow(address, len).and_then(clear);
            cleared.map(|()| file).inspect_err(|_| self.unmap(address, len))
        })
    }

    unsafe fn import(&self, address: u64, len: usize, file: BorrowedFd<'_>) -> Result<()> {
        let (file, kind) = (file.as_raw_fd() as usize, sys::HANDLE_FILE_DESCRIPTOR);
        // SAFETY: the driver checks the file, and the caller vouches for the range.
        let imported = self.with(|_| unsafe {
            let memory =
                Physical(returned(|new| sys::cuMemImportFromShareableHandle(new, file, kind))?);
            sys::cuMemMap(address, len, 0, memory.0, 0)
        });
        imported.map_err(suggest_host_heap)
    }

    unsafe fn allow(&self, address: u64, len: usize) -> Result<()> {
        let access = sys::Access { location: self.location(), flags: sys::ACCESS_READ_WRITE };
        // SAFETY: the caller vouches for the range.
        self.with(|_| unsafe { sys::cuMemSetAccess(address, len, &access, 1) })
            .map_err(suggest_host_heap)
    }

    fn wait_for_kernels(&self) {
        // SAFETY: it only waits.
        let _ = self.with(|_| unsafe { sys::cuCtxSynchronize() });
    }

    unsafe fn unmap(&self, address: u64, len: usize) {
        // SAFETY: the caller's promise is passed on.
        let _ = self.with(|_| unsafe { sys::cuMemUnmap(address, len) });
    }
}
