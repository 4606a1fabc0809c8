//! Making new teams out of the members of one.
//!
//! Each member keeps a team's state in one of its slots. The members take the same slot where one
//! is free on all of them, which needs only O(log n) messages. Teams can overlap so that none is,
//! though every member has room. Then each takes any slot, and reads which the others took.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::collective::{Call, Claim, Fold, Run};
use crate::error::require;
use crate::memory::store;
use crate::team::Members;
use crate::{CallKind, Context, Error, Result, Team};

impl<'a> Context<'a> {
    /// Makes a team of `parent`'s ranks `start + i * stride`, for `i` below `size`. All of `parent`
    /// calls it; those left out get `None`.
    pub fn split_strided(
        &self,
        parent: &Team<'_>,
        start: usize,
        stride: isize,
        size: usize,
    ) -> Result<Option<Team<'a>>> {
        let _counted = self.counted(CallKind::Split);
        let members = parent.members.subset(start, stride, size);
        self.split(parent, [start as u64, stride as u64, size as u64], members)
    }

    /// Lays `parent` out in rows of `width`, the last perhaps shorter, and makes the teams of this
    /// PE's row and of its column. All of `parent` calls it.
    pub fn split_2d(&self, parent: &Team<'_>, width: usize) -> Result<(Team<'a>, Team<'a>)> {
        let _counted = self.counted(CallKind::Split);
        let (size, valid) = (parent.size(), require(width > 0, "a row cannot be empty"));
        let width = width.clamp(1, size);
        let (column, row_start) = (parent.rank() % width, parent.rank() / width * width);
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

    /// One call may make several teams, which are disjoint: each PE names the `members` of its own.
    fn split(
        &self,
        parent: &Team<'_>,
        arguments: [u64; 3],
        members: Result<Members>,
    ) -> Result<Option<Team<'a>>> {
        let world = self.world;
        self.collective(parent, Call::Split, arguments, async |run| {
            let members = run.sync_and_free_slots(parent.check_not_keyed().and(members)).await?;
            let rank = parent.rank_among(&members);
            let claim = Claim {
                used: &world.used_slots,
                limit: world.control.teams,
                count: 1,
                what: "teams",
            };
            let mut claimed = run.claim(&claim, rank.is_some()).await;
            if let Err(Error::Limit { .. }) = claimed {
                run.free_slots_by_marks().await?;
                claimed = run.claim(&claim, rank.is_some()).await;
            }
            let mut team = match claimed {
                Ok(slot) => rank.map(|rank| Team::split_off(world, members, rank, slot, true)),
                Err(Error::Limit { .. }) => self.take_any_slot(run, parent, members).await?,
                Err(error) => return Err(error),
            };
            let prepared = team.as_mut().map_or(Ok(()), |team| self.prepare_slot(team));
            let serial = team.as_ref().map(|team| &world.slots[team.slot].serial);
            let next = serial.map_or(0, |serial| serial.load(Relaxed).wrapping_add(1));
            let (agreed, ()) = run.fold(prepared, Fold::Max, next.into()).await?;
            team.iter_mut().for_each(|team| team.finish_split(agreed as u32));
            Ok(team)
        })
    }

    /// Gives each member of the new team its lowest free slot, and tells it the others'.
    async fn take_any_slot(
        &self,
        run: &Run<'_>,
        parent: &Team<'_>,
        members: Members,
    ) -> Result<Option<Team<'a>>> {
        let (world, rank) = (self.world, parent.rank_among(&members));
        let limit = world.control.teams;
        let team = rank.and_then(|rank| {
            let take =
                |used: u64| ((used.trailing_ones() as usize) < limit).then(|| used | (used + 1));
            let slot = world.used_slots.fetch_update(AcqRel, Acquire, take).ok()?.trailing_ones();
            Some(Team::split_off(world, members, rank, slot as usize, false))
        });
        let shown = run.area.work;
        if let Some(team) = &team {
            // SAFETY: the first byte of the parent's work area, which is this run's.
            unsafe { store(world.control_address(shown), team.slot as u64, 1) };
        }
        let has_room = team.is_some() == rank.is_some();
        if run.fold(Ok(()), Fold::And, has_room.into()).await?.0 == 0 {
            return Err(Error::Limit {
                what: "teams",
                need: limit as u64 + 1,
                limit: limit as u64,
                remedy: "a member of the new team is in that many already, so destroy one of them on all its members",
            });
        }
        run.conclude(async {
            let Some(team) = &team else { return Ok(()) };
            let slots = world.control.team(team.slot).slots;
            for pe in team.pes() {
                let rank = parent.rank_of(pe).expect("a team is a subset of its parent");
                run.pull(rank, run.offset_on(pe, shown), slots + pe as u64, 1).await?;
            }
            Ok(())
        })
        .await?;
        Ok(team)
    }

    /// Readies this PE's slot. No member sends to it before the split's last exchange has ended.
    fn prepare_slot(&self, team: &mut Team<'_>) -> Result<()> {
        let (world, start) = (self.world, self.world.control.team(team.slot).arrivals);
        world.commit(start, world.control.team(team.slot + 1).arrivals - start)?;
        world.slots[team.slot].parity.store(false, Relaxed);
        team.pes().for_each(|pe| world.clear_messages(team.slot, pe));
        team.machines = team.list_machines().then_some(team.slot as u8);
        Ok(())
    }
}
