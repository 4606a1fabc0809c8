//! Teams: ordered sets of PEs, each with synchronisation state of its own.

use core::num::NonZeroU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use spin::mutex::SpinMutex;

use crate::collective::{Suspended, TeamRecord};
use crate::error::require;
use crate::world::control::{MAX_TEAMS, TeamArea};
use crate::{Context, Error, Result, TeamKind, TeamOutline, World};

/// The world has slot 0 and the shared team slot 1.
pub(crate) const BUILT_IN_TEAMS: usize = 2;

/// What a PE keeps for one of its teams, beside the team's part of the control segment. Keyed
/// active sets have the slots from `MAX_TEAMS` on.
#[derive(Debug, Default)]
pub(crate) struct Slot {
    /// `Slot::FREE`, `RUNNING`, `BROKEN` or `SUSPENDED`.
    pub(crate) state: AtomicU8,
    /// Which scratch buffer the next exchange uses.
    pub(crate) parity: AtomicBool,
    /// A number on which the members agree, and that none has had in this slot before.
    pub(crate) serial: AtomicU32,
    /// Whether a team in this slot has ever sent messages through a ring, which delivers them later.
    pub(crate) used_ring: AtomicBool,
    pub(crate) record: SpinMutex<Option<TeamRecord>>,
    pub(crate) suspended: SpinMutex<Option<Suspended>>,
    /// The error of every collective, if the slot is broken because a member has left.
    pub(crate) missing_member: SpinMutex<Option<Error>>,
}

impl Slot {
    pub(crate) const FREE: u8 = 0;
    /// A collective is under way.
    pub(crate) const RUNNING: u8 = 1;
    /// A collective was left half done, so the members are out of step for good.
    pub(crate) const BROKEN: u8 = 2;
    /// A barrier has timed out, and the next one goes on with it.
    pub(crate) const SUSPENDED: u8 = 3;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    BuiltIn,
    /// Its split has not succeeded yet, so no member uses it.
    Unfinished,
    Split,
    /// It borrows the slot of its team.
    ActiveSet,
    /// An active set that has every member of its slot's team.
    WholeSet,
    /// An active set that holds a key, and the slot that goes with it.
    KeyedSet,
}

/// An arithmetic progression over the world's PEs, or over those of the shared team.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Members {
    of_shared: bool,
    start: usize,
    stride: isize,
    size: usize,
}

impl Members {
    /// Members `start`, `start + stride` and so on of these.
    pub(crate) fn subset(&self, start: usize, stride: isize, size: usize) -> Result<Self> {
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

    #[inline]
    fn pe_of(&self, world: &World<'_>, rank: usize) -> usize {
        let position = self.position(rank);
        if self.of_shared {
            world.routes.peers[position].nth_shared.load(Relaxed) as usize
        } else {
            position
        }
    }

    pub(crate) fn pes(&self, world: &World<'_>) -> impl Iterator<Item = usize> {
        (0..self.size).map(|rank| self.pe_of(world, rank))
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
    pub(crate) members: Members,
    rank: usize,
    pub(crate) slot: usize,
    /// Whether every member has the team in the slot of this number.
    same_slot: bool,
    pub(crate) key: Option<NonZeroU64>,
    /// The slot whose tables list its machines, if it has several and some have several members.
    pub(crate) machines: Option<u8>,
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
        self.members.pe_of(self.world, rank)
    }

    /// The members' PEs, in rank order.
    pub fn pes(&self) -> impl Iterator<Item = usize> {
        self.members.pes(self.world)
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
        let outside = Error::Invalid { rule: "only a member of an active set can use it" };
        let rank = self.rank_among(&members).ok_or(outside)?;
        let machines = self.machines.filter(|_| size == self.size());
        let is_whole = size == self.size() && self.is_whole();
        let kind = if is_whole { Kind::WholeSet } else { Kind::ActiveSet };
        Ok(Team { members, rank, machines, kind, ..*self })
    }

    /// An [`active_set`](Self::active_set) with synchronisation state of its own, which its members
    /// name by the same `key`. OpenSHMEM's key is the address of `pSync`.
    ///
    /// Collectives with different keys never meet, so threads may run them at once. A PE holds a
    /// key in one set at a time, and at most half as many keys as it can have teams. Such a set
    /// cannot be split, add a segment or serve as a bootstrap.
    #[inline]
    pub fn keyed_active_set(
        &self,
        start: usize,
        log_stride: u32,
        size: usize,
        key: NonZeroU64,
    ) -> Result<Team<'_>> {
        let (set, world) = (self.active_set(start, log_stride, size)?, self.world);
        let slot = MAX_TEAMS + world.lock(&world.keys).hold(key, world.control.lanes())?;
        Ok(Team { slot, same_slot: true, key: Some(key), kind: Kind::KeyedSet, ..set })
    }

    /// Moves the team to another borrow of its own `world`, such as a longer one. An active set is
    /// refused, since it borrows its parent.
    pub fn rebind<'w>(self, world: &'w World<'w>) -> Result<Team<'w>> {
        self.check_owner(world)?;
        require(!self.is_active_set(), "an active set cannot outlive its team: split one off")?;
        let Self { members, rank, slot, same_slot, key, machines, kind, .. } =
            *core::mem::ManuallyDrop::new(self);
        Ok(Team { world, members, rank, slot, same_slot, key, machines, kind })
    }

    /// Two numbers that name this team on all its members: a slot below 64, and a serial number that
    /// tells it from earlier teams in that slot. Kernels keep their own state for a team by them.
    pub fn identity(&self, world: &World<'_>) -> Result<(usize, u32)> {
        self.check_owner(world)?;
        require(!self.is_active_set(), "an active set has no state of its own: split a team off")?;
        if !self.same_slot {
            return Err(Error::Unsupported {
                what: "a kernel's use of a team that was made while no slot was free on all members",
                remedy: "make the teams that kernels use first, or destroy some of the members' others",
            });
        }
        Ok((self.slot, self.world.slots[self.slot].serial.load(Relaxed)))
    }

    pub(crate) fn outline(&self) -> TeamOutline {
        let kind = match self.kind {
            Kind::BuiltIn if self.slot == 0 => TeamKind::World,
            Kind::BuiltIn => TeamKind::Shared,
            Kind::Split => TeamKind::Split {
                slot: self.same_slot.then_some(self.slot),
                serial: self.world.slots[self.slot].serial.load(Relaxed),
            },
            _ => TeamKind::ActiveSet { key: self.key.map_or(0, NonZeroU64::get) },
        };
        TeamOutline { members: self.members, kind }
    }

    pub(crate) fn is_split(&self) -> bool {
        self.kind == Kind::Split
    }

    #[inline]
    pub(crate) fn is_active_set(&self) -> bool {
        matches!(self.kind, Kind::ActiveSet | Kind::WholeSet | Kind::KeyedSet)
    }

    /// Whether every member of its slot's team takes part in its exchanges.
    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        !matches!(self.kind, Kind::ActiveSet | Kind::KeyedSet)
    }

    #[inline]
    pub(crate) fn has_same_slot(&self) -> bool {
        self.same_slot
    }

    /// Its part of this PE's control segment.
    #[inline]
    pub(crate) fn area(&self) -> TeamArea {
        match self.key {
            None => self.world.control.team(self.slot),
            Some(_) => self.world.control.keyed_set(self.slot - MAX_TEAMS),
        }
    }

    /// The members of a keyed set do not know where each other's work areas are.
    pub(crate) fn check_not_keyed(&self) -> Result<()> {
        require(self.key.is_none(), "an active set with a key cannot do this: use a team")
    }

    #[inline]
    pub(crate) fn check_owner(&self, world: &World<'_>) -> Result<()> {
        require(core::ptr::addr_eq(self.world, world), "a team works only with the PE that made it")
    }

    pub(crate) fn rank_among(&self, members: &Members) -> Option<usize> {
        members.rank_at(self.members.position(self.rank))
    }
}

impl<'a> Team<'a> {
    #[inline]
    fn built_in(world: &'a World<'a>, members: Members, rank: usize, slot: usize) -> Self {
        Self {
            world,
            members,
            rank,
            slot,
            same_slot: true,
            key: None,
            machines: None,
            kind: Kind::BuiltIn,
        }
    }

    #[inline]
    pub(crate) fn of_all(world: &'a World<'a>) -> Self {
        let members = Members { of_shared: false, start: 0, stride: 1, size: world.size() };
        let mut team = Self::built_in(world, members, world.pe, 0);
        team.machines = world.has_machines.then_some(0);
        team
    }

    /// A team that owns `slot`, which the caller has taken.
    pub(crate) fn split_off(
        world: &'a World<'a>,
        members: Members,
        rank: usize,
        slot: usize,
        same_slot: bool,
    ) -> Self {
        let kind = Kind::Unfinished;
        Self { world, members, rank, slot, same_slot, key: None, machines: None, kind }
    }

    /// Notes that its split has succeeded, with the `serial` number that the members agreed on.
    pub(crate) fn finish_split(&mut self, serial: u32) {
        self.record_split(serial);
        self.kind = Kind::Split;
    }
}

impl Drop for Team<'_> {
    #[inline]
    fn drop(&mut self) {
        let world = self.world;
        let is_sound = || world.slots[self.slot].state.load(Acquire) == Slot::FREE;
        match self.kind {
            Kind::Unfinished => _ = world.used_slots.fetch_and(!(1 << self.slot), Release),
            Kind::Split => self.record_drop(),
            // A broken key stays held, since members may still send to it.
            Kind::KeyedSet if is_sound() => world.lock(&world.keys).release(self.slot - MAX_TEAMS),
            _ => {}
        }
    }
}

impl<'a> Context<'a> {
    /// The team of all PEs.
    #[inline]
    pub fn team_world(&self) -> Team<'a> {
        Team::of_all(self.world)
    }

    /// The team of the PEs whose heaps this process has mapped.
    pub fn team_shared(&self) -> Team<'a> {
        let (size, rank) = self.world.shared;
        let members = Members { of_shared: true, start: 0, stride: 1, size };
        Team::built_in(self.world, members, rank, 1)
    }
}
