//! Implements NVSHMEM's ring format for farput's queues. A ring unit is one word.

mod atomic;
mod encode;
mod quiet;
mod reply;

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use farput_core::queue::format::{PlainPut, PlainStore};
use farput_core::queue::{Format, Ring, Word};
use farput_core::{Action, Command, Error, Peers, Result, Signal};

use crate::wire::{ALL_PES, Pair, Position, Remote, Request, Transfer, plain_put, plain_store};
use crate::{Counters, Version};
use atomic::Narrow;
use quiet::Quiets;
use reply::Token;

/// The most queue pairs that one fence or quiet may name.
const MOST_PAIRS: usize = 256;

/// NVSHMEM's ring format, and the state of one ring's consumer.
///
/// The ring's reply slots are NVSHMEM's result slots. All queue pairs to a PE are treated as one,
/// so a fence or quiet for one covers the others too. Producers on the CPU write the newest
/// version.
///
/// ```
/// use farput_backend_nvshmem_compat::Nvshmem;
/// use farput_core::queue::{Queues, Shape};
/// use farput_core::{Action, StaticAllocator};
///
/// let mut memory = [0; 8192];
/// let allocator = StaticAllocator::new(&mut memory);
/// let queues = Queues::new(&allocator, Shape::new(1, 64))?;
/// let mut consumer = queues.consumer(0, Nvshmem::new("3.8.0".parse()?))?;
/// let store = Action::Store { pe: 1, offset: 0x1000, value: 42, len: 8 }.into();
/// queues.producer(0)?.push(&store)?;
/// assert_eq!(consumer.pop()?, Some(store));
/// # Ok::<(), farput_core::Error>(())
/// ```
pub struct Nvshmem {
    version: Version,
    heap: Heap,
    /// Set if the producers are kernels, which have no way to learn that a command failed.
    producers_are_kernels: bool,
    /// The first failure that such producers could not be told of.
    failure: Option<Error>,
    quiets: Quiets,
    narrow: Narrow,
    pairs: [Pair; MOST_PAIRS],
}

/// The range of symmetric memory that requests' offsets are relative to, and must stay within.
#[derive(Clone, Copy, Debug)]
struct Heap {
    start: u64,
    len: u64,
}

impl Heap {
    #[inline(always)]
    fn place(self, pe: usize, offset: u64, len: u64) -> Result<u64> {
        // This cannot overflow, since neither number has more than 48 bits.
        let inside = offset + len <= self.len;
        let offset = self.start.wrapping_add(offset);
        if inside { Ok(offset) } else { Err(Error::NotSymmetric { pe, offset, len }) }
    }

    #[inline(always)]
    fn put(self, transfer: Transfer, signal: Option<Signal>) -> Result<Action> {
        let Transfer { remote: Remote { pe, offset, .. }, local: source, len, .. } = transfer;
        Ok(Action::Put { pe, offset: self.place(pe, offset, len)?, source, len, signal })
    }
}

impl core::fmt::Debug for Nvshmem {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Nvshmem").field("version", &self.version).finish_non_exhaustive()
    }
}

impl Nvshmem {
    /// For producers on the CPU, whose offsets are farput's own.
    pub fn new(version: Version) -> Self {
        Self {
            version,
            heap: Heap { start: 0, len: u64::MAX },
            producers_are_kernels: false,
            failure: None,
            quiets: Quiets::default(),
            narrow: Narrow::Idle,
            pairs: [Pair::default(); MOST_PAIRS],
        }
    }

    /// For kernels, whose offsets count from the start of a heap of `heap_len` bytes at the symmetric
    /// offset `heap_start`. NVSHMEM's calls return no errors, so a command that is lost with a peer
    /// stops the ring, and is never answered.
    pub fn for_kernels(version: Version, heap_start: u64, heap_len: u64) -> Self {
        Self {
            heap: Heap { start: heap_start, len: heap_len },
            producers_are_kernels: true,
            ..Self::new(version)
        }
    }

    /// Returns the command for the request at `index`, and how many ring words it consumes.
    #[inline(always)]
    fn request(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
        let (heap, start) = (self.heap, Position::in_ring(index, ring.units()));
        // Acquires the source of a put, which its producer wrote before any of these words.
        let load = |nth: u64| ring.unit::<1>(index.wrapping_add(nth))[0].load(Acquire);
        let Some((request, words)) = Request::parse(self.version, start, load, &mut self.pairs)?
        else {
            return Ok(None);
        };
        let action = match request {
            Request::Put(transfer) => heap.put(transfer, None)?,
            Request::PutSignal(transfer, signal) => {
                let offset = heap.place(transfer.remote.pe, signal.offset, 8)?;
                heap.put(transfer, Some(Signal { offset, ..signal }))?
            }
            Request::Get(transfer) | Request::G(transfer) => {
                let Transfer { remote: Remote { pe, offset, .. }, local, len, .. } = transfer;
                Action::Get { pe, offset: heap.place(pe, offset, len)?, destination: local, len }
            }
            Request::P { to: Remote { pe, offset, .. }, value, len } => {
                Action::Store { pe, offset: heap.place(pe, offset, len as u64)?, value, len }
            }
            Request::Amo(amo) => {
                let offset = heap.place(amo.target.pe, amo.target.offset, amo.len as u64)?;
                return match amo.len {
                    2 => self.narrow.step(ring, amo, offset, words),
                    _ => Ok(Some((atomic::command(amo, offset)?, words))),
                };
            }
            // farput never batches a region's transfers, but NVSHMEM ends a region wherever it
            // needs ordering, so a region's end acts as a fence.
            Request::Fence | Request::RegionEnd(_) => Action::Fence(Peers::All),
            Request::FencePairs(pairs) => Action::Fence(peers(pairs)),
            Request::QuietPairs(pairs) => {
                return Ok(self.quiets.in_ring(index, peers(pairs)).map(|quiet| (quiet, words)));
            }
        };
        Ok(Some((action.into(), words)))
    }

    /// Whether the next command must come from [`read`](Format::read).
    #[inline(always)]
    fn is_interrupted(&self) -> bool {
        self.quiets.is_due() | self.failure.is_some()
    }
}

/// The one PE that all of `pairs` name, or else all PEs.
fn peers(pairs: &[Pair]) -> Peers {
    match pairs {
        [first, rest @ ..] if first.pe != ALL_PES && rest.iter().all(|p| p.pe == first.pe) => {
            Peers::One(first.pe.into())
        }
        _ => Peers::All,
    }
}

impl Format for Nvshmem {
    const UNIT_WORDS: usize = 1;
    /// The longest fixed-size request, a put with a signal, takes six words.
    const LONGEST: usize = 8;
    const STORE_UNITS: usize = 3;
    const PUT_UNITS: usize = 4;
    const COUNTER_WORDS: usize = Counters::WORDS;

    fn prepare(ring: &Ring<'_>, first_index: u64) {
        for index in (0..ring.units()).map(|nth| first_index.wrapping_add(nth)) {
            ring.unit::<1>(index)[0].store(ring.lap(index) ^ 1, Relaxed);
        }
        Quiets::prepare(ring, first_index);
    }

    #[inline(always)]
    fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
        if !self.is_interrupted()
            && let Some(command) = self.request(ring, index)?
        {
            return Ok(Some(command));
        }
        self.failure.map_or_else(|| Ok(self.quiets.beside_ring(ring, index).map(|c| (c, 0))), Err)
    }

    #[inline(always)]
    fn peek_store(&self, unit: &[Word], lap: u64) -> Option<PlainStore> {
        let words = unit.first_chunk::<3>()?.each_ref().map(|word| word.load(Acquire));
        let (pe, offset, value) = plain_store(words, lap).filter(|_| !self.is_interrupted())?;
        Some(PlainStore { pe, offset: self.heap.place(pe, offset, 8).ok()?, value })
    }

    #[inline(always)]
    fn peek_put(&self, unit: &[Word], lap: u64) -> Option<PlainPut> {
        // Acquires the source, which its producer wrote before any of these words.
        let words = unit.first_chunk::<4>()?.each_ref().map(|word| word.load(Acquire));
        let (pe, offset, source, len) = plain_put(words, lap).filter(|_| !self.is_interrupted())?;
        Some(PlainPut { pe, offset: self.heap.place(pe, offset, len).ok()?, source, len })
    }

    #[inline]
    fn publish(&mut self, ring: &Ring<'_>, read_index: u64) {
        if self.producers_are_kernels && self.failure.is_none() {
            Quiets::acknowledge_unasked(ring, read_index);
        }
        self.quiets.publish(ring, read_index);
    }

    #[inline]
    fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>) {
        if self.producers_are_kernels {
            self.failure = self.failure.or(outcome.err()).or(ring.status.loss());
            if self.failure.is_some() {
                return;
            }
        }
        match Token::from(token) {
            Token::Fetch { ticket } => reply::deliver(ring, ticket, outcome),
            Token::Quiet { end } => Quiets::acknowledge(ring, end),
            Token::QuietInRing { start } => self.quiets.end_in_ring(ring, start),
            Token::Narrow => self.narrow.answer(outcome),
        }
    }
}
