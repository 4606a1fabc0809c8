//! The CPU platform's virtual memory: in-memory files, mapped into an otherwise inaccessible range.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use farput_core::{Error, Result};
use rustix::fs::{self, MemfdFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::{Cpu, DEVICE_RANGES, pointer_to};
use crate::{GRANULE, VirtualMemory, locked};

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

fn os(what: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::os(what, errno.raw_os_error())
}

fn at(address: u64) -> *mut std::ffi::c_void {
    pointer_to(address).as_ptr().cast()
}

// SAFETY: a new file holds zeros, and each call changes only the range that it is given.
unsafe impl VirtualMemory for Cpu {
    fn total(&self) -> Result<usize> {
        // SAFETY: it only reads a number.
        let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
        Ok(usize::try_from(pages).unwrap_or(0) * rustix::param::page_size())
    }

    fn reserve(&self, len: usize) -> Result<u64> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and only the
        // padding around its aligned part is given back.
        unsafe {
            let first = mm::mmap_anonymous(
                std::ptr::null_mut(),
                len + GRANULE,
                ProtFlags::empty(),
                UNBACKED,
            );
            let first = first.map_err(os("reserving addresses"))?.expose_provenance() as u64;
            let start = first.next_multiple_of(GRANULE as u64);
            let before = (start - first) as usize;
            let _ = mm::munmap(at(first), before);
            let _ = mm::munmap(at(start + len as u64), GRANULE - before);
            locked(&DEVICE_RANGES).insert(start, len);
            Ok(start)
        }
    }

    unsafe fn unreserve(&self, start: u64, len: usize) {
        locked(&DEVICE_RANGES).remove(&start);
        // SAFETY: the caller's promise is passed on.
        let _ = unsafe { mm::munmap(at(start), len) };
    }

    unsafe fn create(&self, address: u64, len: usize) -> Result<OwnedFd> {
        let file = farput_os::descriptor::open(|| fs::memfd_create("farput", MemfdFlags::CLOEXEC));
        let file = file.map_err(os("memfd_create"))?;
        fs::ftruncate(&file, len as u64).map_err(os("sizing shared memory"))?;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            self.import(address, len, file.as_fd())?;
            self.allow(address, len).map(|()| file).inspect_err(|_| self.unmap(address, len))
        }
    }

    unsafe fn import(&self, address: u64, len: usize, file: BorrowedFd<'_>) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the caller has reserved the range.
        let mapped = unsafe { mm::mmap(at(address), len, ProtFlags::empty(), flags, file, 0) };
        mapped.map(drop).map_err(os("mapping shared memory"))
    }

    unsafe fn allow(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { mm::mprotect(at(address), len, MprotectFlags::READ | MprotectFlags::WRITE) }
            .map_err(os("mprotect"))
    }

    unsafe fn unmap(&self, address: u64, len: usize) {
        let flags = UNBACKED | MapFlags::FIXED;
        // SAFETY: the caller vouches for the range, which stays reserved.
        let _ = unsafe { mm::mmap_anonymous(at(address), len, ProtFlags::empty(), flags) };
    }
}
