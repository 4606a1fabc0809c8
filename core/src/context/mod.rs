//! The host's way to reach peers.

mod atomic;
mod batch;
mod compare;
mod leaving;
mod lists;
mod loan;
mod local;
mod lock;
mod lookout;
mod mapped_heap;
mod nonblocking;
mod objects;
mod pacing;
mod rma;
mod segments;
mod strided;
pub(crate) mod task;
mod unmapped;
mod untyped;

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, fence};
use core::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::lent::Lent;
use crate::link::Link;
use crate::{CallKind, Capabilities, Completion, Endpoint, Peers, Profiler, Result, World};
pub use batch::Batch;
pub use compare::{Compare, Condition};
pub use local::SharedCell;
pub(crate) use lock::CLAIM_CELLS;
pub use lock::LockGuard;
pub use mapped_heap::MappedHeap;
pub use nonblocking::Nonblocking;
pub use segments::Attachment;
pub use strided::Strided;

/// OpenSHMEM's context options. All are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextOptions {
    /// Only one thread uses the context. It implies `serialized`.
    pub private: bool,
    /// No two threads use the context at once. Where two meet, the later gets an error, not a turn.
    pub serialized: bool,
    /// A quiet need not cover the program's plain stores, so it skips the CPU's fence where it can.
    pub no_store: bool,
    /// The deadline of every wait. [`Context::within`] overrides it.
    pub timeout: Option<Duration>,
}

/// What a [`Context`] keeps: an endpoint, and its own order and completion of operations.
///
/// Dropping it does not complete them: call [`Context::quiet`] first.
pub struct ContextState<'a> {
    world: &'a World<'a>,
    /// Copies of `Link::is_open` and `Link::is_idle`, so that a mapped peer costs no lock. With a
    /// profiler both stay false, which sends every call down its slow path, to be counted there.
    open: AtomicBool,
    idle: AtomicBool,
    direct: bool,
    profiler: Option<&'a dyn Profiler>,
    /// This PE's number, by which a wait's fast path finds its variable. With a profiler it is no
    /// PE's number, which closes that path too.
    own_pe: usize,
    options: ContextOptions,
    /// Stirred by each search of a wait set, to start the next somewhere else.
    rotation: AtomicU32,
    pacing: pacing::Pacing,
    shared: SpinMutex<Shared>,
    locks: lock::LockMemory,
}

struct Shared {
    link: Link,
    /// A gone peer with whom operations were lost. Every quiet reports it until it is acknowledged.
    lost: Option<usize>,
    /// How often that has been set, and to whom last.
    losses: (u64, usize),
    releases: heapless::Vec<lock::DeferredRelease, 8>,
}

impl Shared {
    /// Whether nothing is in flight, to be started or to be reported.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.link.is_idle() && self.lost.is_none() && self.releases.is_empty()
    }
}

impl core::fmt::Debug for ContextState<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("ContextState").field("options", &self.options).finish_non_exhaustive()
    }
}

impl<'a> ContextState<'a> {
    /// A context that uses loads and stores on mapped peers, and `endpoint` for the others.
    ///
    /// # Safety
    ///
    /// The endpoint was opened by the world's transport, and has not been used. It is dropped
    /// before the world is.
    pub unsafe fn new(
        world: &'a World<'a>,
        endpoint: &'a mut dyn Endpoint,
        options: ContextOptions,
    ) -> Self {
        Self::build(world, endpoint, world.capabilities, true, options)
    }

    /// A context that sends every operation through a [`RingEndpoint`](crate::queue::RingEndpoint),
    /// as a kernel would.
    ///
    /// # Safety
    ///
    /// The ring is drained by a proxy of this world, and the endpoint has not been used. It is
    /// dropped before the world is.
    pub unsafe fn through_ring(
        world: &'a World<'a>,
        endpoint: &'a mut dyn Endpoint,
        options: ContextOptions,
    ) -> Self {
        Self::build(world, endpoint, Capabilities::SHARED_MEMORY, false, options)
    }

    fn build(
        world: &'a World<'a>,
        endpoint: &'a mut dyn Endpoint,
        capabilities: Capabilities,
        direct: bool,
        options: ContextOptions,
    ) -> Self {
        if options.timeout.is_some() {
            world.transports().main.expect_deadlines();
        }
        // SAFETY: the state holds the borrow for `'a`.
        let link = Link::new(world, unsafe { Lent::endpoint(endpoint) }, capabilities, direct);
        let profiler = world.wait.observer().and_then(|observer| observer.profiler());
        Self {
            world,
            open: AtomicBool::new(link.is_open() && profiler.is_none()),
            idle: AtomicBool::new(profiler.is_none()),
            direct,
            profiler,
            own_pe: if profiler.is_none() { world.pe } else { usize::MAX },
            options,
            rotation: AtomicU32::new(0),
            pacing: pacing::Pacing::default(),
            shared: SpinMutex::new(Shared {
                link,
                lost: None,
                losses: (0, 0),
                releases: heapless::Vec::new(),
            }),
            locks: lock::LockMemory::default(),
        }
    }

    /// The handle through which it is used.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        Context { world: self.world, state: self, timeout: self.options.timeout }
    }

    /// Runs `step` under the lock, and then brings the unlocked copies up to date.
    #[inline]
    fn locked<T>(&self, step: impl FnOnce(&mut Shared) -> T) -> T {
        self.holding(self.world.lock(&self.shared), step)
    }

    /// Runs `step` under the lock if that is free, and no profiler needs the call to take a task.
    #[inline(always)]
    fn try_shortcut<T>(&self, step: impl FnOnce(&mut Shared) -> T) -> Option<T> {
        self.profiler.is_none().then_some(())?;
        Some(self.holding(self.shared.try_lock()?, step))
    }

    #[inline(always)]
    fn holding<T>(
        &self,
        mut shared: SpinMutexGuard<'_, Shared>,
        step: impl FnOnce(&mut Shared) -> T,
    ) -> T {
        let outcome = step(&mut shared);
        if self.profiler.is_none() {
            self.open.store(shared.link.is_open(), Release);
            self.idle.store(shared.is_idle(), Release);
            self.pacing.poll_next_time();
        }
        outcome
    }

    /// How often a quiet has found operations lost, and with whom last.
    #[inline]
    fn losses(&self) -> (u64, usize) {
        if self.world.gone_count() == 0 { (0, 0) } else { self.locked(|shared| shared.losses) }
    }
}

impl Drop for ContextState<'_> {
    fn drop(&mut self) {
        self.shared.get_mut().link.disown(self.world, Peers::All);
    }
}

/// A PE's handle for every operation: puts, gets, atomics, waits, locks and collectives.
///
/// Its calls block; [`nonblocking`](Self::nonblocking) gives them as futures.
///
/// It is cheap to copy, and any number of threads may use it at once. Each context orders and
/// completes its own operations; see [`fence`](Self::fence) and [`quiet`](Self::quiet).
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub(crate) world: &'a World<'a>,
    state: &'a ContextState<'a>,
    pub(crate) timeout: Option<Duration>,
}

impl<'a> Context<'a> {
    /// This PE's number.
    #[inline]
    pub fn pe(&self) -> usize {
        self.world.pe()
    }

    /// How many PEs the job has.
    #[inline]
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// The world that it belongs to.
    pub fn world(&self) -> &'a World<'a> {
        self.world
    }

    /// The same context, with each call limited to `timeout`, or unlimited for `None`.
    #[must_use]
    pub fn within(&self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into();
        if timeout.is_some() {
            self.world.transports().main.expect_deadlines();
        }
        Self { timeout, ..*self }
    }

    /// The same context, with a deadline no shorter than `least` if it has one.
    #[inline]
    fn allowing_at_least(&self, least: Duration) -> Self {
        Self { timeout: self.timeout.map(|timeout| timeout.max(least)), ..*self }
    }

    /// `Ok` if `pe` is a PE that can be reached.
    #[inline]
    fn check_pe(&self, pe: usize) -> Result<()> {
        self.world.check_pe(pe).map_err(|error| self.world.report(error))
    }

    /// A copy for a slow path. If that were given the original's address, the compiler would keep
    /// the original in memory, and the fast path would load it again for every operation.
    #[inline(always)]
    fn spilled(&self) -> Self {
        Self { ..*self }
    }

    /// Delivers this context's earlier puts and atomics to each PE before its later ones to that
    /// same PE. It completes nothing, and does not order gets.
    #[inline]
    pub fn fence(&self) -> Result<()> {
        if self.state.idle.load(Relaxed) {
            // Orders this thread's stores to mapped peers before its later ones, for those peers.
            fence(Release);
            return Ok(());
        }
        self.spilled().fence_link()
    }

    #[inline(never)]
    fn fence_link(self) -> Result<()> {
        let _counted = self.counted(CallKind::Fence);
        self.state.locked(|shared| shared.link.fence(self.world, Peers::All))
    }

    /// Waits until this context's earlier operations are complete and visible to every PE.
    ///
    /// If some were lost with a peer, it completes the others and then names that peer.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.quiet_at(Peers::All)
    }

    /// The [`quiet`](Self::quiet) before a collective. It does not wait for the messages of earlier
    /// collectives, which over a network would add a round trip to every barrier.
    pub fn quiet_before_collective(&self) -> Result<()> {
        if self.is_quiet_for_program() { Ok(()) } else { self.quiet() }
    }

    /// Completes stores to mapped peers, and says whether only collectives' messages are in flight.
    fn is_quiet_for_program(&self) -> bool {
        let is_done = |shared: &mut Shared| {
            shared.link.is_idle_for_program() && shared.lost.is_none() && shared.releases.is_empty()
        };
        self.quiet_locally() || (self.world.check_owned().is_ok() && self.state.locked(is_done))
    }

    /// A [`quiet`](Self::quiet) for the operations to one PE.
    pub fn quiet_pe(&self, pe: usize) -> Result<()> {
        self.check_pe(pe)?;
        self.quiet_at(Peers::One(pe))
    }

    #[inline]
    fn quiet_at(&self, peers: Peers) -> Result<()> {
        if self.quiet_locally() { Ok(()) } else { self.spilled().quiet_link(peers) }
    }

    /// Completes stores to mapped peers, and says whether nothing else is in flight.
    #[inline]
    fn quiet_locally(&self) -> bool {
        let idle = self.is_idle();
        if self.state.direct || !self.state.options.no_store {
            // Makes this thread's stores visible to every PE before any of its later accesses.
            fence(SeqCst);
        }
        idle
    }

    #[inline(never)]
    fn quiet_link(self, peers: Peers) -> Result<()> {
        self.world.check_owned()?;
        // Often one poll completes everything, which takes the lock once and builds no future.
        let at_once = |shared: &mut Shared| {
            let link = &mut shared.link;
            let reached = link.reached(self.world, peers, link.last(), Completion::Remote);
            reached == Ok(true) && shared.is_idle()
        };
        if peers == Peers::All && self.state.profiler.is_none() && self.state.locked(at_once) {
            return Ok(());
        }
        self.block(async |task| task.quiet(peers).await)
    }

    /// Lets the transport run, without waiting. A loop that polls by itself should call it.
    pub fn progress(&self) -> Result<()> {
        self.world.progress()?;
        if !self.state.idle.load(Relaxed) {
            self.progress_link();
        }
        Ok(())
    }

    #[inline(never)]
    fn progress_link(&self) {
        self.state.locked(|shared| {
            // A stopped link reports its error to the calls that use it, not to every wait.
            let _ = shared.link.progress(self.world);
            shared.release_locks(self.world);
        });
    }
}

/// An index below `len`, or 0 if there is none, in which no pattern of seeds shows.
fn scatter(seed: u64, len: usize) -> usize {
    let scrambled = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((u128::from(scrambled) * len as u128) >> 32) as usize
}
