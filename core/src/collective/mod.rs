//! Collectives, over nothing but puts and gets.
//!
//! Each is built from *exchanges* ([`exchange`]): dissemination barriers of ⌈log₂ n⌉ rounds that
//! can carry a little data and that bring every member the same verdict on the call. Small data
//! rides on one exchange. Large data moves straight between the members' arrays, between two
//! exchanges, with each byte crossing the network as few times as it can.
//!
//! All are futures over the team's part of the control segment, so they are resumable and borrow no
//! private memory.

mod agree;
mod broadcast;
mod exchange;
mod gather;
mod keyed;
mod messages;
mod movement;
mod reduce;
mod scan;

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::context::task::Task;
use crate::error::require;
use crate::team::Slot;
use crate::world::control::TeamArea;
use crate::{Awaited, Context, Element, Error, Peers, Result, Slice, Team, World};
pub(crate) use agree::Claim;
pub use agree::TeamBootstrap;
pub(crate) use exchange::{Fold, MAX_PAYLOAD};
pub(crate) use keyed::Keys;
pub use reduce::Reducer;

const DISJOINT: &str = "this collective's destination and source must be disjoint";

/// Which collective a member is in. It goes into the signature that members compare.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Sync,
    Broadcast,
    Collect,
    FixedCollect,
    AllToAll,
    Reduce,
    ReduceScatter,
    AllGather,
    Allocate,
    Resize,
    Free,
    Split,
    AddSegment,
    RemoveSegment,
    InclusiveScan,
    ExclusiveScan,
}

/// A range of symmetric memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its first byte.
    pub offset: u64,
    /// Its length.
    pub len: usize,
}

impl Span {
    fn overlaps(&self, other: &Self) -> bool {
        self.offset.max(other.offset)
            < (self.offset + self.len as u64).min(other.offset + other.len as u64)
    }

    /// The first `len` bytes, if it has as many. `unit` is the element size, for the message.
    fn first(&self, len: usize, unit: usize) -> Result<Self> {
        crate::error::fits(len.div_ceil(unit), self.len / unit)?;
        Ok(Self { len, ..*self })
    }
}

/// The destination and the source of a collective, and the size of their elements.
#[derive(Clone, Copy, Debug)]
pub struct Arrays {
    /// Where the result goes.
    pub to: Span,
    /// What this member contributes.
    pub from: Span,
    /// The size of an element, at least 1.
    pub unit: usize,
}

impl Arrays {
    fn of<T: Element>(world: &World<'_>, to: Slice<'_, T>, from: Slice<'_, T>) -> Result<Self> {
        let span = |array: Slice<'_, T>| {
            Ok(Span { offset: array.offset_in(world, 0)?, len: array.bytes() })
        };
        Ok(Self { to: span(to)?, from: span(from)?, unit: size_of::<T>().max(1) })
    }

    /// Cuts the destination to `len` bytes, which must not overlap the source unless `in_place`
    /// allows them to be the same.
    fn needing(self, len: usize, in_place: bool) -> Result<Self> {
        let to = self.to.first(len, self.unit)?;
        let rule = if in_place {
            "a collective's destination and source must be the same or disjoint"
        } else {
            DISJOINT
        };
        require(!to.overlaps(&self.from) || (in_place && to == self.from), rule)?;
        Ok(Self { to, ..self })
    }

    /// What members must agree on, with one more number that the call adds.
    fn signature(arrays: &Result<Self>, extra: u64) -> [u64; 4] {
        arrays.map_or([0; 4], |a| [a.to.offset, a.from.offset, a.from.len as u64, extra])
    }
}

/// One member's run of one collective. It holds the team's slot until it is dropped.
#[derive(Debug)]
pub(crate) struct Run<'r> {
    task: &'r Task<'r>,
    world: &'r World<'r>,
    team: &'r Team<'r>,
    pub(crate) area: TeamArea,
    signature: u64,
    /// Whether all members will end this call having made the same exchanges.
    in_step: Cell<bool>,
}

impl<'r> Run<'r> {
    #[inline(always)]
    fn begin<const N: usize>(
        task: &'r Task<'r>,
        team: &'r Team<'r>,
        call: Call,
        arguments: [u64; N],
    ) -> Result<Self> {
        let world = task.context.world;
        team.check_owner(world)?;
        world.check_failures(|pe| team.rank_of(pe).is_some())?;
        match world.slots[team.slot].state.compare_exchange(
            Slot::FREE,
            Slot::RUNNING,
            Acquire,
            Relaxed,
        ) {
            Ok(_) => {}
            Err(Slot::RUNNING) => {
                return Err(Error::Invalid {
                    rule: "a team runs one collective at a time: give each thread a team of its own",
                });
            }
            Err(_) => {
                return Err(Error::Invalid {
                    rule: "this team is out of step since a collective on it timed out or failed: use another",
                });
            }
        }
        let mix = |hash: u64, value: u64| {
            (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let shape = 2 * team.size() as u64 + u64::from(team.is_active_set());
        let signature = arguments.into_iter().fold(mix(call as u64, shape), mix);
        Ok(Self { task, world, team, area: team.area(), signature, in_step: Cell::new(false) })
    }

    /// Runs `body` as a collective. If the future is dropped before its end, the team is broken.
    #[inline]
    async fn perform<T, const N: usize>(
        task: &'r Task<'r>,
        team: &'r Team<'r>,
        call: Call,
        arguments: [u64; N],
        body: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let run = Self::begin(task, team, call, arguments)?;
        let outcome = body(&run).await;
        run.end();
        outcome
    }

    /// Frees the team's slot if the members are in step.
    #[inline(always)]
    fn end(self) {
        if self.in_step.get() {
            self.world.slots[self.team.slot].state.store(Slot::FREE, Release);
            core::mem::forget(self);
        }
    }

    /// The ranks in the order that this member visits them: each starts elsewhere, and ends with itself.
    fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        let next = self.team.rank() + 1;
        (next..self.team.size()).chain(0..next)
    }

    pub(crate) async fn quiet(&self) -> Result<()> {
        self.task.quiet(Peers::All).await
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.world.slots[self.team.slot].state.store(Slot::BROKEN, Release);
    }
}

impl Task<'_> {
    /// [`Context::barrier`] if `quiet`, and otherwise [`Context::sync`].
    #[inline]
    pub async fn barrier(&self, team: &Team<'_>, quiet: bool) -> Result<()> {
        Run::perform(self, team, Call::Sync, [], async |run| {
            run.sync(if quiet { run.quiet().await } else { Ok(()) }).await
        })
        .await
    }
}

/// Whatever it was waiting for, a timeout leaves the team out of step.
#[cold]
fn blame_team(error: Error) -> Error {
    match error {
        Error::Timeout { awaited: Awaited::Completion { pe }, after } => {
            Error::Timeout { awaited: Awaited::Collective { pe }, after }
        }
        other => other,
    }
}

impl<'a> Context<'a> {
    /// Blocks on a collective.
    #[inline]
    #[doc(hidden)]
    pub fn block_on_team<T>(&self, body: impl AsyncFnOnce(&Task<'a>) -> Result<T>) -> Result<T> {
        self.block(body).map_err(blame_team)
    }

    pub(crate) fn collective<T, const N: usize>(
        &self,
        team: &Team<'_>,
        call: Call,
        arguments: [u64; N],
        body: impl AsyncFnOnce(&Run<'_>) -> Result<T>,
    ) -> Result<T> {
        self.block_on_team(async |task| Run::perform(task, team, call, arguments, body).await)
    }

    /// Waits until every member has called it. Their earlier local stores are then visible, but
    /// puts and atomics are not completed.
    pub fn sync(&self, team: &Team<'_>) -> Result<()> {
        let task = Task::blocking(*self);
        let run = Run::begin(&task, team, Call::Sync, [])?;
        let outcome = run.sync_blocking();
        run.end();
        outcome.map_err(blame_team)
    }

    /// A [`quiet`](Self::quiet) of this context, and then a [`sync`](Self::sync).
    #[inline]
    pub fn barrier(&self, team: &Team<'_>) -> Result<()> {
        // Among mapped PEs, the sync's own releases and acquires publish all earlier stores.
        if self.is_idle() && !self.world.is_networked() {
            self.sync(team)
        } else {
            self.quiet_and_sync(team)
        }
    }

    fn quiet_and_sync(&self, team: &Team<'_>) -> Result<()> {
        self.block_on_team(async |task| task.barrier(team, true).await)
    }

    /// A [`sync`](Self::sync) of all PEs.
    #[inline]
    pub fn sync_all(&self) -> Result<()> {
        self.sync(&self.team_world())
    }

    /// A [`barrier`](Self::barrier) of all PEs.
    #[inline]
    pub fn barrier_all(&self) -> Result<()> {
        self.barrier(&self.team_world())
    }
}
