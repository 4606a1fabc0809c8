//! A range of this process's address space.

use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use farput_core::Result;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::os;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Whole pages that are unmapped when it is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    reserved: NonNull<[u8]>,
    pub(crate) start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns address space; nothing here reads or writes through it.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file` at a multiple of `align`.
    pub(crate) fn shared(file: impl AsFd, len: usize, align: usize) -> Result<Self> {
        let room = len.saturating_add(align);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let first =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), UNBACKED) };
        let first = NonNull::new(first.map_err(os("reserving address space"))?.cast::<u8>())
            .expect("mmap does not return null");
        // SAFETY: the padding is less than `align`, which `room` allows for.
        let start =
            unsafe { first.add(first.addr().get().next_multiple_of(align) - first.addr().get()) };
        let mapping = Self { reserved: NonNull::slice_from_raw_parts(first, room), start, len };
        // SAFETY: the range was reserved just above.
        unsafe { map_over(start, len, file) }?;
        Ok(mapping)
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
        let _ = unsafe { mm::munmap(self.reserved.as_ptr().cast(), self.reserved.len()) };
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
