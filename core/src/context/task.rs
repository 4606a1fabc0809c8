//! Everything that may have to wait, as futures.
//!
//! A future is a resumable state machine that needs no allocator. A blocking call polls one in a
//! loop and pauses between polls, a proxy polls one once a step, and a
//! [`Nonblocking`](super::Nonblocking) call hands one to an executor. These futures never use
//! their waker: they note their [`Obstacle`], and whoever polls them decides when to do so again.

use core::cell::Cell;
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Acquire;
use core::task::{Poll, Waker};
use core::time::Duration;

use super::loan::Loan;
use super::lookout::{Lookout, Purpose};
use super::{Context, Shared};
use crate::error::require;
use crate::link::Work;
use crate::reactor::Words;
use crate::wait::{Sleeper, Stopwatch};
use crate::{
    Atomic, AtomicScalar, Awaited, CallKind, Completion, Peers, Result, Scalar, Start, Ticket,
    Transfer, Var,
};

/// How many pauses [`Context::spin`] makes: about a microsecond's worth, if they only spin.
const EAGER_ROUNDS: u32 = 32;

/// What a pending future found in its way when it was last polled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Obstacle {
    #[default]
    Unknown,
    /// One of these words of this PE must change.
    Variables(Words),
    /// The same, for the words in which a member of a collective leaves its message.
    Message(Words),
    /// The link takes no more operations to this PE.
    Room { pe: usize },
    /// Operations are in flight.
    Completion { peers: Peers, ticket: Ticket },
    /// It is in line for the lock at this offset.
    Lock { offset: u64, ticket: u64 },
}

/// One call's use of a context. It remembers what it is waiting for, for a timeout to say.
#[derive(Debug)]
pub struct Task<'a> {
    pub(crate) context: Context<'a>,
    pub(crate) awaited: Cell<Awaited>,
    /// Whether it is waiting for all peers, so that the slow one is yet to be found.
    awaits_all: Cell<bool>,
    /// Whether its thread has nothing else to do, so that a poll may [spin](Context::spin).
    pub(crate) blocks: bool,
    pub(crate) sleeper: Sleeper,
    pub(crate) obstacle: Cell<Obstacle>,
    /// The signature of the call that holds the team's slot over several collectives, or 0.
    pub(crate) enclosing_call: Cell<u64>,
    pub(super) purpose: Purpose,
}

impl<'a> Task<'a> {
    /// A task that has not waited yet.
    #[inline]
    pub fn new(context: Context<'a>) -> Self {
        Self {
            context,
            awaited: Cell::new(Awaited::Proxy),
            awaits_all: Cell::new(false),
            blocks: false,
            sleeper: Sleeper::default(),
            obstacle: Cell::default(),
            enclosing_call: Cell::new(0),
            purpose: Purpose::default(),
        }
    }

    /// A task for [`block_on`](Self::block_on).
    #[inline]
    pub(crate) fn blocking(context: Context<'a>) -> Self {
        Self { blocks: true, ..Self::new(context) }
    }

    /// Polls a future to its end or to the deadline.
    #[inline]
    pub(crate) fn block_on<T>(
        &self,
        mut future: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        let (mut patience, mut lookout) = (Patience::default(), Lookout::new(self));
        loop {
            if let Poll::Ready(outcome) =
                future.as_mut().poll(&mut core::task::Context::from_waker(Waker::noop()))
            {
                return outcome.map_err(|error| self.context.world.report(error));
            }
            patience.pause(self, &mut lookout)?;
        }
    }

    /// Polls until `poll` gives a value or an error.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |_| poll().transpose().map_or(Poll::Pending, Poll::Ready))
    }

    /// Whether the next poll may be long in coming, so that this one should not skip any check.
    #[inline]
    pub(crate) fn polls_seldom(&self) -> bool {
        !self.blocks || self.sleeper.is_armed()
    }

    /// Is pending once, so that a loop which polls a peer pauses between its looks.
    pub(crate) fn pause(&self) -> impl Future<Output = ()> {
        let mut has_paused = false;
        poll_fn(move |_| {
            if core::mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    /// Does `work`, and ends once its buffer is free.
    ///
    /// # Safety
    ///
    /// Its buffer stays valid until the future is dropped. A store, atomic or signal is aligned.
    pub(crate) async unsafe fn perform(&self, work: Work) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        if unsafe { self.context.try_mapped(&work) } {
            return Ok(());
        }
        self.context.admit(&work)?;
        self.begin(CallKind::of(&work));
        let peer = Peers::One(work.pe);
        let loan = work.lends().then(|| Loan::new(self.context, peer, work.buffer()));
        // SAFETY: if this future is dropped, the loan takes the buffer back.
        let ticket = unsafe { self.start(work, false) }.await?;
        if loan.is_some() {
            self.reach(peer, ticket, Completion::Local).await?;
        }
        core::mem::forget(loan);
        Ok(())
    }

    /// Reads the aligned value at `offset` on `pe`.
    pub(crate) async fn load<T: Scalar>(&self, offset: u64, pe: usize) -> Result<T> {
        let mut value = T::zeroed();
        let get =
            Transfer::Get { destination: NonNull::from(&mut value).cast(), len: size_of::<T>() };
        // SAFETY: `value` is part of this future, which is pinned.
        unsafe { self.perform(Work::new(pe, offset, get)) }.await?;
        Ok(value)
    }

    /// Executes an atomic, and returns the old value.
    pub(crate) async fn exchange<T: AtomicScalar>(
        &self,
        on: Var<'_, T>,
        atomic: Atomic,
        pe: usize,
    ) -> Result<T> {
        let mut old = T::zeroed();
        let work = self.context.atomic_work(on, atomic, Some(&mut old), pe)?;
        // SAFETY: `old` is part of this future, which is pinned. A variable is aligned.
        unsafe { self.perform(work) }.await?;
        Ok(old)
    }

    /// Checks and starts `work`. Returns its ticket, or 0 if it is complete already.
    ///
    /// # Safety
    ///
    /// Its buffer stays valid until [`reach`](Self::reach) has ended for its PE, even if this fails.
    pub(crate) async unsafe fn start(&self, mut work: Work, more: bool) -> Result<Ticket> {
        let Context { world, state, .. } = self.context;
        // SAFETY: the caller vouches for the buffer.
        if unsafe { self.context.try_mapped(&work) } {
            return Ok(0);
        }
        self.context.admit(&work)?;
        // SAFETY: the work has just been checked, and the caller vouches for the buffer.
        if state.profiler.is_some() && unsafe { self.count_and_try_mapped(&work) } {
            return Ok(0);
        }
        self.awaited.set(Awaited::Completion { pe: work.pe });
        self.until(|| {
            state.locked(|shared| {
                // SAFETY: the work is checked, and the caller vouches for the buffer.
                if unsafe { shared.link.start(world, &mut work, more) }? == Start::Busy {
                    self.obstacle.set(Obstacle::Room { pe: work.pe });
                    return Ok(None);
                }
                Ok(Some(shared.link.last()))
            })
        })
        .await
    }

    /// Waits until operations to `peers` up to `ticket` have reached `level` or been lost.
    pub(crate) async fn reach(
        &self,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<()> {
        let Context { world, state, .. } = self.context;
        match peers {
            Peers::One(pe) => self.awaited.set(Awaited::Completion { pe }),
            Peers::All => self.awaits_all.set(true),
        }
        let poll = || {
            let has_reached =
                state.locked(|shared| shared.link.reached(world, peers, ticket, level))?;
            if !has_reached {
                self.obstacle.set(Obstacle::Completion { peers, ticket });
            }
            Ok(has_reached.then_some(()))
        };
        let outcome = self.until(poll).await;
        self.awaits_all.set(false);
        outcome
    }

    /// The same, for all that has been started so far.
    pub(crate) async fn flush(&self, peers: Peers, level: Completion) -> Result<()> {
        let state = self.context.state;
        if state.idle.load(Acquire) {
            // Another thread's quiet may have taken the news that these operations were lost.
            return if let Peers::One(pe) = peers {
                self.context.world.check_pe(pe)
            } else {
                Ok(())
            };
        }
        self.reach(peers, state.locked(|shared| shared.link.last()), level).await
    }

    pub(crate) async fn quiet(&self, peers: Peers) -> Result<()> {
        let Context { world, state, .. } = self.context;
        if self.context.quiet_locally() {
            return Ok(());
        }
        self.begin(CallKind::Quiet);
        self.flush(peers, Completion::Remote).await?;
        if peers == Peers::All && state.locked(|shared| !shared.releases.is_empty()) {
            let release = |shared: &mut Shared| {
                shared.release_locks(world);
                shared.releases.is_empty().then_some(())
            };
            self.until(|| Ok(state.locked(release))).await?;
            self.flush(peers, Completion::Remote).await?;
        }
        let lost = state.locked(|shared| {
            let news = if peers == Peers::All { shared.link.take_lost() } else { None };
            news.inspect(|&pe| shared.losses = (shared.losses.0 + 1, pe));
            shared.lost = news.or(shared.lost.filter(|&pe| world.is_unacknowledged_failure(pe)));
            shared.lost
        });
        lost.filter(|&pe| peers.contains(pe)).map_or(Ok(()), |pe| Err(world.gone_error(pe)))
    }

    /// What to name in a timeout.
    #[cold]
    pub(super) fn culprit(&self) -> Awaited {
        let Context { world, state, .. } = self.context;
        if !self.awaits_all.get() {
            return self.awaited.get();
        }
        let slow = state.locked(|shared| {
            let last = shared.link.last();
            (0..world.size()).find(|&pe| {
                shared.link.reached(world, Peers::One(pe), last, Completion::Remote) == Ok(false)
            })
        });
        slow.filter(|_| state.direct).map_or(Awaited::Proxy, |pe| Awaited::Completion { pe })
    }
}

impl<'a> Context<'a> {
    /// Checks `work`, and that this thread may use the link.
    #[inline]
    pub(super) fn admit(&self, work: &Work) -> Result<()> {
        work.check(self.world).map_err(|error| self.world.report(error))?;
        let exclusive = self.state.options.private || self.state.options.serialized;
        require(
            !(exclusive && self.state.shared.is_locked()),
            "a private or serialized context takes one thread at a time",
        )
    }

    /// Does `work` with loads and stores if that is allowed, and says whether it did.
    ///
    /// # Safety
    ///
    /// Its buffer is valid, and a store, atomic or signal is aligned.
    #[inline(always)]
    pub(crate) unsafe fn try_mapped(&self, work: &Work) -> bool {
        // SAFETY: the caller's promise is passed on.
        self.state.open.load(Acquire) && unsafe { work.try_mapped(self.world) }
    }

    /// The address of a range of `pe`, if this context may reach it with loads and stores.
    #[inline(always)]
    pub(crate) fn mapped(&self, pe: usize, offset: u64, len: usize) -> Option<NonNull<u8>> {
        if self.state.open.load(Acquire) { self.world.routes.mapped(pe, offset, len) } else { None }
    }

    /// Whether it reaches mapped peers by itself, and not through a ring.
    #[inline(always)]
    pub(crate) fn is_direct(&self) -> bool {
        self.state.direct
    }

    /// Whether nothing is in flight or to be reported, so that a quiet would only be a fence.
    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.state.idle.load(Acquire)
    }

    /// The start of a wait for a store by a mapped peer, which is often so near that the upkeep of
    /// [`block`](Self::block) would delay seeing it. It gives up soon, and at once if there is any
    /// upkeep to do.
    #[inline(always)]
    pub(crate) fn spin<T>(&self, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        let world = self.world;
        for rounds in 0..EAGER_ROUNDS {
            match poll() {
                None if !world.is_networked() && world.gone_count() == 0 => {
                    world.wait.pause(rounds)
                }
                outcome => return outcome,
            }
        }
        None
    }

    /// Runs `body` to its end or to the deadline.
    #[inline]
    pub(crate) fn block<T>(&self, body: impl AsyncFnOnce(&Task<'a>) -> Result<T>) -> Result<T> {
        let task = Task::blocking(*self);
        task.block_on(pin!(body(&task)))
    }
}

/// The pauses of one wait.
#[derive(Default)]
struct Patience {
    rounds: u32,
    stopwatch: Stopwatch,
}

impl Patience {
    #[inline]
    fn pause(&mut self, task: &Task<'_>, lookout: &mut Lookout<'_>) -> Result<()> {
        let Context { world, timeout, .. } = task.context;
        task.context.progress()?;
        // Reading the clock costs more than a poll, so the first rounds, which spin, mostly skip it.
        let mut time_left = Duration::MAX;
        if let Some(after) = timeout
            && (self.rounds > 256 || self.rounds % 16 == 15 || task.sleeper.is_armed())
        {
            time_left = after.saturating_sub(self.stopwatch.read(world.wait.now()));
            if time_left.is_zero() {
                return Err(world.report(lookout.time_out(after)));
            }
        }
        if lookout.is_due(self.rounds) || task.sleeper.is_armed() {
            lookout.look(world.wait.now());
            if world.wait.is_interrupted() {
                return Err(world.report(lookout.time_out(self.stopwatch.read(world.wait.now()))));
            }
        }
        task.sleeper.pause(world, self.rounds, time_left);
        self.rounds = self.rounds.saturating_add(1);
        Ok(())
    }
}
