//! The library's own memory, which is `malloc`'s unless the program runs under ThreadSanitizer.
//!
//! The library is not instrumented, so the sanitiser cannot see its locks, and would report races on
//! memory that its threads share. Under the sanitiser, all that memory therefore comes from one
//! address range, which is exempt from reports.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;
use std::sync::Mutex;

use farput_os::sanitizer::ThreadSanitizer;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::locked;

/// The size of the range. Only what is used takes memory.
const RANGE: usize = 16 << 30;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

static ARENA: Mutex<Arena> = Mutex::new(Arena { unused: None, freed: [0; usize::BITS as usize] });

struct Allocator;

/// Hands out blocks of that range. A block's size is a power of two, and it is aligned to its size.
struct Arena {
    /// The start and the end of the addresses that have never been given out.
    unused: Option<(usize, usize)>,
    /// For each size, the address of a freed block, which holds that of the next. 0 ends the list.
    freed: [usize; usize::BITS as usize],
}

fn block_size(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(size_of::<usize>()).next_power_of_two()
}

impl Arena {
    #[cold]
    fn take(&mut self, size: usize, sanitizer: &ThreadSanitizer) -> Option<usize> {
        let first = &mut self.freed[size.ilog2() as usize];
        if *first != 0 {
            // SAFETY: the block is free, and `give_back` wrote this word.
            let next = unsafe { *ptr::with_exposed_provenance(*first) };
            return Some(std::mem::replace(first, next));
        }
        if self.unused.is_none() {
            let (access, flags) =
                (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
            // SAFETY: a new mapping disturbs nothing.
            let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), RANGE, access, flags) };
            let start = start.ok()?.expose_provenance();
            sanitizer.exempt(start, RANGE);
            self.unused = Some((start, start + RANGE));
        }
        let (next, end) = self.unused.as_mut()?;
        let block = next.next_multiple_of(size);
        *next = block.checked_add(size).filter(|after| after <= end)?;
        Some(block)
    }

    /// # Safety
    ///
    /// `block` came from `take` with this size, and is no longer used.
    #[cold]
    unsafe fn give_back(&mut self, block: *mut u8, size: usize) {
        let first = &mut self.freed[size.ilog2() as usize];
        // SAFETY: the caller's promise. Every block is large and aligned enough for a word.
        unsafe { *block.cast() = std::mem::replace(first, block.expose_provenance()) };
    }
}

// SAFETY: whether there is a sanitiser never changes, so each block returns to where it came from.
// The arena's blocks are disjoint, and as large and as aligned as was asked.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match ThreadSanitizer::get() {
            // SAFETY: the caller's promise is passed on.
            None => unsafe { System.alloc(layout) },
            Some(sanitizer) => {
                let block = locked(&ARENA).take(block_size(layout), sanitizer);
                block.map_or(ptr::null_mut(), ptr::with_exposed_provenance_mut)
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match ThreadSanitizer::get() {
                None => System.dealloc(block, layout),
                Some(_) => locked(&ARENA).give_back(block, block_size(layout)),
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on, and the new block has that size.
        unsafe {
            if ThreadSanitizer::get().is_none() {
                return System.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise is passed on. Both blocks have the bytes that are copied.
        unsafe {
            if ThreadSanitizer::get().is_none() {
                return System.realloc(old, layout, size);
            }
            let block = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !block.is_null() {
                block.copy_from_nonoverlapping(old, layout.size().min(size));
                self.dealloc(old, layout);
            }
            block
        }
    }
}
