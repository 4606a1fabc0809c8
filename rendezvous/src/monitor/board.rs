//! The news of a job, as a list in memory that the PEs of one group share.
//!
//! Any PE adds a record with one compare-and-swap, and all read the records in the same order. No
//! lock is held, so a PE that is stopped or killed at any point holds up no other. All of the
//! memory is reached through atomics, with checked indices.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_os::descriptor;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::liveness::News;
use crate::wire::frame::{self, Record};

/// The places of the words at the start of the memory. The first is the link to the first entry.
const HEAD: usize = 0;
/// How many words have been given to entries.
const USED: usize = 1;
const PATROLS: usize = 2;
const FIRST_ENTRY: usize = 3;

/// A PE's own records take some 150 bytes. The rest is for notes, and costs nothing until it is used.
const BYTES_PER_PE: usize = 64 << 10;
const SPARE_BYTES: usize = 1 << 20;

pub(crate) struct Board {
    words: NonNull<[AtomicU64]>,
    /// An `eventfd` that is written after each addition and never read.
    bell: OwnedFd,
}

// SAFETY: it owns a mapping that holds only atomics.
unsafe impl Send for Board {}
// SAFETY: as for `Send`.
unsafe impl Sync for Board {}

/// The place of an entry, which is a link to the next, a length in bytes, and an encoded record.
#[derive(Clone, Copy)]
pub(super) struct Entry(usize);

impl Entry {
    /// The place before the first entry.
    pub const START: Self = Self(HEAD);
}

impl Board {
    /// An empty board for a job of `size` PEs, and the file through which others can map it.
    pub fn new(size: usize) -> io::Result<(Self, OwnedFd)> {
        // The kernel would end the process for a file above `ulimit -f`. A limit that matters here
        // is too low for the heap too, whose error names the need.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let len = limit.min((SPARE_BYTES + size * BYTES_PER_PE) as u64);
        if len < 4096 {
            return Err(io::Error::other("shared memory counts as a file, so raise `ulimit -f`"));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = descriptor::open(|| fs::memfd_create("farput-news", flags))?;
        retry_on_intr(|| fs::ftruncate(&file, len))?;
        retry_on_intr(|| fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL))?;
        let bell = descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        Ok((Self::open(&file, bell)?, file))
    }

    /// The board that another PE has made.
    pub fn open(file: &OwnedFd, bell: OwnedFd) -> io::Result<Self> {
        let count = retry_on_intr(|| fs::fstat(file))?.st_size as usize / size_of::<u64>();
        let (len, access) = (count * size_of::<u64>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast()).expect("mmap does not return null");
        Ok(Self { words: NonNull::slice_from_raw_parts(start, count), bell })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lives as long as `self`, and its file is sealed against shrinking.
        unsafe { self.words.as_ref() }
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Wakes the monitor of every PE that shares the board.
    pub(super) fn ring(&self) {
        let _ = retry_on_intr(|| rustix::io::write(&self.bell, &1_u64.to_ne_bytes()));
    }

    /// Counts the [patrols](super::neighbours) that any PE has made.
    pub(super) fn patrols(&self) -> &AtomicU64 {
        &self.words()[PATROLS]
    }

    /// Writes `record` to an entry that is not in the list yet. A note that finds no room becomes
    /// [`News::NoteLost`], after which PEs publish no more.
    pub(super) fn write(&self, record: &Record) -> Option<Entry> {
        let (words, bytes) = (self.words(), frame::encode(record));
        let need = 2 + bytes.len().div_ceil(size_of::<u64>());
        // Notes have no limit in number, so they must leave room for the news that ends waits.
        let is_note = matches!(record.news, News::Note(_));
        let room = if is_note { words.len() / 4 * 3 } else { words.len() } - FIRST_ENTRY;
        let take = |used: u64| Some(used + need as u64).filter(|end| *end <= room as u64);
        let Ok(used) = words[USED].fetch_update(Relaxed, Relaxed, take) else {
            log::warn!("no room is left for news of PE {}", record.pe);
            let substitute = Record { news: News::NoteLost, ..*record };
            return is_note.then(|| self.write(&substitute)).flatten();
        };
        let entry = FIRST_ENTRY + used as usize;
        words[entry + 1].store(bytes.len() as u64, Relaxed);
        for (word, bytes) in words[entry + 2..].iter().zip(bytes.chunks(size_of::<u64>())) {
            let mut padded = [0; size_of::<u64>()];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_ne_bytes(padded), Relaxed);
        }
        Some(Entry(entry))
    }

    /// Adds `entry` to the list if `last` is still its end. Otherwise gives the entry after `last`.
    pub(super) fn link(&self, last: Entry, entry: Entry) -> Result<(), Entry> {
        // Release: whoever follows the link sees what `write` stored.
        let linked = self.words()[last.0].compare_exchange(0, entry.0 as u64, Release, Acquire);
        linked.map(drop).map_err(|next| Entry(next as usize))
    }

    /// The entry after `last`, and its record.
    pub(super) fn next(&self, last: Entry) -> Option<(Entry, Record)> {
        let words = self.words();
        // Acquire: pairs with `link`.
        let entry = Some(words[last.0].load(Acquire) as usize).filter(|entry| *entry != 0)?;
        let len = words[entry + 1].load(Relaxed) as usize;
        let held = &words[entry + 2..][..len.div_ceil(size_of::<u64>())];
        let copy: Vec<u64> = held.iter().map(|word| word.load(Relaxed)).collect();
        Some((Entry(entry), frame::decode(&bytemuck::cast_slice(&copy)[..len])?))
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: the mapping is this board's own, and nothing borrows it any more.
        let _ = unsafe { mm::munmap(self.words.as_ptr().cast(), size_of_val(self.words())) };
    }
}

#[test]
fn every_reader_sees_all_writers_records_in_one_order_and_notes_cannot_fill_the_board() {
    let (board, file) = Board::new(4).unwrap();
    let record = |pe, number| Record { pe, number, news: News::Note(vec![pe as u8; pe * 5]) };
    let orders = crate::tests::at_once((0..4).collect(), |pe| {
        let own = Board::open(&file, board.bell.try_clone().unwrap()).unwrap();
        let (mut last, mut read, mut all) = (Entry::START, Entry::START, Vec::new());
        for number in 0..500 {
            let entry = own.write(&record(pe, number)).unwrap();
            while let Err(next) = own.link(last, entry) {
                last = next;
            }
        }
        while all.len() < 2000 {
            all.extend(own.next(read).inspect(|(at, _)| read = *at).map(|(_, record)| record));
        }
        all
    });
    assert!(orders.iter().all(|order| *order == orders[0]));
    for pe in 0..4 {
        let written = (0..500).map(|number| record(pe, number));
        assert!(orders[0].iter().filter(|record| record.pe == pe).cloned().eq(written));
    }
    let is_kept = |entry: Entry| board.words()[entry.0 + 1].load(Relaxed) > 8;
    while is_kept(board.write(&record(3, 0)).unwrap()) {}
    assert!(board.write(&Record { pe: 1, number: 0, news: News::Died }).is_some());
}
