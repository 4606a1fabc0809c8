//! One run of the executable's static data, and the shared file that replaces its pages.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use farput::CoreError;
use farput::farput_core::{Allocator, Region};
use farput_backend_ipc::SharedMemory;
use farput_os::{address_space, descriptor};
use rustix::fs::{SeekFrom, fstat, seek};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

/// Owns the files, which are never closed.
static MEMORY: LazyLock<SharedMemory> = LazyLock::new(SharedMemory::new);

/// One writable segment of the executable.
pub(super) struct Piece {
    pub pages: Range<usize>,
    /// The file, and a second view of it for the transports.
    pub region: Region,
    pub inode: u64,
}

/// An area of a piece, without its name.
pub(super) type Pages = address_space::Area<'static>;

pub(super) fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

pub(super) fn failed(errno: Errno) -> CoreError {
    CoreError::os("sharing static data", errno.raw_os_error())
}

impl Piece {
    /// A piece with an empty file.
    pub fn new(pages: Range<usize>) -> Result<Self, CoreError> {
        let layout = Layout::from_size_align(pages.len(), page_size()).expect("they exist");
        let piece = Self { region: MEMORY.allocate(layout)?, pages, inode: 0 };
        Ok(Self { inode: retry_on_intr(|| fstat(piece.file())).map_err(failed)?.st_ino, ..piece })
    }

    /// A piece that another copy of the library in this process has replaced, if one has.
    pub fn of_other_copy(pages: Range<usize>, areas: &[Pages]) -> Option<Self> {
        let inode = areas.first()?.inode;
        let _held = descriptor::hold_standard();
        let file = std::fs::read_dir("/proc/thread-self/fd").ok()?.flatten().find(|file| {
            std::fs::read_link(file.path())
                .is_ok_and(|to| to.as_os_str() == "/memfd:farput (deleted)")
                && std::fs::metadata(file.path())
                    .is_ok_and(|facts| facts.ino() == inode && facts.len() == pages.len() as u64)
        })?;
        let number = file.file_name().to_str()?.parse().ok()?;
        let (len, protection) = (pages.len(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: that copy never closes the descriptor, and a new mapping disturbs nothing.
        let view = unsafe {
            let file = BorrowedFd::borrow_raw(number);
            let view =
                mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0).ok()?;
            let _ = mm::madvise(view, len, Advice::LinuxDontDump);
            view
        };
        let mut region = Region::on_host(NonNull::new(view.cast())?, len);
        region.descriptor = Some(number);
        Some(Self { pages, region, inode })
    }

    pub fn file(&self) -> BorrowedFd<'static> {
        // SAFETY: the region is never released, so the descriptor stays open.
        unsafe { BorrowedFd::borrow_raw(self.region.descriptor.expect("shared memory has one")) }
    }

    /// The first run of used bytes in the file at `offset` or after it.
    pub fn used_from(&self, offset: usize) -> Result<Option<Range<usize>>, Errno> {
        let find = |place| retry_on_intr(|| seek(self.file(), place));
        match find(SeekFrom::Data(offset as u64)) {
            Err(Errno::NXIO) => Ok(None),
            start => Ok(Some(start? as usize..find(SeekFrom::Hole(start?))? as usize)),
        }
    }
}
