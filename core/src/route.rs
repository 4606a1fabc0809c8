//! The routing table, which turns a PE and a symmetric offset into an address.
//!
//! Offsets are cut into windows (see [`Segment`]). For each PE and window, the table has the length
//! of the segment there, and where this process has mapped it. Every put and get reads it without a
//! lock, and it is how they are checked: a dead PE's lengths are set to 0.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use crate::emulate::lists::LANES;
use crate::emulate::{Correspondent, ListLane};
use crate::segment::WINDOW_BITS;
use crate::{Segment, Width};

#[derive(Debug, Default)]
struct Route {
    /// Where the window's first byte is mapped, or null if only the transport reaches it.
    base: AtomicPtr<u8>,
    /// The bytes from the window's start to the segment's end. It is 0 if the PE has no segment in
    /// this window, or is gone.
    len: AtomicU64,
}

/// Storage for what a [`World`](crate::World) knows of one PE. The embedder lends one per PE.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Peer {
    routes: [Route; Segment::WINDOWS],
    /// This PE has failed, or has finished and can no longer be reached.
    pub(crate) gone: AtomicBool,
    /// The program has acknowledged this PE's failure, so waits ignore it.
    pub(crate) acknowledged: AtomicBool,
    /// Entry `i` of the table holds the PE of rank `i` in the shared team. That list is kept here
    /// because this is the only storage that grows with the job.
    pub(crate) nth_shared: AtomicU32,
    pub(crate) correspondent: Correspondent,
    pub(crate) list_lanes: [ListLane; LANES],
}

impl Peer {
    /// Opens the routes to this PE's part of `segment`. `mapped` is its address, if it has one here.
    pub(crate) fn open(&self, segment: &Segment, mapped: Option<NonNull<u8>>) {
        for (nth, route) in self.routes[segment.windows()].iter().enumerate() {
            let skipped = (nth as u64) << WINDOW_BITS;
            let base =
                mapped.map_or(ptr::null_mut(), |m| m.as_ptr().wrapping_add(skipped as usize));
            route.base.store(base, Release);
            route.len.store(segment.region.len as u64 - skipped, SeqCst);
        }
        // The PE may be failing right now. Either this load sees `gone`, or the thread that sets
        // it closes the routes after the stores above.
        if self.gone.load(SeqCst) {
            self.close(segment.windows());
        }
    }

    /// Where this process has mapped this PE's part of the main heap, unless the PE is gone. That
    /// heap follows the control segment, and its window is never reused.
    #[inline(always)]
    pub(crate) fn mapped_heap(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.routes[1].base.load(Acquire))
    }

    /// Makes every access to these windows fail its bounds check.
    pub(crate) fn close(&self, windows: core::ops::Range<usize>) {
        for route in &self.routes[windows] {
            route.len.store(0, SeqCst);
            route.base.store(ptr::null_mut(), Release);
        }
    }
}

/// Where a range of a PE's symmetric memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// Loads and stores reach it at this address.
    Mapped(NonNull<u8>),
    /// Only the transport reaches it.
    Remote,
    /// It is not symmetric memory, or the PE does not exist or is gone.
    Nowhere,
}

/// One PE's mapped window, copied out of the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) pe: usize,
    pub(crate) start: u64,
    words: u64,
    base: NonNull<u8>,
}

impl Window {
    /// The address of its `nth` 8-byte word, if it has one.
    #[inline(always)]
    pub(crate) fn word(&self, nth: u64) -> Option<NonNull<u8>> {
        // SAFETY: the word is within the mapping.
        (nth < self.words).then(|| unsafe { self.base.add(8 * nth as usize) })
    }
}

#[derive(Debug)]
pub(crate) struct Routes<'a> {
    pub(crate) peers: &'a [Peer],
    /// One bit for each window and width. It is set where the transport executes atomics, so that
    /// the CPU must not, even on mapped memory: the two would not be atomic with each other.
    transport_atomics: AtomicU64,
}

impl<'a> Routes<'a> {
    pub(crate) fn new(peers: &'a [Peer]) -> Self {
        Self { peers, transport_atomics: AtomicU64::new(0) }
    }

    #[inline(always)]
    pub(crate) fn find(&self, pe: usize, offset: u64, len: u64) -> Place {
        let route = self.peers.get(pe).and_then(|peer| peer.routes.get(Segment::window_of(offset)));
        let within = offset & ((1 << WINDOW_BITS) - 1);
        let (Some(route), Some(end)) = (route, within.checked_add(len)) else {
            return Place::Nowhere;
        };
        // The base is read on both sides of the length, so that a window which is reused
        // meanwhile cannot pair one segment's address with another's length.
        let base = route.base.load(Acquire);
        if end > route.len.load(Acquire) || base != route.base.load(Relaxed) {
            return Place::Nowhere;
        }
        // SAFETY: `within` is at most the length of the mapping that begins at `base`.
        NonNull::new(base)
            .map_or(Place::Remote, |base| Place::Mapped(unsafe { base.add(within as usize) }))
    }

    #[inline(always)]
    pub(crate) fn mapped(&self, pe: usize, offset: u64, len: usize) -> Option<NonNull<u8>> {
        match self.find(pe, offset, len as u64) {
            Place::Mapped(address) => Some(address),
            Place::Remote | Place::Nowhere => None,
        }
    }

    /// The whole mapped window of `pe` that holds `offset`, for a run of accesses to it.
    #[inline]
    pub(crate) fn window(&self, pe: usize, offset: u64) -> Option<Window> {
        let start = offset >> WINDOW_BITS << WINDOW_BITS;
        let route = self.peers.get(pe)?.routes.get(Segment::window_of(offset))?;
        let len = route.len.load(Relaxed).min(1 << WINDOW_BITS);
        Some(Window { pe, start, words: len / 8, base: self.mapped(pe, start, len as usize)? })
    }

    /// Whether the CPU may execute atomics of this width on the mapped word at `offset`.
    #[inline(always)]
    pub(crate) fn cpu_atomics(&self, offset: u64, width: Width) -> bool {
        self.transport_atomics.load(Relaxed) & atomics_bit(Segment::window_of(offset), width) == 0
    }

    /// Call it before opening the segment's routes, whose stores publish this one to other threads.
    pub(crate) fn set_cpu_atomics(&self, segment: &Segment, width: Width, allowed: bool) {
        let bits = segment.windows().fold(0, |bits, window| bits | atomics_bit(window, width));
        if allowed {
            self.transport_atomics.fetch_and(!bits, Relaxed);
        } else {
            self.transport_atomics.fetch_or(bits, Relaxed);
        }
    }
}

#[inline(always)]
fn atomics_bit(window: usize, width: Width) -> u64 {
    1 << (window % Segment::WINDOWS * 2 + width as usize)
}
