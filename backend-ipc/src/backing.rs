//! The file behind a region, and which parts of it are backed by memory.

use std::ops::Range;
use std::os::fd::OwnedFd;

use farput_core::{Error, Result};
use farput_os::descriptor;
use farput_os::thread::with_signals_blocked;
use rangemap::RangeSet;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::{available, os};

/// Memory is committed in steps of this share of the room that is left. So PEs which together ask
/// for too much each find out before the kernel kills one.
const SHARE: u64 = 256;
const SMALLEST_STEP: u64 = 64 << 10;
const LARGEST_STEP: u64 = 64 << 20;

/// The most that later calls may commit before the room is measured again.
const LARGEST_CREDIT: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Backing {
    pub(crate) file: OwnedFd,
    len: usize,
    committed: RangeSet<usize>,
}

/// How many more bytes may be committed before the room is measured again.
#[derive(Debug, Default)]
pub(crate) struct Credit(usize);

/// `Ok` unless `ulimit -f` forbids `len` bytes of shared memory. The kernel would end the process
/// for asking.
pub fn check_file_size(len: usize) -> Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < len as u64 => Err(Error::Limit {
            what: "KiB in one file (shared memory counts as a file)",
            need: len.div_ceil(1024) as u64,
            limit: limit / 1024,
            remedy: "raise `ulimit -f`, or lower FARPUT_HEAP_SIZE if this is the heap",
        }),
        _ => Ok(()),
    }
}

impl Backing {
    /// A file of `len` bytes, which nobody can shrink. It has no memory yet.
    pub(crate) fn new(len: usize) -> Result<Self> {
        check_file_size(len)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file =
            descriptor::open(|| fs::memfd_create("farput", flags)).map_err(os("memfd_create"))?;
        retry_on_intr(|| fs::ftruncate(&file, len as u64)).map_err(os("sizing shared memory"))?;
        retry_on_intr(|| fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL))
            .map_err(os("sealing shared memory"))?;
        Ok(Self { file, len, committed: RangeSet::new() })
    }

    pub(crate) fn is_committed(&self, bytes: &Range<usize>) -> bool {
        bytes.is_empty() || self.committed.gaps(bytes).next().is_none()
    }

    /// Backs the pages of `bytes` with memory, and leaves room for `promised` other bytes. After an
    /// error, some of the pages may be backed.
    pub(crate) fn commit(
        &mut self,
        bytes: Range<usize>,
        credit: &mut Credit,
        promised: u64,
    ) -> Result<()> {
        let page = page_size();
        let pages = bytes.start - bytes.start % page..bytes.end.next_multiple_of(page);
        let gaps: Vec<_> = self.committed.gaps(&pages).collect();
        let mut need: usize = gaps.iter().map(Range::len).sum();
        for mut gap in gaps {
            while !gap.is_empty() {
                if credit.0 < gap.len() {
                    credit.0 = self.next_step(need, promised)?;
                }
                let step = gap.start..gap.start + gap.len().min(credit.0);
                self.allocate(&step)?;
                credit.0 = (credit.0 - step.len()).min(LARGEST_CREDIT);
                (gap.start, need) = (step.end, need - step.len());
                self.committed.insert(step);
            }
        }
        Ok(())
    }

    /// How much may be committed at once, if there is room for `need` more bytes in all.
    fn next_step(&self, need: usize, promised: u64) -> Result<usize> {
        // Pages that a NIC has pinned have memory without having been committed.
        let need = need.min(self.len.saturating_sub(self.held()));
        let room = available::room_for(need as u64 + promised)?;
        let step = (room / SHARE).clamp(SMALLEST_STEP, LARGEST_STEP) as usize;
        Ok(step.next_multiple_of(page_size()))
    }

    fn allocate(&self, pages: &Range<usize>) -> Result<()> {
        let (start, len) = (pages.start as u64, pages.len() as u64);
        let allocate = || fs::fallocate(&self.file, FallocateFlags::empty(), start, len);
        // A signal makes the kernel undo the whole call, so under a profiler's timer it would never
        // complete.
        with_signals_blocked(|| retry_on_intr(allocate)).map_err(os("committing shared memory"))
    }

    /// How many of its bytes have memory, or 0 if the system does not say.
    pub(crate) fn held(&self) -> usize {
        retry_on_intr(|| fs::fstat(&self.file)).map_or(0, |facts| facts.st_blocks as usize * 512)
    }

    /// The first part of `bytes` that has been touched. All before it reads as zeros. Where the
    /// system does not say, all counts as touched.
    pub(crate) fn first_touched(&self, bytes: Range<usize>) -> Option<Range<usize>> {
        let seek = |to| retry_on_intr(|| fs::seek(&self.file, to)).map(|at| at as usize);
        let start = match seek(SeekFrom::Data(bytes.start as u64)) {
            Err(Errno::NXIO) => bytes.end,
            found => found.unwrap_or(bytes.start),
        };
        let end = || seek(SeekFrom::Hole(start as u64)).unwrap_or(bytes.end).min(bytes.end);
        (start < bytes.end).then(|| start..end().max(start + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_backs_whole_pages_and_touches_none() {
        let (page, mut credit) = (page_size(), Credit::default());
        let mut backing = Backing::new(100 * page).unwrap();
        backing.commit(page + 1..3 * page - 1, &mut credit, 0).unwrap();
        backing.commit(10 * page..20 * page, &mut credit, 0).unwrap();
        assert_eq!(backing.held(), 12 * page);
        rustix::io::pwrite(&backing.file, b"kept", 30 * page as u64).unwrap();
        backing.commit(2 * page..50 * page, &mut credit, 0).unwrap();
        assert_eq!(backing.held(), 49 * page);
        assert_eq!(backing.first_touched(0..100 * page), Some(30 * page..31 * page));
        assert_eq!(backing.first_touched(31 * page..100 * page), None);
    }
}
