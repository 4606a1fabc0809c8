//! The file behind a region, and which parts of it are backed by memory.

use std::ops::Range;
use std::os::fd::OwnedFd;

use farput_core::{Error, Result};
use farput_os::descriptor;
use farput_os::thread::with_signals_blocked;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::retry_on_intr;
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
    /// Whole pages, in rising order, with a gap between any two ranges.
    committed: Vec<Range<usize>>,
}

/// How many more bytes may be committed before the room is measured again.
#[derive(Debug, Default)]
pub(crate) struct Credit(usize);

/// `Ok` unless `ulimit -f` forbids `len` bytes of shared memory. The kernel would end the process
/// for asking.
#[doc(hidden)]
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
        Ok(Self { file, len, committed: Vec::new() })
    }

    /// Backs the pages of `bytes` with memory. After an error, some of them may be backed.
    pub(crate) fn commit(&mut self, bytes: Range<usize>, credit: &mut Credit) -> Result<()> {
        let page = page_size();
        let pages = bytes.start - bytes.start % page..bytes.end.next_multiple_of(page);
        let gaps = gaps(&self.committed, pages);
        let mut need: usize = gaps.iter().map(Range::len).sum();
        for mut gap in gaps {
            while !gap.is_empty() {
                if credit.0 < gap.len() {
                    credit.0 = self.next_step(need)?;
                }
                let step = gap.start..gap.start + gap.len().min(credit.0);
                self.allocate(FallocateFlags::empty(), &step)?;
                credit.0 = (credit.0 - step.len()).min(LARGEST_CREDIT);
                (gap.start, need) = (step.end, need - step.len());
                insert(&mut self.committed, step);
            }
        }
        Ok(())
    }

    /// How much may be committed at once, if there is room for `need` more bytes in all.
    fn next_step(&self, need: usize) -> Result<usize> {
        // Pages that a NIC has pinned have memory without having been committed.
        let held = retry_on_intr(|| fs::fstat(&self.file)).map_err(os("fstat"))?.st_blocks * 512;
        let room =
            available::room_for((need as u64).min((self.len as u64).saturating_sub(held as u64)))?;
        let step = (room / SHARE).clamp(SMALLEST_STEP, LARGEST_STEP) as usize;
        Ok(step.next_multiple_of(page_size()))
    }

    /// Frees those whole pages of `bytes` that nobody has touched, which the file shows as holes.
    /// A page that a device has pinned counts as touched, so the device does not lose it.
    pub(crate) fn decommit(&mut self, bytes: Range<usize>) {
        let page = page_size();
        let (mut start, end) = (bytes.start.next_multiple_of(page), bytes.end - bytes.end % page);
        while start < end {
            let seek = |to| retry_on_intr(|| fs::seek(&self.file, to)).map(|at| at as usize);
            let Ok(hole) = seek(SeekFrom::Hole(start as u64)) else { return };
            start = match seek(SeekFrom::Data(hole as u64)) {
                Ok(data) => data.min(end),
                Err(rustix::io::Errno::NXIO) => end,
                Err(_) => return,
            };
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if hole < start && self.allocate(punch, &(hole..start)).is_ok() {
                let cut =
                    |kept: &Range<usize>| gaps(std::slice::from_ref(&(hole..start)), kept.clone());
                self.committed = self.committed.iter().flat_map(cut).collect();
            }
        }
    }

    fn allocate(&self, flags: FallocateFlags, pages: &Range<usize>) -> Result<()> {
        let allocate = || fs::fallocate(&self.file, flags, pages.start as u64, pages.len() as u64);
        // A signal makes the kernel undo the whole call, so under a profiler's timer it would never
        // complete.
        with_signals_blocked(|| retry_on_intr(allocate)).map_err(os("committing shared memory"))
    }
}

/// The parts of `whole` that are in none of the sorted `ranges`.
fn gaps(ranges: &[Range<usize>], whole: Range<usize>) -> Vec<Range<usize>> {
    let (mut gaps, mut start) = (Vec::new(), whole.start);
    let later = &ranges[ranges.partition_point(|range| range.end <= start)..];
    for range in later.iter().take_while(|range| range.start < whole.end) {
        gaps.extend((start < range.start).then_some(start..range.start));
        start = range.end;
    }
    gaps.extend((start < whole.end).then_some(start..whole.end));
    gaps
}

/// Adds `new` to the sorted `ranges`, and joins those that it touches.
fn insert(ranges: &mut Vec<Range<usize>>, new: Range<usize>) {
    let first = ranges.partition_point(|range| range.end < new.start);
    let end = ranges.partition_point(|range| range.start <= new.end);
    let joined = ranges[first..end].iter().fold(new, |a, b| a.start.min(b.start)..a.end.max(b.end));
    ranges.splice(first..end, [joined]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decommit_frees_only_what_is_untouched_and_can_be_committed_again() {
        let (page, mut credit) = (page_size(), Credit::default());
        let mut backing = Backing::new(100 * page).unwrap();
        let held = |b: &Backing| fs::fstat(&b.file).unwrap().st_blocks as usize * 512 / page;
        backing.commit(page + 1..3 * page - 1, &mut credit).unwrap();
        backing.commit(10 * page..20 * page, &mut credit).unwrap();
        assert_eq!(backing.committed, [page..3 * page, 10 * page..20 * page]);
        backing.commit(2 * page..50 * page, &mut credit).unwrap();
        assert_eq!((backing.committed.len(), held(&backing)), (1, 49));

        rustix::io::pwrite(&backing.file, b"kept", 30 * page as u64).unwrap();
        backing.decommit(5 * page - 1..50 * page);
        assert_eq!(backing.committed, [page..5 * page, 30 * page..31 * page]);
        assert_eq!(held(&backing), 5);
        backing.commit(0..100 * page, &mut credit).unwrap();
        let mut read = [0; 4];
        rustix::io::pread(&backing.file, &mut read, 30 * page as u64).unwrap();
        assert_eq!((&read, held(&backing)), (b"kept", 100));
    }
}
