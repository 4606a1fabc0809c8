//! A range of this process's address space.
//!
//! Pages are replaced and unmapped through the C library. MPI libraries cache registrations by
//! address, and hook those functions to learn that an address has come to mean other pages.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};

use farput_core::Result;
use farput_os::address_space;
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::os;

const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Whole pages that are unmapped when it is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub(crate) start: NonNull<u8>,
    len: usize,
    pub(crate) was_retired: bool,
}

// SAFETY: it only owns address space; nothing here reads or writes through it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Takes addresses for `len` bytes at a multiple of `align`.
    pub(crate) fn reserve(len: usize, align: usize) -> Result<Self> {
        let len = len.next_multiple_of(page_size());
        let room = len.saturating_add(align - page_size());
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let first =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), UNBACKED) };
        let first = first.map_err(|errno| {
            address_space::check_room(room).err().unwrap_or(os("reserving address space")(errno))
        })?;
        let before = first.addr().next_multiple_of(align) - first.addr();
        let start = first.wrapping_byte_add(before);
        let padding = [(first, before), (start.wrapping_byte_add(len), room - before - len)];
        for (start, len) in padding.into_iter().filter(|(_, len)| *len > 0) {
            // SAFETY: the padding is part of the new mapping, and nothing uses it.
            let _ = unsafe { mm::munmap(start, len) };
        }
        let start = NonNull::new(start.cast()).expect("mmap does not return null");
        Ok(Self { start, len, was_retired: false })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn fits(&self, len: usize, align: usize) -> bool {
        len <= self.len && self.start.addr().get().is_multiple_of(align)
    }

    /// Maps the first `len` bytes of `file` at `offset`, a whole number of pages from its start.
    pub(crate) fn share(&self, offset: usize, file: impl AsFd, len: usize) -> Result<()> {
        // Linux would round this up by itself, but qemu-user does not.
        let len = len.next_multiple_of(page_size());
        assert!(offset + len <= self.len);
        // SAFETY: the range is within this mapping.
        unsafe { map_over(self.start.add(offset), len, file) }
    }

    /// Has core dumps leave out what it holds now.
    pub(crate) fn skip_in_dumps(&self) {
        // SAFETY: the range is this mapping's, and the advice changes no contents.
        let _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontDump) };
    }

    /// Has core dumps hold the first `len` bytes.
    pub(crate) fn dump(&self, len: usize) {
        let (start, len) = (self.start.as_ptr().cast(), len.min(self.len));
        // SAFETY: the range is this mapping's, and the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDoDump) };
    }

    /// Lets go of the file, but keeps the addresses valid: they lead to fresh private pages.
    pub(crate) fn retire(&mut self) {
        self.was_retired = true;
        // SAFETY: the range is this mapping's. If the call fails, the file merely stays mapped.
        let _ = unsafe { blank(self.start, self.len) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and its owner has promised that nobody uses it now.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Replaces pages with the start of `file`.
///
/// # Safety
///
/// The pages are the caller's to replace.
pub(crate) unsafe fn map_over(start: NonNull<u8>, len: usize, file: impl AsFd) -> Result<()> {
    // SAFETY: the caller owns the range.
    unsafe { replace(start, len, libc::MAP_SHARED, file.as_fd().as_raw_fd()) }
        .map_err(os("mapping shared memory"))
}

/// Replaces pages with private ones that hold zeros.
///
/// # Safety
///
/// The pages are the caller's to replace.
pub(crate) unsafe fn blank(start: NonNull<u8>, len: usize) -> Result<()> {
    // SAFETY: the caller owns the range.
    unsafe {
        replace(start, len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1)
    }
    .map_err(os("mapping private memory"))
}

/// # Safety
///
/// The pages are the caller's to replace.
unsafe fn replace(start: NonNull<u8>, len: usize, flags: c_int, file: c_int) -> Result<(), Errno> {
    let (start, access) = (start.as_ptr().cast(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the caller owns the range.
    match unsafe { libc::mmap(start, len, access, flags | libc::MAP_FIXED, file, 0) } {
        libc::MAP_FAILED => {
            Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::NOMEM))
        }
        _ => Ok(()),
    }
}
