//! A forked child's own static data.
//!
//! It gets a copy that was taken before the fork: one taken in the child would race the parent.
//! Nothing here allocates, since the fork handler of an allocator may hold its locks.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use farput_os::address_space::{MAPS, for_each_area};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, pread, retry_on_intr};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

use super::super::call::Call;
use super::super::output;
use super::super::piece::{Piece, pointer};
use super::{IS_IN_USE, MOST_PIECES, STATICS, has_one_thread, shared};

thread_local! {
    /// The copies for the child, for the length of a fork. They cannot be in static data themselves.
    static COPIES: Cell<[Option<usize>; MOST_PIECES]> = const { Cell::new([None; MOST_PIECES]) };
}

impl Piece {
    /// The address of a private copy.
    fn copy(&self) -> Result<usize, Errno> {
        let (len, flags) = (self.pages.len(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping disturbs nothing, and is this function's alone.
        let copy = unsafe {
            let start = mm::mmap_anonymous(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                flags,
            )?;
            std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
        };
        let outcome = self.read_into(copy);
        let address = copy.as_ptr().expose_provenance();
        outcome.map(|()| address).inspect_err(|_| discard(address..address + len))
    }

    fn read_into(&self, zeros: &mut [u8]) -> Result<(), Errno> {
        let mut done = 0;
        while let Some(Range { start, end }) = self.used_from(done)? {
            done =
                start + retry_on_intr(|| pread(self.file(), &mut zeros[start..end], start as u64))?;
        }
        Ok(())
    }

    /// Puts the copy in place of the shared pages. What the program has protected stays so, and
    /// what it has mapped over them stays.
    fn install(&self, copy: usize) -> Result<(), Errno> {
        // How much of the copy has been moved or discarded.
        let mut done = 0;
        let mut move_in = |pages: Range<usize>, protection| {
            let (offset, len, place) =
                (pages.start - self.pages.start, pages.len(), pointer(pages.start));
            discard(copy + done..copy + offset);
            done = offset + len;
            // SAFETY: there is one thread, and the copy holds what the pages held at the fork.
            unsafe {
                mm::mremap_fixed(pointer(copy + offset), len, len, MremapFlags::MAYMOVE, place)?;
                mm::mprotect(place, len, protection)
            }
        };
        let mut outcome = Ok(());
        // No other thread could write to this descriptor, whatever its number.
        match retry_on_intr(|| fs::open(MAPS, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())) {
            Ok(maps) => for_each_area(maps, self.pages.clone(), |area| {
                if area.is_shared && area.inode == self.inode {
                    outcome = outcome.and_then(|()| move_in(area.pages, area.protection));
                }
            })?,
            Err(_) => move_in(self.pages.clone(), MprotectFlags::READ | MprotectFlags::WRITE)?,
        }
        discard(copy + done..copy + self.pages.len());
        outcome
    }
}

fn discard(copy: Range<usize>) {
    if !copy.is_empty() {
        // SAFETY: it is part of a mapping from `copy`, which nothing uses.
        let _ = unsafe { mm::munmap(pointer(copy.start), copy.len()) };
    }
}

/// The pieces that this copy of the library has replaced.
fn pieces() -> &'static [Piece] {
    shared().filter(|statics| statics.is_ours).map_or(&[], |statics| &statics.pieces)
}

pub(in crate::shmem) extern "C" fn before_fork() {
    // This comes before the copy, since it uses the C library, and so may write to the pages.
    let has_libc = shared().is_some_and(|statics| statics.has_libc);
    if has_libc && (IS_IN_USE.load(Relaxed) || !has_one_thread()) {
        let cause =
            "the child would corrupt a program that was linked with -static: use -static-libfarput";
        Call::named(c"fork").say(cause);
        // The job cannot be ended in good order, since other fork handlers hold the library's locks.
        output::flush_c();
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(1) };
    }
    COPIES.set(std::array::from_fn(|nth| pieces().get(nth)?.copy().ok()));
    if has_libc {
        // No job needs the pages yet, so the parent can do without sharing them too.
        make_private();
    }
}

pub(in crate::shmem) extern "C" fn in_parent() {
    for (piece, copy) in pieces().iter().zip(COPIES.take()) {
        copy.into_iter().for_each(|copy| discard(copy..copy + piece.pages.len()));
    }
}

/// Replaces the shared pages with the copies, in a process that has one thread.
pub(in crate::shmem) fn make_private() {
    for (piece, copy) in pieces().iter().zip(COPIES.take()) {
        if copy.is_none_or(|copy| piece.install(copy).is_err()) {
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
