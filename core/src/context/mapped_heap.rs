//! The shortest way to the main heap by address, for bindings to other languages.
//!
//! A binding's call starts from a handle each time, so nothing is hoisted out of its caller's loop.
//! This keeps in one place what such a call would otherwise find through several pointers.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Acquire;

use super::{Context, ContextState};
use crate::memory::load;
use crate::{Peer, Width, World};

/// One context's view of the main heap, where loads and stores reach it. Each method gives `None`,
/// and does nothing, for a bad argument or where the context's own call has more to do.
#[derive(Clone, Copy)]
pub struct MappedHeap<'a> {
    /// The address and the length of this PE's part. It is empty if the host cannot reach it, or if
    /// a profiler must count every call.
    start: usize,
    len: usize,
    peers: &'a [Peer],
    has_cpu_atomics: bool,
    state: &'a ContextState<'a>,
    world: &'a World<'a>,
}

impl fmt::Debug for MappedHeap<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappedHeap").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<'a> Context<'a> {
    /// The main heap, by this PE's addresses. It is for bindings to other languages.
    pub fn mapped_heap(&self) -> MappedHeap<'a> {
        let (Self { world, state, .. }, heap) = (*self, self.world.heap());
        let own = heap.region.host.filter(|_| state.profiler.is_none());
        let own = own.map(|host| (host.as_ptr().expose_provenance(), heap.region.len));
        let ((start, len), peers) = (own.unwrap_or_default(), world.routes.peers);
        let is_for_cpu = |width| world.routes.cpu_atomics(heap.start, width);
        let has_cpu_atomics = is_for_cpu(Width::Bits32) && is_for_cpu(Width::Bits64);
        MappedHeap { start, len, peers, has_cpu_atomics, state, world }
    }
}

impl MappedHeap<'_> {
    /// How far into the heap `address` is, if that and `len` bytes from there are within it.
    #[inline(always)]
    fn within(&self, address: usize, len: usize) -> Option<usize> {
        let within = address.wrapping_sub(self.start);
        (within < self.len && len <= self.len - within).then_some(within)
    }

    /// Where this process has mapped `pe`'s copy of the `len` bytes at `address`.
    #[inline(always)]
    pub fn address(&self, address: usize, len: usize, pe: usize) -> Option<NonNull<u8>> {
        let within = self.within(address, len)?;
        // SAFETY: every PE's part has the same length.
        Some(unsafe { self.peers.get(pe)?.mapped_heap()?.add(within) })
    }

    /// The same, if a put or a get may use it now: no fence of the context is still pending.
    #[inline(always)]
    pub fn target(&self, address: usize, len: usize, pe: usize) -> Option<NonNull<u8>> {
        self.address(address, len, pe).filter(|_| self.state.open.load(Acquire))
    }

    /// The same for an atomic of `width`, whose word must be aligned.
    #[inline(always)]
    pub fn word(&self, address: usize, width: Width, pe: usize) -> Option<NonNull<u8>> {
        (self.has_cpu_atomics && address.is_multiple_of(width.bytes())).then_some(())?;
        self.target(address, width.bytes(), pe)
    }

    /// Reads this PE's 8-byte variable at `address`, for a wait that may be satisfied already.
    #[inline(always)]
    pub fn observe(&self, address: usize) -> Option<u64> {
        // In a forked child, where every call must fail, all PEs are gone.
        (address.is_multiple_of(8) && self.world.gone_count() == 0).then_some(())?;
        self.within(address, 8)?;
        let word = core::ptr::with_exposed_provenance_mut(address);
        // SAFETY: it is an aligned word of the heap.
        Some(unsafe { load(NonNull::new_unchecked(word), 8) })
    }

    /// The same for a test, which must also have no transport to run and no news to report. The
    /// embedder must call [`World::notice_failures`] whenever a peer has gone.
    #[inline(always)]
    pub fn observe_for_test(&self, address: usize) -> Option<u64> {
        let context = Context { world: self.world, state: self.state, timeout: None };
        self.observe(address).filter(|_| self.world.early_count() == 0 && context.skips_progress())
    }
}
