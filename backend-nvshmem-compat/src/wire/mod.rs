//! NVSHMEM's requests, and their encoding as ring words.
//!
//! A request is a run of 64-bit words. The low byte of each is a flag that alternates with the laps
//! of the ring, so the words may arrive in any order, and a request may straddle the ring's end.
//!
//! ```
//! use farput_backend_nvshmem_compat::Version;
//! use farput_backend_nvshmem_compat::wire::{Position, Remote, Request};
//!
//! let request = Request::P { to: Remote::new(1, 0x40), value: 0xfffe, len: 2 };
//! let (start, mut words) = (Position::new(0), Vec::new());
//! request.emit(Version::V3_4_5, start, |word| words.push(word))?;
//! assert_eq!(words, [0x4002_0101, 0xfffe_0001_0001, 0x2_0001]);
//! let load = |nth: u64| words[nth as usize];
//! assert_eq!(Request::parse(Version::V3_4_5, start, load, &mut [])?, Some((request, 3)));
//! # Ok::<(), farput_core::Error>(())
//! ```

mod emit;
pub mod frame;
mod parse;

use farput_core::{Error, Result, Signal};
pub(crate) use parse::{plain_put, plain_store};

/// The size of a kernel's ring. It is compiled into NVSHMEM's device library.
pub const RING_BYTES: u64 = 1 << 22;
/// The queue pair of a request that names none.
pub const DEFAULT_QUEUE_PAIR: u32 = 1;
/// The PE of a [`Pair`] that stands for all PEs.
pub const ALL_PES: u16 = 0x8000;

/// Byte 2 of a request's first word.
mod op {
    pub const PUT: u8 = 1;
    pub const P: u8 = 2;
    pub const PUT_SIGNAL: u8 = 3;
    pub const GET: u8 = 4;
    pub const G: u8 = 5;
    pub const FENCE: u8 = 6;
    pub const AMO: u8 = 7;
    pub const QUIET: u8 = 8;
    pub const REGION_END: u8 = 9;
    /// Added for a request that names a queue pair.
    pub const PAIRED: u8 = 100;
}

/// In byte 1 of a first word: a [`Region`] goes with the request.
const IN_REGION: u64 = 0x80;
/// In an atomic's code: its type is floating-point.
const FLOAT: u8 = 0x80;

/// The ring position at which a request starts. It determines the lap flags of the request's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    counter: u64,
    ring_bytes: u64,
}

impl Position {
    /// The position after `counter` bytes have been reserved in a kernel's ring.
    pub const fn new(counter: u64) -> Self {
        Self { counter, ring_bytes: RING_BYTES }
    }

    /// Word `index` of a ring of `words`, a power of two.
    #[inline(always)]
    pub(crate) const fn in_ring(index: u64, words: u64) -> Self {
        Self { counter: index.wrapping_mul(8), ring_bytes: 8 * words }
    }

    /// The flag of the `nth` word from here: 1 on the first lap, 0 on the second, and so on.
    #[inline(always)]
    fn flag(self, nth: u64) -> u64 {
        u64::from(self.counter.wrapping_add(8 * nth) & self.ring_bytes == 0)
    }
}

/// An object on another PE, and the queue pair by which to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Its PE.
    pub pe: usize,
    /// Its offset from the heap's start: 40 bits.
    pub offset: u64,
    /// [`DEFAULT_QUEUE_PAIR`], or from 3.8.0 on any other.
    pub queue_pair: u32,
}

impl Remote {
    /// On the default queue pair.
    #[inline(always)]
    pub const fn new(pe: usize, offset: u64) -> Self {
        Self { pe, offset, queue_pair: DEFAULT_QUEUE_PAIR }
    }
}

/// A copy between local memory and a [`Remote`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// A put's destination, or a get's source.
    pub remote: Remote,
    /// The local address: a put's source, or a get's destination.
    pub local: u64,
    /// The length in bytes, of at most 48 bits.
    pub len: u64,
    /// From 3.8.0 on, whether it belongs to a [`Region`], which is then written after the ring.
    pub in_region: bool,
}

/// What an atomic does. Each has NVSHMEM's name and number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Code {
    /// Private to NVSHMEM's transports: no kernel sends it.
    Ack = 1,
    /// Adds 1.
    Inc,
    /// Stores the operand.
    Set,
    /// Adds the operand.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// The store with which barriers signal.
    Signal,
    /// Stores a signal's value.
    SignalSet,
    /// Adds to a signal.
    SignalAdd,
    /// Reads the value. This and the codes after it return the old value.
    Fetch = 12,
    /// As `Inc`.
    FetchInc,
    /// As `Add`.
    FetchAdd,
    /// As `And`.
    FetchAnd,
    /// As `Or`.
    FetchOr,
    /// As `Xor`.
    FetchXor,
    /// As `Set`.
    Swap,
    /// Stores the operand if the value equals the comparand.
    CompareSwap,
}

impl Code {
    /// Every code, in the order of their numbers.
    #[rustfmt::skip]
    pub const ALL: &'static [Self] = &[
        Self::Ack, Self::Inc, Self::Set, Self::Add, Self::And, Self::Or, Self::Xor, Self::Signal,
        Self::SignalSet, Self::SignalAdd, Self::Fetch, Self::FetchInc, Self::FetchAdd,
        Self::FetchAnd, Self::FetchOr, Self::FetchXor, Self::Swap, Self::CompareSwap,
    ];

    /// Whether it returns the old value.
    #[inline]
    pub const fn fetches(self) -> bool {
        self as u8 >= Self::Fetch as u8
    }

    #[inline]
    fn numbered(number: u8) -> Option<Self> {
        // NVSHMEM uses 11 only to separate the fetching codes from the rest, so skip it.
        let nth = number.checked_sub(1 + u8::from(number >= Self::Fetch as u8))?;
        Self::ALL.get(usize::from(nth)).copied().filter(|&code| code as u8 == number)
    }
}

/// An atomic. Its values are zero-extended bit patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amo {
    /// Its variable.
    pub target: Remote,
    /// What it does.
    pub code: Code,
    /// From 3.8.0 on, whether the variable is floating-point.
    pub float: bool,
    /// The variable's size: 2, 4 or 8.
    pub len: usize,
    /// The value to store, add or combine.
    pub operand: u64,
    /// The value that [`Code::CompareSwap`] expects.
    pub comparand: u64,
    /// Which result slot gets the old value, and on which lap of the slots: 56 bits.
    pub ticket: u64,
}

/// One entry of a fence or quiet that names queue pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pair {
    /// A PE, or [`ALL_PES`].
    pub pe: u16,
    /// One of its queue pairs.
    pub queue_pair: u32,
}

/// A stretch of a block's work in which transfers may be batched. It is only a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Which block opened it.
    pub issuer: u64,
    /// Which of that block's regions it is.
    pub id: u64,
    /// Bit 0 asks for batching.
    pub hints: u32,
}

impl Region {
    /// How many words one takes, of seven bytes each.
    pub const WORDS: usize = 4;

    /// The offset, from the start of a kernel's ring, of the region record for the transfer at
    /// `counter`. Each ring word has room for one record after the ring's end.
    pub const fn place(counter: u64) -> u64 {
        RING_BYTES + counter % RING_BYTES * Self::WORDS as u64
    }
}

/// One entry of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request<'a> {
    /// A put.
    Put(Transfer),
    /// An inline put.
    P {
        /// Its destination.
        to: Remote,
        /// Its bits, zero-extended.
        value: u64,
        /// Its size: 1, 2, 4 or 8.
        len: usize,
    },
    /// From 3.8.0 on, a put and then a signal, whose offset is from the heap's start.
    PutSignal(Transfer, Signal),
    /// A get.
    Get(Transfer),
    /// A get of a scalar into a result slot, or of a warp's scalars into the buffer beside them.
    G(Transfer),
    /// A fence for all PEs.
    Fence,
    /// An atomic.
    Amo(Amo),
    /// From 3.8.0 on, a fence for these queue pairs.
    FencePairs(&'a [Pair]),
    /// From 3.8.0 on, a quiet for these queue pairs. It is over when
    /// [`Counters::COMPLETE`](crate::Counters::COMPLETE) passes it.
    QuietPairs(&'a [Pair]),
    /// From 3.8.0 on, the end of a batch.
    RegionEnd(Region),
}

/// The bits of `len` bytes, from 1 to 8.
#[inline(always)]
pub(crate) const fn mask(len: usize) -> u64 {
    u64::MAX >> (64 - 8 * len)
}

#[inline(always)]
fn scalar_len(len: usize) -> Result<usize> {
    let wrong = Error::Invalid { rule: "an inline put has 1, 2, 4 or 8 bytes" };
    if matches!(len, 1 | 2 | 4 | 8) { Ok(len) } else { Err(wrong) }
}

#[inline(always)]
fn atomic_len(len: usize) -> Result<usize> {
    let wrong = Error::Invalid { rule: "an atomic has 2, 4 or 8 bytes" };
    if matches!(len, 2 | 4 | 8) { Ok(len) } else { Err(wrong) }
}
