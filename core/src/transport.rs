//! What a backend implements.

use core::ops::Range;
use core::ptr::NonNull;

use crate::{Atomic, AtomicOp, AtomicSet, Bootstrap, Result, Segment, Width};

/// What a transport can do by itself. The core emulates what it lacks.
///
/// Start from [`Capabilities::MINIMAL`] and raise the fields. All PEs must declare the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether [`Endpoint::fence`] orders operations. If not, the core holds an operation back
    /// until those that it must follow are complete.
    pub fences: bool,
    /// The largest put or get, at least 8 bytes. The core splits larger ones.
    pub max_transfer: usize,
    /// The atomics that it executes on 4-byte words. If compare-and-swap is among them, the core
    /// builds the missing ones from it. If not, the target's CPU executes all atomics of this width.
    pub atomics32: AtomicSet,
    /// The same for 8-byte words.
    pub atomics64: AtomicSet,
    /// Whether its atomics are atomic with respect to those of the target's CPU. If not, and any PE
    /// of the job is unmapped, all atomics go through the transport, even those that a PE aims at
    /// itself.
    pub atomics_match_cpu: bool,
    /// Whether operations arrive only while the target calls [`Endpoint::progress`].
    pub target_progress: bool,
}

impl Capabilities {
    /// Unordered puts and gets of any size, and nothing else.
    pub const MINIMAL: Self = Self {
        fences: false,
        max_transfer: usize::MAX,
        atomics32: AtomicSet::NONE,
        atomics64: AtomicSet::NONE,
        atomics_match_cpu: false,
        target_progress: false,
    };

    /// What loads, stores and the CPU's atomics can do.
    pub const SHARED_MEMORY: Self = Self {
        fences: true,
        atomics32: AtomicSet::STANDARD,
        atomics64: AtomicSet::STANDARD,
        atomics_match_cpu: true,
        ..Self::MINIMAL
    };

    /// The atomics declared for `width`.
    pub const fn atomics(&self, width: Width) -> AtomicSet {
        match width {
            Width::Bits32 => self.atomics32,
            Width::Bits64 => self.atomics64,
        }
    }
}

/// An operation's place in its endpoint's order. Tickets rise from 1, and may skip values.
pub type Ticket = u64;

/// What an [`Operation`] moves. Local buffers are any host memory, at any alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transfer {
    /// Writes the low `len` bytes of `value`, all at once: a reader sees all or none of them.
    Store {
        /// The bytes, as a zero-extended integer.
        value: u64,
        /// 1, 2, 4 or 8, and the offset is a multiple of it.
        len: usize,
    },
    /// Copies bytes to the target, in any order.
    Put {
        /// The local buffer, which may itself be symmetric memory.
        source: NonNull<u8>,
        /// From 1 to [`Capabilities::max_transfer`].
        len: usize,
    },
    /// Copies bytes from the target, in any order.
    Get {
        /// The local buffer, which may itself be symmetric memory.
        destination: NonNull<u8>,
        /// From 1 to [`Capabilities::max_transfer`].
        len: usize,
    },
    /// Executes a declared atomic on an aligned word.
    Atomic {
        /// The operation and its arguments.
        atomic: Atomic,
        /// Where the old value goes, if it is wanted: as many bytes as the width, and aligned.
        result: Option<NonNull<u8>>,
    },
}

// SAFETY: a transfer only names buffers; whoever touches them needs `unsafe`.
unsafe impl Send for Transfer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Transfer {}

impl Transfer {
    /// How many bytes of the target it touches.
    #[inline]
    pub const fn bytes(&self) -> usize {
        match *self {
            Self::Store { len, .. } | Self::Put { len, .. } | Self::Get { len, .. } => len,
            Self::Atomic { atomic, .. } => atomic.width.bytes(),
        }
    }

    /// Performs the transfer on the calling thread, with loads, stores and the CPU's atomics.
    ///
    /// # Safety
    ///
    /// `target` and the local buffer are valid for [`bytes`](Self::bytes) bytes, aligned as the
    /// variant says, and nothing that is written is behind a live plain reference.
    #[inline(always)]
    pub unsafe fn execute(&self, target: NonNull<u8>) {
        use crate::memory::{copy, fetch, store};
        // SAFETY: the caller vouches for both sides.
        unsafe {
            match *self {
                Self::Store { value, len } => store(target, value, len),
                Self::Put { source, len } => copy(source, target, len),
                Self::Get { destination, len } => fetch(target, destination, len),
                // Nobody wants the old value, so it needs no locked instruction.
                Self::Atomic { atomic, result: None } if atomic.op == AtomicOp::Swap => {
                    store(target, atomic.operand, atomic.width.bytes());
                }
                Self::Atomic { atomic, result } => {
                    let old = atomic.execute(target);
                    if let Some(result) = result {
                        store(result, old, atomic.width.bytes());
                    }
                }
            }
        }
    }
}

/// One request to an [`Endpoint`]. The core has checked the PE, the bounds and the alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operation {
    /// The target, which may be this PE.
    pub pe: usize,
    /// The first byte at the target, within an attached [`Segment`].
    pub offset: u64,
    /// What to move.
    pub transfer: Transfer,
    /// The number by which [`Endpoint::test`] asks about it.
    pub ticket: Ticket,
    /// Whether the caller promises another call soon. If so the endpoint may hold the operation
    /// back for a batch, until `progress`, `test`, or an operation without this flag.
    pub more: bool,
}

impl Operation {
    /// An operation that is to leave at once.
    pub const fn new(pe: usize, offset: u64, transfer: Transfer, ticket: Ticket) -> Self {
        Self { pe, offset, transfer, ticket, more: false }
    }
}

/// Whether [`Endpoint::start`] has accepted an [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// It is under way, or complete already.
    Started,
    /// Nothing was done: make progress and try again.
    Busy,
}

/// Which targets a call is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    /// One PE.
    One(usize),
    /// Every PE.
    All,
}

impl Peers {
    /// Whether `pe` is among them.
    #[inline]
    pub fn contains(self, pe: usize) -> bool {
        self == Self::All || self == Self::One(pe)
    }
}

/// How far an operation has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Completion {
    /// Its local buffer is free: a source has been read, a destination or result written.
    Local,
    /// Its local buffer is free, and its effect is visible to every PE.
    Remote,
}

/// One context's or proxy's connection to all peers. No method should wait.
///
/// A peer that cannot be reached is reported as [`Error::PeerFailed`](crate::Error::PeerFailed),
/// by any method, until the core [abandons](Self::abandon) it. See [`Transport`] for an example.
///
/// # Safety
///
/// An endpoint touches only the bytes that an operation names. It stops touching an operation's
/// local buffer once `test` has reported it complete, once `abandon` has returned true for its
/// target or `release_buffer` for that buffer, and once the endpoint is dropped.
pub unsafe trait Endpoint: Send {
    /// Starts an operation. After `Busy` or an error, it has not been started.
    ///
    /// # Safety
    ///
    /// The operation keeps the rules of [`Operation`] and [`Transfer`], and its local buffer stays
    /// valid for as long as this trait allows the endpoint to touch it.
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start>;

    /// Whether all operations to `peers` with tickets up to `ticket` have got as far as `level`.
    ///
    /// Repeated calls must return true in the end, so a transport that needs a flush starts it here.
    /// It may also wait for later operations to those peers, but that slows fences, and a steady
    /// stream of operations could then keep a quiet from ending.
    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool>;

    /// Gives up on the operations in flight to `peers`, who have failed or are too slow. They may
    /// or may not happen. Returns whether their local buffers are free; the core calls it until
    /// they are, which must not depend on an answer from `peers`. Afterwards `test` counts the
    /// operations as complete, and the core starts no more to `peers`.
    fn abandon(&mut self, peers: Peers) -> bool;

    /// Stops touching the local memory at these addresses, because its call has timed out, and
    /// says whether it has. The operations stay in flight: a put still delivers its bytes, and what
    /// a get or an atomic would write there is discarded.
    ///
    /// Where this returns false the core waits for the operations, and abandons a peer that takes
    /// five more seconds.
    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        let _ = addresses;
        false
    }

    /// Delivers each earlier store, put and atomic to one of `peers` before any later one to the
    /// same PE. It is called only if [`Capabilities::fences`] is set. The default suits a transport
    /// that always delivers in order.
    fn fence(&mut self, peers: Peers) -> Result<()> {
        let _ = peers;
        Ok(())
    }

    /// Sends what was held back, collects completions, and serves the operations that peers have
    /// sent to this PE through any of their endpoints. Operations of this PE's other endpoints that
    /// were started without [`Operation::more`] must need no other call to arrive.
    fn progress(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A way to reach peers' segments. It is shared between threads, and opens [`Endpoint`]s.
///
/// This one serves a job of one PE:
///
/// ```
/// use farput_core::*;
/// use std::sync::Mutex;
///
/// #[derive(Default)]
/// struct Loopback(Mutex<Vec<Segment>>);
///
/// // SAFETY: it maps nothing, and its endpoints finish each operation within `start`.
/// unsafe impl Transport for Loopback {
///     fn capabilities(&self) -> Capabilities { Capabilities::SHARED_MEMORY }
///     fn open(&self) -> Result<impl Endpoint + '_> { Ok(Port(self)) }
///     unsafe fn attach(&self, segment: &Segment, _: &mut dyn Bootstrap) -> Result<()> {
///         Ok(self.0.lock().unwrap().push(*segment))
///     }
///     fn detach(&self, segment: &Segment) { self.0.lock().unwrap().retain(|s| s != segment) }
/// }
///
/// struct Port<'a>(&'a Loopback);
///
/// // SAFETY: nothing is ever in flight.
/// unsafe impl Endpoint for Port<'_> {
///     unsafe fn start(&mut self, op: &Operation) -> Result<Start> {
///         let (segments, window) = (self.0.0.lock().unwrap(), Segment::window_of(op.offset));
///         let segment = segments.iter().find(|s| s.windows().contains(&window)).unwrap();
///         let within = (op.offset - segment.start) as usize;
///         unsafe { op.transfer.execute(segment.region.host.unwrap().add(within)) };
///         Ok(Start::Started)
///     }
///     fn test(&mut self, _: Peers, _: Ticket, _: Completion) -> Result<bool> { Ok(true) }
///     fn abandon(&mut self, _: Peers) -> bool { true }
/// }
///
/// let (mut word, transport) = (0_u64, Loopback::default());
/// let segment = Segment::new(0, Region::on_host(std::ptr::NonNull::from(&mut word).cast(), 8));
/// unsafe {
///     transport.attach(&segment, &mut Solo)?;
///     transport.open()?.start(&Operation::new(0, 0, Transfer::Store { value: 7, len: 8 }, 1))?;
/// }
/// assert_eq!(word, 7);
/// # Ok::<(), Error>(())
/// ```
///
/// # Safety
///
/// Peers reach only attached segments through it. An address from [`mapped`](Self::mapped) is
/// aligned to 64 and can be read and written, for the segment's length, until the transport is
/// dropped: after `detach` it need not lead to the peer, but must not fault.
pub unsafe trait Transport: Send + Sync {
    /// What it can do by itself.
    fn capabilities(&self) -> Capabilities;

    /// Opens an endpoint, which reaches every segment attached before or after. Peers take no part.
    fn open(&self) -> Result<impl Endpoint + '_>
    where
        Self: Sized;

    /// Opens a segment to `members`, who all make this call, and learns how to reach theirs.
    ///
    /// [`Bootstrap::pe`] gives the PE of each member. A member that meets an error must still
    /// take part in each all-gather that the others make. The core tells the others afterwards,
    /// and those that succeeded detach.
    ///
    /// # Safety
    ///
    /// The segment's memory stays valid until it is detached or the transport is dropped, and is
    /// never behind a plain reference.
    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()>;

    /// Closes an attached segment. Its members normally all do so, after a barrier. If that barrier
    /// has failed, this PE may be the only one, and peers may still be sending. Its memory can be
    /// freed on return, so no operation may reach it afterwards, not even one that has half arrived.
    fn detach(&self, segment: &Segment);

    /// Where this process has `pe`'s part of an attached segment mapped, if it has. The core then
    /// uses loads and stores, not an endpoint.
    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        let _ = (segment, pe);
        None
    }

    /// Says that calls may have deadlines from now on. A transport that is faster where its
    /// endpoints may block, or keep a buffer until a peer answers, must stop doing so.
    fn expect_deadlines(&self) {}

    /// Copies between two places that the CPU cannot address, each a PE and an offset, and completes
    /// that within `limit`. If it returns false the core copies through host memory.
    ///
    /// # Safety
    ///
    /// Both ranges lie within attached segments, and they are disjoint.
    unsafe fn copy_unmapped(
        &self,
        from: (usize, u64),
        to: (usize, u64),
        len: usize,
        limit: Option<core::time::Duration>,
    ) -> Result<bool> {
        let _ = (from, to, len, limit);
        Ok(false)
    }

    /// Reduces memory that the CPU cannot address, and completes that. If it returns false the core
    /// reduces through host memory.
    ///
    /// # Safety
    ///
    /// Both ranges lie within attached segments of every member, and are the same or disjoint.
    unsafe fn reduce_unmapped(&self, request: &crate::UnmappedReduction<'_>) -> Result<bool> {
        let _ = request;
        Ok(false)
    }
}
