//! What a ring format implements.
//!
//! A format is the encoding of [`Command`]s in a ring's memory. The engine owns the indices, and the
//! proxy checks and executes each command, so a format only translates.
//!
//! | Implement | So that |
//! |---|---|
//! | [`Format`] | A proxy can drain a ring that kernels or other code fill |
//! | [`Encode`] as well | Host threads can fill it too, and `farput-conformance` can test it |
//!
//! Producers may write anything at any time. A format therefore copies each word out once, decides
//! from the copy, and never waits. This one has a single command, a quiet of one PE:
//!
//! ```
//! use core::sync::atomic::Ordering::{Acquire, Release};
//! use farput_core::queue::{Format, Queues, Ring, Shape};
//! use farput_core::{Action, Command, Peers, Result, StaticAllocator};
//!
//! /// Each word has the lap in bit 0, and the PE above it.
//! struct Quiets;
//!
//! impl Format for Quiets {
//!     const UNIT_WORDS: usize = 1;
//!     const LONGEST: usize = 1;
//!
//!     fn prepare(ring: &Ring<'_>, first_index: u64) {
//!         for index in first_index..first_index + ring.units() {
//!             ring.unit::<1>(index)[0].store(ring.lap(index) ^ 1, Release);
//!         }
//!     }
//!
//!     fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
//!         let word = ring.unit::<1>(index)[0].load(Acquire);
//!         let quiet = Command::new(Action::Quiet(Peers::One(word as usize >> 1)), Some(0));
//!         Ok((word & 1 == ring.lap(index)).then_some((quiet, 1)))
//!     }
//!
//!     fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>) {
//!         ring.replies[2 * token as usize].store(if outcome.is_ok() { 1 } else { 2 }, Release);
//!     }
//! }
//!
//! let mut memory = [0; 4096];
//! let allocator = StaticAllocator::new(&mut memory);
//! let queues = Queues::new(&allocator, Shape::new(1, 8))?;
//! let (mut consumer, ring) = (queues.consumer(0, Quiets)?, queues.ring(0)?);
//! assert_eq!(consumer.pop()?, None);
//! ring.unit::<1>(0)[0].store(5 << 1 | ring.lap(0), Release);
//! assert_eq!(consumer.pop()?.map(|command| command.action), Some(Action::Quiet(Peers::One(5))));
//! # Ok::<(), farput_core::Error>(())
//! ```

use super::status::Status;
use super::{QueueDesc, Word};
use crate::{Allocator, Command, Result};

/// The memory of one ring. A device or another thread may change any of it at any time.
#[derive(Clone, Copy)]
pub struct Ring<'q> {
    /// Its read and write indices.
    pub descriptor: &'q QueueDesc,
    /// What its proxy has completed, and why it has stopped.
    pub status: &'q Status,
    /// Two words for each reply slot.
    pub replies: &'q [Word],
    /// The format's own [`Format::COUNTER_WORDS`].
    pub counters: &'q [Word],
    words: &'q [Word],
    units: usize,
    /// The allocator to flush, if the memory is not coherent.
    flushed: Option<&'q dyn Allocator>,
}

impl core::fmt::Debug for Ring<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Ring").field("units", &self.units).finish_non_exhaustive()
    }
}

impl<'q> Ring<'q> {
    pub(super) fn new(
        descriptor: &'q QueueDesc,
        status: &'q Status,
        words: &'q [Word],
        units: usize,
        (counters, replies): (&'q [Word], &'q [Word]),
        flushed: Option<&'q dyn Allocator>,
    ) -> Self {
        Self { descriptor, status, replies, counters, words, units, flushed }
    }

    /// How many units it holds: a power of two.
    #[inline(always)]
    pub fn units(&self) -> u64 {
        self.units as u64
    }

    /// The words of the unit with this index. `N` is the format's `UNIT_WORDS`.
    #[inline(always)]
    pub fn unit<const N: usize>(&self, index: u64) -> &'q [Word; N] {
        &self.words.as_chunks().0[index as usize & (self.units - 1)]
    }

    /// Prefetches, for writing, the unit with this index.
    #[inline(always)]
    pub(super) fn claim(&self, index: u64, unit_words: usize) {
        crate::memory::claim(
            core::ptr::NonNull::from(&self.words[(index as usize & (self.units - 1)) * unit_words])
                .cast(),
        );
    }

    /// The words of up to `most` units from `index` on, but none past the end of the ring.
    #[inline(always)]
    pub(super) fn run(&self, index: u64, most: usize, unit_words: usize) -> &'q [Word] {
        let first = index as usize & (self.units - 1);
        &self.words[first * unit_words..self.units.min(first + most) * unit_words]
    }

    /// 1 on the first lap, 0 on the second, and so on, so that a zeroed ring is empty.
    #[inline(always)]
    pub fn lap(&self, index: u64) -> u64 {
        !index >> self.units.trailing_zeros() & 1
    }

    /// Whether the CPU sees the device's writes without a [`flush`](Self::flush).
    #[inline(always)]
    pub fn is_coherent(&self) -> bool {
        self.flushed.is_none()
    }

    /// Makes the CPU and the device see each other's writes. The engine does so before each batch
    /// and after each reply.
    #[inline(always)]
    pub fn flush(&self) {
        if let Some(allocator) = self.flushed {
            allocator.flush();
        }
    }
}

/// An 8-byte inline put with no reply: the command whose rate matters most.
#[derive(Clone, Copy, Debug)]
pub struct PlainStore {
    /// The target.
    pub pe: usize,
    /// Where in its symmetric memory.
    pub offset: u64,
    /// What to write.
    pub value: u64,
}

/// A put from a buffer, with no signal and no reply.
#[derive(Clone, Copy, Debug)]
pub struct PlainPut {
    /// The target.
    pub pe: usize,
    /// Where in its symmetric memory.
    pub offset: u64,
    /// The producer's address for the buffer.
    pub source: u64,
    /// How many bytes to copy.
    pub len: u64,
}

impl PlainStore {
    /// The index of the word that it writes, counted from the offset `start`. The rotation makes the
    /// index of a misaligned store huge, so that one bounds check refuses that too.
    #[inline(always)]
    pub(crate) fn word_from(&self, start: u64) -> u64 {
        self.offset.wrapping_sub(start).rotate_right(3)
    }
}

/// Turns ring memory into commands. A value of it is the state of one ring's consumer.
pub trait Format: Send {
    /// How many words one step of the indices covers.
    const UNIT_WORDS: usize;
    /// The most units that a command takes.
    const LONGEST: usize;
    /// How many units a [`PlainStore`] takes.
    const STORE_UNITS: usize = 1;
    /// How many units a [`PlainPut`] takes, or 0 if the format has no [`peek_put`](Self::peek_put).
    const PUT_UNITS: usize = 0;
    /// How many words beside each ring the format needs for counters. They start at 0.
    const COUNTER_WORDS: usize = 0;
    /// Identifies this format to the device header. A kernel checks it along with the layout
    /// version.
    const DEVICE_TAG: u32 = 0;
    /// Whether producers ring a doorbell, so that the consumer may sleep until they do.
    const HAS_DOORBELL: bool = false;

    /// Makes a zeroed ring read as empty at `first_index`.
    fn prepare(ring: &Ring<'_>, first_index: u64);

    /// Copies out the command at `index`, if all of it is there, and says how many units it took.
    ///
    /// It never waits. A command may take 0 units: for a request that arrived through the counters,
    /// or one that the format must run before the next entry.
    fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>>;

    /// An optional fast path, which is tried before [`read`](Self::read). It is
    /// given the words of [`STORE_UNITS`](Self::STORE_UNITS) units, and their [`Ring::lap`].
    #[inline(always)]
    fn peek_store(&self, unit: &[Word], lap: u64) -> Option<PlainStore> {
        let _ = (unit, lap);
        None
    }

    /// The same for a put from a buffer, given the words of [`PUT_UNITS`](Self::PUT_UNITS) units.
    #[inline(always)]
    fn peek_put(&self, unit: &[Word], lap: u64) -> Option<PlainPut> {
        let _ = (unit, lap);
        None
    }

    /// A faster [`peek_store`](Self::peek_store) for a run of stores to `pe`. It gives the index of the
    /// word to write, counted from the offset `start`, and the value. If the unit is no such store, it
    /// gives either `None` or an index that is past the end of every segment.
    #[inline(always)]
    fn peek_word(&self, unit: &[Word], lap: u64, pe: usize, start: u64) -> Option<(u64, u64)> {
        let store = self.peek_store(unit, lap).filter(|store| store.pe == pe)?;
        Some((store.word_from(start), store.value))
    }

    /// Marks units as taken, before the read index passes them.
    #[inline(always)]
    fn retire(&mut self, ring: &Ring<'_>, index: u64, units: u64) {
        let _ = (ring, index, units);
    }

    /// Called with each new read index, for a format that keeps a copy elsewhere.
    #[inline(always)]
    fn publish(&mut self, ring: &Ring<'_>, read_index: u64) {
        let _ = (ring, read_index);
    }

    /// Tells a command's producer how it ended, with the value that it fetched, if any.
    fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>);
}

/// A format that CPU threads can produce too.
///
/// # Safety
///
/// A proxy trusts the addresses in these commands. Where [`reads_back`](Self::reads_back) says so,
/// `read` gives back exactly what was written, and `answer` gives a reply only after `reply` was
/// called with that token.
pub unsafe trait Encode: Format {
    /// Whether this consumer decodes commands as [`write`](Self::write) encoded them. A consumer
    /// made for kernels does not, since it expects their addresses instead of symmetric offsets.
    fn reads_back(&self) -> bool {
        true
    }

    /// How many units `command` takes, or an error if a field does not fit the format.
    fn units(command: &Command) -> Result<u64>;

    /// Writes a command that [`units`](Self::units) accepted into space reserved at `index`.
    fn write(ring: &Ring<'_>, index: u64, command: &Command);

    /// Readies a reply slot that nobody else uses, and returns the token for a command.
    fn expect(ring: &Ring<'_>, slot: usize) -> u64;

    /// The reply for `token`, once it has come.
    fn answer(ring: &Ring<'_>, token: u64) -> Option<Result<u64>>;
}
