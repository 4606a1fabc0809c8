//! Collectives, over nothing but puts and gets.
//!
//! Each is built from *exchanges* ([`exchange`]): dissemination barriers of ⌈log₂ n⌉ rounds that
//! can carry a little data, and after which every member knows whether the call succeeded. Small
//! data travels with one exchange. Large data moves straight between the members' arrays, between
//! two exchanges, with each byte crossing the network as few times as it can.
//!
//! Each is a future that keeps its buffers in the team's part of the control segment, so it can be
//! polled a step at a time and lends no private memory to a transport. `tiny.rs` has blocking fast
//! paths for the smallest calls.

mod abandoned;
mod agree;
mod barrier;
mod broadcast;
mod by_machine;
mod combiner;
mod exchange;
mod gather;
mod keyed;
mod machines;
mod messages;
mod movement;
mod nonblocking;
mod payload;
mod reduce;
mod relay;
mod scan;
mod slices;
mod staging;
mod tiles;
mod tiny;

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::context::task::Task;
use crate::error::require;
use crate::team::Slot;
use crate::world::control::TeamArea;
use crate::{Awaited, Context, Element, Error, Peers, Result, Slice, Team, World};
pub(crate) use abandoned::TeamRecord;
pub(crate) use agree::Claim;
pub use agree::TeamBootstrap;
pub(crate) use barrier::Suspended;
pub use combiner::Combiner;
pub(crate) use exchange::{Fold, MAX_FOLDED};
pub(crate) use keyed::Keys;
pub(crate) use reduce::Operator;
pub use reduce::{Reducer, UnmappedReduction};
pub use scan::Scan;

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
    UnevenAllToAll,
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
    #[inline(always)]
    fn overlaps(&self, other: &Self) -> bool {
        self.offset.max(other.offset)
            < (self.offset + self.len as u64).min(other.offset + other.len as u64)
    }

    /// The first `len` bytes, or an error if it is shorter. `unit` is the element size, for that
    /// error.
    #[inline(always)]
    fn first(&self, len: usize, unit: usize) -> Result<Self> {
        if len > self.len {
            crate::error::fits(len.div_ceil(unit), self.len / unit)?;
        }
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
    pub(crate) fn of<T: Element>(
        world: &World<'_>,
        to: Slice<'_, T>,
        from: Slice<'_, T>,
    ) -> Result<Self> {
        let span = |array: Slice<'_, T>| {
            Ok(Span { offset: array.offset_in(world, 0)?, len: array.bytes() })
        };
        Ok(Self { to: span(to)?, from: span(from)?, unit: size_of::<T>().max(1) })
    }

    /// Trims the destination to `len` bytes, and checks that it does not overlap the source. With
    /// `in_place`, the two may also be identical.
    #[inline(always)]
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

    /// An all-to-all's part of the signature.
    #[inline]
    fn shape(to_stride: usize, count: usize) -> u64 {
        (to_stride as u64).rotate_left(32) ^ count as u64
    }

    /// The arguments that members must agree on. `extra` is one more that depends on the call.
    #[inline(always)]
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
    call: Call,
    signature: u64,
    /// Whether all members will end this call having made the same exchanges.
    in_step: Cell<bool>,
    ended_in_step: Cell<bool>,
    /// Whether the members have [met](Self::meet).
    has_met: Cell<bool>,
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
        let slot = &world.slots[team.slot];
        match slot.state.compare_exchange(Slot::FREE, Slot::RUNNING, Acquire, Relaxed) {
            Ok(_) => Ok(Self::new(task, team, call, arguments)),
            // The enclosing call holds the slot for this run.
            Err(Slot::RUNNING) if task.enclosing_call.get() != 0 => {
                Ok(Self::new(task, team, call, arguments))
            }
            Err(state) => Err(refusal(slot, state)),
        }
    }

    /// A run whose caller has marked the team's slot as running.
    #[inline(always)]
    fn new<const N: usize>(
        task: &'r Task<'r>,
        team: &'r Team<'r>,
        call: Call,
        arguments: [u64; N],
    ) -> Self {
        let world = task.context.world;
        let mix = |hash: u64, value: u64| {
            (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let shape = 2 * team.size() as u64 + u64::from(team.is_active_set());
        let signature =
            arguments.into_iter().fold(mix(call as u64 ^ task.enclosing_call.get(), shape), mix);
        let (in_step, ended_in_step, has_met) = Default::default();
        Self {
            task,
            world,
            team,
            area: team.area(),
            call,
            signature,
            in_step,
            ended_in_step,
            has_met,
        }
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

    /// Records whether the members are in step, so that dropping the run frees the team's slot if
    /// so. It borrows `self`, since moving it would cost as much as the rest of a barrier.
    #[inline(always)]
    fn end(&self) {
        self.ended_in_step.set(self.in_step.get());
    }

    /// All ranks, starting after this member's and ending with it, so that members spread their
    /// load.
    fn ranks(&self) -> impl Iterator<Item = usize> + use<> {
        let next = self.team.rank() + 1;
        (next..self.team.size()).chain(0..next)
    }

    pub(crate) async fn quiet(&self) -> Result<()> {
        self.task.quiet(Peers::All).await
    }
}

impl Drop for Run<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.ended_in_step.get() {
            if self.task.enclosing_call.get() == 0 {
                self.world.slots[self.team.slot].state.store(Slot::FREE, Release);
            }
            self.world.forget_timeouts();
        } else {
            leave_half_done(self.team);
        }
    }
}

/// Marks a team's slot as suspended or broken, after a collective that did not end in step.
#[cold]
fn leave_half_done(team: &Team<'_>) {
    let slot = &team.world.slots[team.slot];
    if team.world.lock(&slot.suspended).is_some() {
        return slot.state.store(Slot::SUSPENDED, Release);
    }
    team.mark_abandoned();
    slot.state.store(Slot::BROKEN, Release);
}

/// Why a collective cannot begin in a slot that is in `state`.
#[cold]
fn refusal(slot: &Slot, state: u8) -> Error {
    let rule = match state {
        Slot::RUNNING => {
            "a team runs one collective at a time: give each thread or task a team of its own"
        }
        Slot::SUSPENDED => {
            "a barrier of this team, or of one of its active sets, timed out or was dropped: \
             call that barrier again before any other collective"
        }
        _ => return slot.missing_member.lock().unwrap_or(Error::TeamLost),
    };
    Error::Invalid { rule }
}

impl<'a> Context<'a> {
    /// Runs one of [`Task`]'s collectives to its end or to the deadline. A timeout loses the team.
    #[inline]
    pub fn block_on_team<T>(&self, body: impl AsyncFnOnce(&Task<'a>) -> Result<T>) -> Result<T> {
        self.block(body).map_err(|error| self.name_collective_timeout(error))
    }

    /// Reports any timeout as one in a collective, since it leaves the team out of step whatever
    /// the wait was for.
    #[cold]
    pub(crate) fn name_collective_timeout(&self, error: Error) -> Error {
        let Error::Timeout { awaited, after } = error else { return error };
        let pe = match awaited {
            Awaited::Completion { pe } | Awaited::Collective { pe } => pe,
            _ => self.pe(),
        };
        Error::Timeout { awaited: Awaited::Collective { pe }, after }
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
}
