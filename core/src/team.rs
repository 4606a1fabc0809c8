//! Teams: ordered sets of PEs, each with synchronisation state of its own.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use crate::collective::{Call, Claim, Fold};
use crate::error::require;
use crate::{Context, Error, Result, World};

pub(crate) const MAX_TEAMS: usize = 64;
/// The world has slot 0 and the shared team slot 1.
pub(crate) const BUILT_IN_TEAMS: usize = 2;

/// What a PE keeps for one of its teams, beside the team's part of the control segment.
#[derive(Debug, Default)]
pub(crate) struct Slot {
    /// `Slot::FREE`, `RUNNING` or `BROKEN`.
    pub(crate) state: AtomicU8,
    /// Which scratch buffer the next exchange uses.
    pub(crate) parity: AtomicBool,
    /// A number on which the members agree, and that none has had in this slot before.
    serial: AtomicU32,
}

impl Slot {
    pub(crate) const FREE: u8 = 0;
    /// A collective is under way.
    pub(crate) const RUNNING: u8 = 1;
    /// A collective was left half done, so the members are out of step for good.
    pub(crate) const BROKEN: u8 = 2;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    BuiltIn,
    Split,
    ActiveSet,
}

/// An arithmetic progression over the world's PEs, or over those of the shared team.
#[derive(Clone, Copy, Debug)]
struct Members {
    of_shared: bool,
    start: usize,
    stride: isize,
    size: usize,
}

impl Members {
    /// Members `start`, `start + stride` and so on of these.
    fn subset(&self, start: usize, stride: isize, size: usize) -> Result<Self> {
        let last = start as i128 + (size as i128 - 1) * stride as i128;
        require(size > 0, "a team cannot be empty")?;
        require(stride != 0 || size == 1, "a stride of 0 would repeat a member")?;
        require(last >= 0, "a negative stride runs past the parent's first member")?;
        let furthest = usize::try_from(last).unwrap_or(usize::MAX).max(start);
        if furthest >= self.size {
            return Err(Error::BadPe { pe: furthest, size: self.size });
        }
        let stride = if size == 1 { 1 } else { stride * self.stride };
        Ok(Self { start: self.position(start), stride, size, ..*self })
    }

    #[inline]
    fn position(&self, rank: usize) -> usize {
        self.start.wrapping_add_signed(rank as isize * self.stride)
    }

    fn rank_at(&self, position: usize) -> Option<usize> {
        let distance = position as isize - self.start as isize;
        let rank = usize::try_from(distance / self.stride).ok()?;
        (distance % self.stride == 0 && rank < self.size).then_some(rank)
    }
}

/// An ordered set of PEs that this PE belongs to. Dropping a team that was split off destroys it.
///
/// Members call a team's collectives in the same order, one at a time. Different teams' collectives
/// may run at once, from different threads.
#[derive(Debug)]
pub struct Team<'a> {
    pub(crate) world: &'a World<'a>,
    members: Members,
    rank: usize,
    pub(crate) slot: usize,
    kind: Kind,
}

impl Team<'_> {
    /// This PE's number within the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members it has.
    #[inline]
    pub fn size(&self) -> usize {
        self.members.size
    }

    /// The PE of the member with this rank.
    pub fn pe(&self, rank: usize) -> Result<usize> {
        if rank < self.size() {
            Ok(self.pe_of(rank))
        } else {
            Err(Error::BadPe { pe: rank, size: self.size() })
        }
    }

    #[inline]
    pub(crate) fn pe_of(&self, rank: usize) -> usize {
        let position = self.members.position(rank);
        if self.members.of_shared {
            self.world.routes.peers[position].nth_shared.load(Relaxed) as usize
        } else {
            position
        }
    }

    /// The members' PEs, in rank order.
    pub fn pes(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).map(|rank| self.pe_of(rank))
    }

    /// The rank of `pe`, if it is a member.
    pub fn rank_of(&self, pe: usize) -> Option<usize> {
        let position = if self.members.of_shared {
            let shared = &self.world.routes.peers[..self.world.shared.0];
            shared.binary_search_by_key(&pe, |entry| entry.nth_shared.load(Relaxed) as usize).ok()
        } else {
            (pe < self.world.size()).then_some(pe)
        };
        self.members.rank_at(position?)
    }

    /// The rank in `other` of this team's member `rank`, if it is a member of both.
    pub fn translate(&self, rank: usize, other: &Team<'_>) -> Option<usize> {
        other.rank_of(self.pe(rank).ok()?)
    }

    /// OpenSHMEM's active set: the ranks `start + (i << log_stride)` for `i` below `size`.
    ///
    /// Only its members call this, and nobody is waited for. It shares this team's synchronisation
    /// state, so a PE runs one collective at a time over the team and its active sets. A broadcast
    /// on it leaves the root's destination alone.
    pub fn active_set(&self, start: usize, log_stride: u32, size: usize) -> Result<Team<'_>> {
        let members = self.members.subset(start, 1 << log_stride.min(30), size)?;
        let set = self.child(members, self.slot, Kind::ActiveSet);
        set.ok_or(Error::Invalid { rule: "only a member of an active set can use it" })
    }

    /// The same team for as long as `world`, which is its own, is borrowed.
    #[doc(hidden)]
    pub fn rebind<'w>(self, world: &'w World<'w>) -> Result<Team<'w>> {
        self.check_owner(world)?;
        require(!self.is_active_set(), "an active set cannot outlive its team: split one off")?;
        let Self { members, rank, slot, kind, .. } = *core::mem::ManuallyDrop::new(self);
        Ok(Team { world, members, rank, slot, kind })
    }

    /// Its slot, below 64, and a number that tells it from earlier teams in that slot. Its members
    /// have the same. Not a promised interface.
    #[doc(hidden)]
    pub fn identity(&self, world: &World<'_>) -> Result<(usize, u32)> {
        self.check_owner(world)?;
        require(!self.is_active_set(), "an active set has no state of its own: split a team off")?;
        Ok((self.slot, self.world.slots[self.slot].serial.load(Relaxed)))
    }

    pub(crate) fn is_split(&self) -> bool {
        self.kind == Kind::Split
    }

    #[inline]
    pub(crate) fn is_active_set(&self) -> bool {
        self.kind == Kind::ActiveSet
    }

    #[inline]
    pub(crate) fn check_owner(&self, world: &World<'_>) -> Result<()> {
        require(core::ptr::addr_eq(self.world, world), "a team works only with the PE that made it")
    }

    fn rank_among(&self, members: &Members) -> Option<usize> {
        members.rank_at(self.members.position(self.rank))
    }
}

impl<'a> Team<'a> {
    fn child(&self, members: Members, slot: usize, kind: Kind) -> Option<Team<'a>> {
        Some(Team { world: self.world, members, rank: self.rank_among(&members)?, slot, kind })
    }
}

impl Drop for Team<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.kind == Kind::Split && self.world.slots[self.slot].state.load(Acquire) == Slot::FREE
        {
            self.world.used_slots.fetch_and(!(1 << self.slot), Release);
        }
    }
}

impl<'a> Context<'a> {
    /// The team of all PEs.
    #[inline]
    pub fn team_world(&self) -> Team<'a> {
        let members = Members { of_shared: false, start: 0, stride: 1, size: self.size() };
        Team { world: self.world, members, rank: self.pe(), slot: 0, kind: Kind::BuiltIn }
    }

    /// The team of the PEs whose heaps this process has mapped.
    pub fn team_shared(&self) -> Team<'a> {
        let (size, rank) = self.world.shared;
        let members = Members { of_shared: true, start: 0, stride: 1, size };
        Team { world: self.world, members, rank, slot: 1, kind: Kind::BuiltIn }
    }

    /// Makes a team of `parent`'s ranks `start + i * stride`, for `i` below `size`. All of `parent`
    /// calls it; those left out get `None`.
    pub fn split_strided(
        &self,
        parent: &Team<'_>,
        start: usize,
        stride: isize,
        size: usize,
    ) -> Result<Option<Team<'a>>> {
        self.split(
            parent,
            [start as u64, stride as u64, size as u64],
            parent.members.subset(start, stride, size),
        )
    }

    /// Lays `parent` out in rows of `width`, the last perhaps shorter, and makes the teams of this
    /// PE's row and of its column. All of `parent` calls it.
    pub fn split_2d(&self, parent: &Team<'_>, width: usize) -> Result<(Team<'a>, Team<'a>)> {
        let (size, valid) = (parent.size(), require(width > 0, "a row cannot be empty"));
        let width = width.clamp(1, size);
        let (column, row_start) = (parent.rank % width, parent.rank / width * width);
        let split = |start: usize, stride: usize, size: usize| {
            let members = valid.and(parent.members.subset(start, stride as isize, size));
            let team = self.split(parent, [width as u64, 0, 0], members)?;
            Ok(team.expect("a PE is in its own row and column"))
        };
        Ok((
            split(row_start, 1, width.min(size - row_start))?,
            split(column, width, (size - column).div_ceil(width))?,
        ))
    }

    /// The teams that one call makes are disjoint, so they all take the same slot.
    fn split(
        &self,
        parent: &Team<'_>,
        arguments: [u64; 3],
        members: Result<Members>,
    ) -> Result<Option<Team<'a>>> {
        let world = self.world;
        self.collective(parent, Call::Split, arguments, async |run| {
            let members = run.sync(members).await?;
            let rank = parent.rank_among(&members);
            let claim = Claim {
                used: &world.used_slots,
                limit: world.control.teams,
                count: 1,
                what: "teams",
            };
            let slot = run.claim(&claim, rank.is_some()).await?;
            let team = rank.map(|rank| Team { world, members, rank, slot, kind: Kind::Split });
            let prepared = team.as_ref().map_or(Ok(()), |_| {
                world.slots[slot].parity.store(false, Relaxed);
                let start = world.control.team(slot).arrivals;
                world.commit(start, world.control.team(slot + 1).arrivals - start)
            });
            let serial = &world.slots[slot].serial;
            let next = serial.load(Relaxed).wrapping_add(1);
            let (agreed, ()) = run.fold(prepared, Fold::Max, next.into()).await?;
            Ok(team.inspect(|_| serial.store(agreed as u32, Relaxed)))
        })
    }
}
