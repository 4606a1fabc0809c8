//! Replacing private pages with a shared file that has the same contents and protections.
//!
//! Only system calls and volatile reads touch the pages, since a sanitiser's `memcpy` would object
//! to the gaps between variables.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use farput_os::address_space::Area;
use farput_os::descriptor::open_file;
use rustix::io::{Errno, pwrite, retry_on_intr};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

use super::super::piece::{Piece, pointer};

/// How many entries of the page map are read at once.
const BATCH: usize = 2048;

/// Finds out what the pages hold, without touching those that the program has not.
pub(super) struct Reader {
    /// It has a word for each page. Without it, every page counts as touched.
    page_map: Option<File>,
    /// The executable and its inode, which has the contents of untouched pages with initial values.
    executable: Option<(File, u64)>,
    page: Vec<u64>,
}

/// Whether the page of this entry of the page map is in memory or in swap.
fn is_touched(entry: u64) -> bool {
    entry >> 62 != 0
}

fn read_entries(page_map: &File, first: usize, entries: &mut [u64]) -> bool {
    let place = first / page_size() * size_of::<u64>();
    page_map.read_exact_at(bytemuck::cast_slice_mut(entries), place as u64).is_ok()
}

impl Reader {
    pub(super) fn new() -> Self {
        // An emulator may show a map that is not this program's, so it is tried on the stack.
        let is_true = |page_map: &File| {
            let mut entry = [0];
            read_entries(page_map, entry.as_ptr().addr(), &mut entry) && is_touched(entry[0])
        };
        let with_inode = |file: File| file.metadata().ok().map(|facts| (file, facts.ino()));
        Self {
            page_map: open_file("/proc/thread-self/pagemap").ok().filter(is_true),
            executable: open_file("/proc/thread-self/exe").ok().and_then(with_inode),
            page: vec![0; page_size() / 8],
        }
    }

    /// Replaces `area`, which lies in `piece`. Pages of zeros are left out of the file, so a large
    /// array costs nothing until it is used.
    ///
    /// # Safety
    ///
    /// No other thread or signal handler runs meanwhile. This one does not allocate, since an
    /// allocator may keep its state in those very pages.
    pub(super) unsafe fn replace(&mut self, piece: &Piece, area: &Area<'_>) -> Result<(), Errno> {
        let (start, len, size) = (pointer(area.pages.start), area.pages.len(), page_size());
        if !area.protection.contains(MprotectFlags::READ) {
            // SAFETY: the new mapping gets the old protection, before the program runs again.
            unsafe { mm::mprotect(start, len, MprotectFlags::READ) }?;
        }
        for first in area.pages.clone().step_by(BATCH * size) {
            let batch = first..area.pages.end.min(first + BATCH * size);
            let entries = &mut [0; BATCH][..batch.len() / size];
            if !self.page_map.as_ref().is_some_and(|map| read_entries(map, first, entries)) {
                entries.fill(u64::MAX);
            }
            for (page, entry) in batch.step_by(size).zip(entries) {
                if is_touched(*entry) {
                    copy(piece, page, page..page + size)?;
                } else if area.inode != 0 {
                    copy(piece, page, self.initial_value(area, page))?;
                }
            }
        }
        let protection = ProtFlags::from_bits_retain(area.protection.bits());
        let place = (area.pages.start - piece.pages.start) as u64;
        // SAFETY: the new pages hold what the old ones did, and nothing has written since.
        unsafe {
            mm::mmap(
                start,
                len,
                protection,
                MapFlags::SHARED | MapFlags::FIXED,
                piece.file(),
                place,
            )
        }
        .map(drop)
    }

    /// Where the contents of an untouched page of a mapped file can be read.
    fn initial_value(&mut self, area: &Area<'_>, page: usize) -> Range<usize> {
        let place = area.offset + (page - area.pages.start) as u64;
        let start = match &self.executable {
            Some((file, inode))
                if *inode == area.inode
                    && file
                        .read_exact_at(bytemuck::cast_slice_mut(&mut self.page), place)
                        .is_ok() =>
            {
                self.page.as_ptr().expose_provenance()
            }
            _ => page,
        };
        start..start + page_size()
    }
}

/// Writes the `contents` of `page` to the piece's file, unless they are all zeros.
fn copy(piece: &Piece, page: usize, contents: Range<usize>) -> Result<(), Errno> {
    let start = pointer(contents.start).cast::<u64>();
    // SAFETY: the contents are mapped, readable and aligned.
    if (0..contents.len() / 8).all(|nth| unsafe { start.add(nth).read_volatile() } == 0) {
        return Ok(());
    }
    // SAFETY: as above; only the kernel reads through the slice.
    let bytes = unsafe { std::slice::from_raw_parts(start.cast(), contents.len()) };
    let written = retry_on_intr(|| pwrite(piece.file(), bytes, (page - piece.pages.start) as u64))?;
    if written == bytes.len() { Ok(()) } else { Err(Errno::NOSPC) }
}
