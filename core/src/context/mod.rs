//! The host's way to reach peers.

mod atomic;
mod batch;
mod compare;
mod lock;
mod objects;
mod rma;
mod segments;
pub(crate) mod task;
mod unmapped;
mod untyped;

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, fence};
use core::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::lent::Lent;
use crate::link::Link;
use crate::{Capabilities, Completion, Endpoint, PeerState, Peers, Result, World};
pub use batch::Batch;
pub use compare::{Compare, Condition};
pub use lock::LockGuard;
pub use segments::Attachment;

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
    /// Copies of `Link::is_open` and `Link::is_idle`, so that a mapped peer costs no lock.
    open: AtomicBool,
    idle: AtomicBool,
    direct: bool,
    options: ContextOptions,
    /// Stirred by each search of a wait set, to start the next somewhere else.
    rotation: AtomicU32,
    shared: SpinMutex<Shared>,
}

struct Shared {
    link: Link,
    /// A gone peer with whom operations were lost. Every quiet reports it until it is acknowledged.
    lost: Option<usize>,
    /// How often that has been set, and to whom last.
    losses: (u64, usize),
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
        // SAFETY: the state holds the borrow for `'a`.
        let link = Link::new(world, unsafe { Lent::endpoint(endpoint) }, capabilities, direct);
        Self {
            world,
            open: AtomicBool::new(link.is_open()),
            idle: AtomicBool::new(true),
            direct,
            options,
            rotation: AtomicU32::new(0),
            shared: SpinMutex::new(Shared { link, lost: None, losses: (0, 0) }),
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

    #[inline(always)]
    fn holding<T>(
        &self,
        mut shared: SpinMutexGuard<'_, Shared>,
        step: impl FnOnce(&mut Shared) -> T,
    ) -> T {
        let outcome = step(&mut shared);
        self.open.store(shared.link.is_open(), Release);
        self.idle.store(shared.link.is_idle() && shared.lost.is_none(), Release);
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
/// It is cheap to copy, and any number of threads may use it at once. Each context orders and
/// completes its own operations; see [`fence`](Self::fence) and [`quiet`](Self::quiet).
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub(crate) world: &'a World<'a>,
    state: &'a ContextState<'a>,
    timeout: Option<Duration>,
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
        Self { timeout: timeout.into(), ..*self }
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
        self.state.locked(|shared| shared.link.fence(self.world, Peers::All))
    }

    /// Waits until this context's earlier operations are complete and visible to every PE.
    ///
    /// If some were lost with a peer, it completes the others and then names that peer.
    #[inline]
    pub fn quiet(&self) -> Result<()> {
        self.quiet_at(Peers::All)
    }

    /// A [`quiet`](Self::quiet) for the operations to one PE.
    pub fn quiet_pe(&self, pe: usize) -> Result<()> {
        self.world.check_pe(pe)?;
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
        // Often one poll completes everything, which takes the lock once and builds no future.
        let at_once = |Shared { link, lost, .. }: &mut Shared| {
            let reached = link.reached(self.world, peers, link.last(), Completion::Remote);
            reached == Ok(true) && link.is_idle() && lost.is_none()
        };
        if peers == Peers::All && self.state.locked(at_once) {
            return Ok(());
        }
        self.block(async |task| task.quiet(peers).await)
    }

    /// Completes this context's operations, and the answers that this PE owes for peers' emulated
    /// atomics. A PE calls it last, before it tells others that it has finished.
    pub fn drain(&self) -> Result<()> {
        let outcome = self.quiet();
        let world = self.world;
        self.block(async |task| {
            task.until(|| Ok(world.lock(&world.agent).is_quiet(world)?.then_some(()))).await
        })?;
        outcome
    }

    /// Lets the transport run, without waiting. A loop that polls by itself should call it.
    pub fn progress(&self) -> Result<()> {
        self.world.progress()?;
        if self.state.idle.load(Relaxed) {
            return Ok(());
        }
        // A stopped link reports its error to the calls that use it, not to every wait.
        let _ = self.state.locked(|shared| shared.link.progress(self.world));
        Ok(())
    }

    /// What is known of `pe`.
    pub fn peer_state(&self, pe: usize) -> Result<PeerState> {
        self.world.notice_failures();
        match self.world.check_pe(pe) {
            Ok(()) => Ok(self.world.wait.peer(pe)),
            Err(crate::Error::PeerFailed { .. }) => Ok(PeerState::Failed),
            Err(crate::Error::PeerFinished { .. }) => Ok(PeerState::Finished),
            Err(error) => Err(error),
        }
    }

    /// The PEs that have failed, in rising order.
    pub fn failed_pes(&self) -> impl Iterator<Item = usize> + use<'a> {
        self.world.notice_failures();
        self.world.failed()
    }

    /// Says that this PE no longer expects anything from the failed `pe`.
    ///
    /// Any PE could change a variable, so a failure ends every wait on one until it is
    /// acknowledged. Operations on the failed PE, and its teams' collectives, still fail.
    pub fn acknowledge_failure(&self, pe: usize) -> Result<()> {
        let failed = self.peer_state(pe)? == PeerState::Failed;
        crate::error::require(failed, "only a PE that has failed can be acknowledged")?;
        self.world.routes.peers[pe].acknowledged.store(true, Relaxed);
        Ok(())
    }
}

/// An index below `len`, or 0 if there is none, in which no pattern of seeds shows.
fn scatter(seed: u64, len: usize) -> usize {
    let scrambled = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    ((u128::from(scrambled) * len as u128) >> 32) as usize
}
