//! A queue set's registered memory, through which data outside registered memory passes.
//!
//! Every slot of every send queue has a *cell* of its own, so a small operation never waits for
//! another peer. Larger ones are packed into *blocks*, which all peers share.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};

use farput_core::{Error, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::creator::Creator;
use crate::keys::address_of;
use crate::nic::{DEPTH, Keys, Memory, Nic};

pub(super) const CELL: usize = 64;
pub(crate) const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 64;

struct Pages(NonNull<u8>, usize, Creator);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Pages {}

impl Pages {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the system's choice.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
            let pages = Self(NonNull::new_unchecked(start.cast()), len, Creator::here());
            // After a fork, copy-on-write could leave the NIC with the child's pages.
            mm::madvise(start, len, Advice::LinuxDontFork)?;
            Ok(pages)
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.2.is_forked() {
            // SAFETY: the mapping is ours, and the NIC's use of it has ended.
            let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.1) };
        }
    }
}

/// The blocks that one queue pair holds.
#[derive(Debug, Default)]
pub(super) struct BlocksInUse {
    /// The full blocks, oldest first, each with the position of the last request that uses it.
    full: VecDeque<(usize, u64)>,
    newest: Option<(usize, u64)>,
    /// The bytes taken from the newest.
    used: usize,
}

/// The fields drop in this order.
pub(super) struct Staging {
    keys: Keys,
    pages: Pages,
    free: Vec<usize>,
}

impl Staging {
    pub(super) const fn bytes(pes: usize) -> usize {
        BLOCKS * BLOCK + pes * DEPTH * CELL
    }

    pub(super) fn new(nic: &dyn Nic, pes: usize) -> Result<Self> {
        let len = Self::bytes(pes);
        let pages = Pages::new(len).map_err(|errno| Error::os("mmap", errno.raw_os_error()))?;
        let memory = Memory { address: address_of(pages.0), len, dma_buf: None, remote: false };
        // SAFETY: the keys are dropped before the pages.
        let keys = unsafe { nic.register(memory) }?;
        Ok(Self { keys, pages, free: (0..BLOCKS).collect() })
    }

    #[inline]
    pub(super) fn key(&self) -> u32 {
        self.keys.local
    }

    #[inline]
    fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset < self.pages.1);
        // SAFETY: within the mapping, as just checked.
        unsafe { self.pages.0.add(offset) }
    }

    /// The cell of the request at `position` in the queue to `pe`.
    #[inline]
    pub(super) fn cell(&self, pe: usize, position: u64) -> NonNull<u8> {
        self.at(BLOCKS * BLOCK + (pe * DEPTH + position as usize % DEPTH) * CELL)
    }

    /// Room for `len` bytes, up to a block, until the request at `position` has ended.
    #[inline(always)]
    pub(super) fn allocate(
        &mut self,
        blocks: &mut BlocksInUse,
        position: u64,
        len: usize,
    ) -> Option<NonNull<u8>> {
        let block = match blocks.newest {
            Some((block, _)) if blocks.used + len <= BLOCK => block,
            _ => self.next_block(blocks, len)?,
        };
        let room = self.at(block * BLOCK + blocks.used);
        blocks.newest = Some((block, position));
        blocks.used += len.next_multiple_of(CELL);
        Some(room)
    }

    fn next_block(&mut self, blocks: &mut BlocksInUse, len: usize) -> Option<usize> {
        assert!(len <= BLOCK);
        blocks.full.extend(blocks.newest.take());
        blocks.used = 0;
        // A peer may hold no more blocks than are still free, so stalled peers cannot take them all.
        if blocks.full.len() < self.free.len() { self.free.pop() } else { None }
    }

    /// Takes back the blocks that only requests before `position` use.
    #[inline]
    pub(super) fn reclaim(&mut self, blocks: &mut BlocksInUse, position: u64) {
        while let Some(&(block, _)) = blocks.full.front().filter(|(_, last)| *last < position) {
            self.free.push(block);
            blocks.full.pop_front();
        }
        if let Some((block, _)) = blocks.newest.take_if(|(_, last)| *last < position) {
            self.free.push(block);
        }
    }
}
