//! A range of this process's address space.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use farput_core::Result;
use farput_os::address_space;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::os;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Whole pages that are unmapped when it is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    pub(crate) start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns address space; nothing here reads or writes through it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file` at a multiple of `align`. Core dumps leave it out.
    pub(crate) fn shared(file: impl AsFd, len: usize, align: usize) -> Result<Self> {
        let mapping = Self::reserve(len.next_multiple_of(page_size()), align)?;
        // SAFETY: the range was reserved just above, and the advice changes no contents.
        unsafe {
            map_over(mapping.start, mapping.len, file)?;
            let _ = mm::madvise(mapping.start.as_ptr().cast(), mapping.len, Advice::LinuxDontDump);
        }
        Ok(mapping)
    }

    fn reserve(len: usize, align: usize) -> Result<Self> {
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
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap does not return null"), len })
    }

    /// Has core dumps hold the first `len` bytes.
    pub(crate) fn dump(&self, len: usize) {
        let (start, len) = (self.start.as_ptr().cast(), len.min(self.len));
        // SAFETY: the range is this mapping's, and the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDoDump) };
    }

    /// Lets go of the file, but keeps the addresses valid: they lead to fresh private pages.
    pub(crate) fn retire(&self) {
        // SAFETY: the range is this mapping's. If the call fails, the file merely stays mapped.
        let _ = unsafe { blank(self.start, self.len) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and its owner has promised that nobody uses it now.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Replaces pages with the start of `file`.
///
/// # Safety
///
/// The pages are the caller's to replace.
pub(crate) unsafe fn map_over(start: NonNull<u8>, len: usize, file: impl AsFd) -> Result<()> {
    // SAFETY: the caller owns the range.
    unsafe {
        mm::mmap(
            start.as_ptr().cast(),
            len,
            READ_WRITE,
            MapFlags::SHARED | MapFlags::FIXED,
            file,
            0,
        )
    }
    .map(drop)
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
        mm::mmap_anonymous(start.as_ptr().cast(), len, READ_WRITE, UNBACKED | MapFlags::FIXED)
    }
    .map(drop)
    .map_err(os("mapping private memory"))
}
