//! The executable's global and static variables as symmetric memory.
//!
//! Their pages are replaced, once and for good, by a shared file with the same contents. A forked
//! child gets a copy that was taken before the fork: one taken in the child would race the parent.
//! Only system calls and volatile reads touch the pages, since a sanitiser's `memcpy` would object
//! to the gaps between variables.

use std::alloc::Layout;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use farput::farput_core::{Allocator, Region};
use farput::{Bootstrap, Context, CoreError};
use farput_backend_ipc::SharedMemory;
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, pread, pwrite, retry_on_intr};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use super::call::Call;
use super::library::Area;

/// An executable has one writable segment, or two in the large code models.
const MOST_PIECES: usize = 4;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static STATICS: AtomicPtr<Statics> = AtomicPtr::new(ptr::null_mut());
static IS_LINKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The copies for the child, for the length of a fork. They cannot be in static data themselves.
    static COPIES: Cell<[Option<usize>; MOST_PIECES]> = const { Cell::new([None; MOST_PIECES]) };
}

pub(super) struct Statics {
    pieces: Vec<Piece>,
    /// Whether the C library's own variables are among them. It changes those in a forked child
    /// before any handler runs.
    has_libc: bool,
}

struct Piece {
    pages: Range<usize>,
    /// The file, and a second view of it for the transports.
    region: Region,
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// The addresses and flags of the executable's program headers of this kind.
fn segments(kind: u32) -> Vec<(Range<usize>, u32)> {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `out` is the option below.
        unsafe { *out.cast() = Some(*info) };
        1
    }
    let mut executable: Option<libc::dl_phdr_info> = None;
    // SAFETY: the first object is the executable, whose headers stay mapped.
    let (base, headers) = unsafe {
        libc::dl_iterate_phdr(Some(first), (&raw mut executable).cast());
        let info = executable.expect("a process has an executable");
        (info.dlpi_addr, std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()))
    };
    let of_kind = headers.iter().filter(|header| header.p_type == kind);
    of_kind
        .map(|header| {
            let start = (base + header.p_vaddr) as usize;
            (start..start + header.p_memsz as usize, header.p_flags)
        })
        .collect()
}

/// The executable's addresses that nothing writes to once it is loaded.
pub(super) fn constants() -> Vec<Range<usize>> {
    let loaded = segments(libc::PT_LOAD).into_iter();
    let fixed = loaded.filter(|(_, flags)| flags & libc::PF_W == 0);
    fixed.chain(segments(libc::PT_GNU_RELRO)).map(|(range, _)| range).collect()
}

/// The executable's pages that stay writable after relocation.
fn writable_pages() -> Vec<Range<usize>> {
    let sealed = segments(libc::PT_GNU_RELRO);
    let loaded = segments(libc::PT_LOAD).into_iter();
    let writable = loaded.filter(|(_, flags)| *flags == libc::PF_R | libc::PF_W);
    writable
        .filter_map(|(Range { start, end }, _)| {
            let seal = sealed.iter().find(|(seal, _)| seal.start < end && start < seal.end);
            let start = seal.map_or(start, |(seal, _)| seal.end);
            (start < end).then(|| start - start % page_size()..end.next_multiple_of(page_size()))
        })
        .take(MOST_PIECES)
        .collect()
}

/// Call it as the library is loaded. One that `dlopen` loads is not yet among the program's symbols
/// then, even with `RTLD_GLOBAL`.
pub(super) fn note_linkage() {
    // SAFETY: both only look up. The handle of the program itself needs no closing.
    let is_linked = unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        !program.is_null() && !libc::dlsym(program, c"pshmem_init".as_ptr()).is_null()
    };
    IS_LINKED.store(is_linked, Release);
}

/// A write by another thread while the pages are replaced would be lost. A program that links the
/// library has been told so, but an interpreter that loads it with `dlopen` has not.
fn may_replace(pages: &[Range<usize>]) -> bool {
    let is_within = pages.iter().any(|pages| pages.contains(&(&raw const STATICS).addr()));
    is_within || IS_LINKED.load(Acquire) || has_one_thread()
}

pub(super) fn has_one_thread() -> bool {
    std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1)
}

fn shared() -> Option<&'static Statics> {
    // SAFETY: it is null or leaked.
    unsafe { STATICS.load(Acquire).as_ref() }
}

/// Makes the pages shareable, unless they are already or must be left alone.
pub(super) fn share() -> Result<Option<&'static Statics>, CoreError> {
    let pages = writable_pages();
    if shared().is_none() && may_replace(&pages) {
        let memory = Box::leak(Box::new(SharedMemory::new()));
        let pieces = pages.into_iter().map(|pages| {
            let layout = Layout::from_size_align(pages.len(), page_size()).expect("they exist");
            Ok(Piece { region: memory.allocate(layout)?, pages })
        });
        let pieces = pieces.collect::<Result<_, CoreError>>()?;
        let has_libc = segments(libc::PT_INTERP).is_empty();
        let statics = Box::leak(Box::new(Statics { pieces, has_libc }));
        let failed = |errno: Errno| CoreError::os("sharing static data", errno.raw_os_error());
        statics.pieces.iter().try_for_each(Piece::replace).map_err(failed)?;
        STATICS.store(statics, Release);
    }
    Ok(shared())
}

/// Adds the pieces to the job, if all its PEs have them alike. All call it together.
pub(super) fn attach(
    context: &Context<'_>,
    mine: Option<&Statics>,
) -> Result<Vec<Area>, CoreError> {
    let (pieces, world) = (mine.map_or(&[][..], |statics| &statics.pieces), context.team_world());
    let length = |nth| pieces.get(nth).map_or(0, |piece: &Piece| piece.pages.len()).to_le_bytes();
    let lengths: Vec<u8> = (0..MOST_PIECES).flat_map(length).collect();
    let mut all = vec![0; lengths.len() * context.size()];
    context.bootstrap(&world).all_gather(&lengths, &mut all)?;
    let are_alike = all.chunks(lengths.len()).all(|theirs| theirs == lengths);
    let attach = |piece: &Piece| {
        // SAFETY: the region is never released, and Rust code has no reference into this view.
        let attachment = unsafe { context.add_segment(&world, Ok(piece.region)) }?;
        Ok(Area { addresses: piece.pages.clone(), offset: attachment.segment().start })
    };
    pieces.iter().filter(|_| are_alike).map(attach).collect()
}

impl Piece {
    fn file(&self) -> BorrowedFd<'static> {
        // SAFETY: the allocator is leaked, so the descriptor stays open.
        unsafe { BorrowedFd::borrow_raw(self.region.descriptor.expect("shared memory has one")) }
    }

    /// Pages of zeros are left out of the file, so a large array costs nothing until it is used.
    fn replace(&self) -> Result<(), Errno> {
        let size = page_size();
        for page in self.pages.clone().step_by(size) {
            let words = pointer(page).cast::<[u64; 8]>();
            // SAFETY: the page is mapped and readable.
            if (0..size / 64).any(|nth| unsafe { words.add(nth).read_volatile() } != [0; 8]) {
                // SAFETY: as above; only the kernel reads through the slice.
                let bytes = unsafe { std::slice::from_raw_parts(words.cast(), size) };
                let place = (page - self.pages.start) as u64;
                if retry_on_intr(|| pwrite(self.file(), bytes, place))? != size {
                    return Err(Errno::NOSPC);
                }
            }
        }
        let (start, flags) = (pointer(self.pages.start), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the new pages hold what the old ones did, and no other thread writes meanwhile.
        unsafe { mm::mmap(start, self.pages.len(), READ_WRITE, flags, self.file(), 0) }.map(drop)
    }

    /// The address of a private copy.
    fn copy(&self) -> Result<usize, Errno> {
        let (len, flags) = (self.pages.len(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping disturbs nothing, and is this function's alone.
        let copy = unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags)?;
            std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
        };
        let outcome = self.read_into(copy);
        let address = copy.as_ptr().expose_provenance();
        outcome.map(|()| address).inspect_err(|_| self.discard(address))
    }

    fn read_into(&self, zeros: &mut [u8]) -> Result<(), Errno> {
        let mut done = 0;
        loop {
            let start = match seek(self.file(), SeekFrom::Data(done)) {
                Err(Errno::NXIO) => return Ok(()),
                start => start?,
            };
            let run =
                &mut zeros[start as usize..seek(self.file(), SeekFrom::Hole(start))? as usize];
            done = start + retry_on_intr(|| pread(self.file(), &mut *run, start))? as u64;
        }
    }

    fn discard(&self, copy: usize) {
        // SAFETY: it is a mapping from `copy`, which nothing uses.
        let _ = unsafe { mm::munmap(pointer(copy), self.pages.len()) };
    }
}

fn pieces() -> &'static [Piece] {
    shared().map_or(&[], |statics| &statics.pieces)
}

pub(super) extern "C" fn before_fork() {
    if shared().is_some_and(|statics| statics.has_libc) {
        let cause =
            "the child would corrupt a program that was linked with -static: use -static-libfarput";
        Call::named(c"fork").fail(cause);
    }
    COPIES.set(std::array::from_fn(|nth| pieces().get(nth)?.copy().ok()));
}

pub(super) extern "C" fn in_parent() {
    for (piece, copy) in pieces().iter().zip(COPIES.take()) {
        copy.into_iter().for_each(|copy| piece.discard(copy));
    }
}

pub(super) fn in_child() {
    for (piece, copy) in pieces().iter().zip(COPIES.take()) {
        let (place, len) = (pointer(piece.pages.start), piece.pages.len());
        // SAFETY: the child has one thread, and the copy holds what the pages held at the fork.
        let moved = copy.is_some_and(|copy| unsafe {
            mm::mremap_fixed(pointer(copy), len, len, MremapFlags::MAYMOVE, place).is_ok()
        });
        if !moved {
            let text = b"farput: a forked child has no memory for its own copy of static data\n";
            // SAFETY: both are allowed in a forked child. To go on would corrupt the parent.
            unsafe {
                libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
                libc::_exit(1);
            }
        }
    }
    STATICS.store(ptr::null_mut(), Release);
}
