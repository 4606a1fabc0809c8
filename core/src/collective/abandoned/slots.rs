//! When the slot of a destroyed team may be used again.
//!
//! A drop cannot communicate. A member that still has the team may call a collective on it by
//! mistake, and so write into this PE's area. The slot therefore stays taken until no member can.
//! Splits find that out. Mostly one exchange shows that all members have destroyed the team too. If
//! slots have run out, those that still have it *close* it, and each reads the others' [`Mark`]s.

use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Mark;
use crate::collective::{Fold, MAX_FOLDED, Run};
use crate::memory::load;
use crate::team::{BUILT_IN_TEAMS, Members, Slot};
use crate::{Error, Result, Team, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    /// This PE still has it, but refuses its collectives, since another member has abandoned it.
    Closed,
    /// This PE has destroyed it, and every one of its collectives had ended in step.
    Destroyed,
    /// This PE has destroyed it while out of step, so members' messages may never have been taken.
    Lost,
}

/// What a slot remembers of the team that a split has put there, also after it is destroyed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TeamRecord {
    members: Members,
    rank: usize,
    same_slot: bool,
    serial: u32,
    stage: Stage,
    /// The slot of the team whose split is about to ask all its members, who include this team's.
    asked_by: Option<usize>,
}

impl TeamRecord {
    fn team<'w>(&self, world: &'w World<'w>, slot: usize) -> ManuallyDrop<Team<'w>> {
        ManuallyDrop::new(Team::split_off(world, self.members, self.rank, slot, self.same_slot))
    }
}

impl Team<'_> {
    /// Notes that its split has succeeded, with the `serial` number that the members agreed on.
    pub(crate) fn record_split(&self, serial: u32) {
        let (members, rank, same_slot) = (self.members, self.rank(), self.has_same_slot());
        let slot = &self.world.slots[self.slot];
        slot.serial.store(serial, Relaxed);
        *self.world.lock(&slot.record) = Some(TeamRecord {
            members,
            rank,
            same_slot,
            serial,
            stage: Stage::Open,
            asked_by: None,
        });
    }

    /// Notes that this PE has destroyed the team.
    pub(crate) fn record_drop(&self) {
        let slot = &self.world.slots[self.slot];
        if let Some(record) = &mut *self.world.lock(&slot.record) {
            let is_in_step =
                record.stage == Stage::Closed || slot.state.load(Acquire) == Slot::FREE;
            self.write_mark(is_in_step);
            record.stage = if is_in_step { Stage::Destroyed } else { Stage::Lost };
        }
    }

    /// Makes its later collectives fail at once, naming `pe`. It does nothing while one is under way.
    fn close(&self, serial: u32, pe: usize) {
        let slot = &self.world.slots[self.slot];
        let (mut record, mut error) = (self.world.lock(&slot.record), slot.missing_member.lock());
        if let Some(record) =
            record.as_mut().filter(|it| (it.stage, it.serial) == (Stage::Open, serial))
            && slot.state.compare_exchange(Slot::FREE, Slot::BROKEN, Acquire, Relaxed).is_ok()
        {
            (record.stage, *error) = (Stage::Closed, Some(Error::TeamAbandoned { pe }));
            self.write_mark(true);
        }
    }

    /// Whether every member has abandoned the team with nothing in flight, so that none can write
    /// to this PE's area any more.
    fn is_deserted(&self) -> bool {
        self.pes().all(|pe| {
            let word = self.world.routes.mapped(pe, self.offset_on(pe, self.area().abandoned), 8);
            // SAFETY: an aligned, mapped word of that member's control segment.
            let mark = word.map(|word| Mark(unsafe { load(word, 8) }));
            mark.is_some_and(|mark| mark.covers(self.serial()) && !mark.has_slow_messages())
        })
    }
}

impl World<'_> {
    /// The slots that splits have taken.
    fn split_slots(&self) -> impl Iterator<Item = usize> {
        let used = self.used_slots.load(Acquire);
        (BUILT_IN_TEAMS..used.ilog2() as usize + 1).filter(move |slot| used >> slot & 1 == 1)
    }

    /// Those whose teams are at `stage`, with copies of their records.
    fn slots_at(&self, stage: Stage) -> impl Iterator<Item = (usize, TeamRecord)> {
        let records =
            self.split_slots().filter_map(|at| Some((at, (*self.lock(&self.slots[at].record))?)));
        records.filter(move |(_, record)| record.stage == stage)
    }

    fn free_slot_if(&self, number: usize, is_over: impl FnOnce(&mut TeamRecord) -> bool) {
        let slot = &self.slots[number];
        if self.lock(&slot.record).take_if(is_over).is_none() {
            return;
        }
        if slot.state.load(Acquire) != Slot::FREE {
            (*slot.suspended.lock(), *slot.missing_member.lock()) = (None, None);
            slot.state.store(Slot::FREE, Release);
        }
        self.used_slots.fetch_and(!(1 << number), Release);
    }
}

impl Run<'_> {
    /// Begins a split as [`sync`](Self::sync) would, and frees the slots of destroyed teams that no
    /// member of this team has any more.
    pub(crate) async fn sync_and_free_slots<T>(&self, outcome: Result<T>) -> Result<T> {
        let (world, parent) = (self.world, self.team);
        // The teams are chosen before the sync, and the answers are given after it. So each
        // member had made those teams by the time that it answers.
        for number in world.split_slots() {
            let record = &mut *world.lock(&world.slots[number].record);
            if let Some(record) = record.as_mut().filter(|it| it.stage == Stage::Destroyed) {
                let is_within = parent.size() == world.size()
                    || record.team(world, number).pes().all(|pe| parent.rank_of(pe).is_some());
                record.asked_by = (record.same_slot && is_within).then_some(parent.slot);
            }
        }
        let value = self.sync(outcome).await?;
        let mut vacant = MAX_FOLDED;
        for number in world.split_slots() {
            let mut may_write = true;
            world.free_slot_if(number, |record| {
                let is_over =
                    record.stage == Stage::Lost && record.team(world, number).is_deserted();
                may_write = !(is_over || matches!(record.stage, Stage::Closed | Stage::Destroyed));
                is_over
            });
            vacant &= !(u64::from(may_write) << number);
        }
        let (vacant, ()) = self.fold(Ok(()), Fold::And, vacant).await?;
        for number in world.split_slots().filter(|number| vacant >> number & 1 == 1) {
            world.free_slot_if(number, |record| record.asked_by == Some(parent.slot));
        }
        Ok(value)
    }

    /// Frees the slots of all other destroyed teams that it can. That takes a get from each member
    /// of each team, so it is for when slots have run out.
    pub(crate) async fn free_slots_by_marks(&self) -> Result<()> {
        let has_any = self.world.slots_at(Stage::Destroyed).next().is_some();
        if self.fold(Ok(()), Fold::Max, has_any.into()).await?.0 == 0 {
            return Ok(());
        }
        self.sync(self.close_abandoned_teams().await).await?;
        self.sync(self.free_deserted_slots().await).await
    }

    async fn close_abandoned_teams(&self) -> Result<()> {
        for (number, record) in self.world.slots_at(Stage::Open) {
            let team = record.team(self.world, number);
            if let Some(pe) = self.find_member(&team, |mark| mark.covers(record.serial)).await? {
                team.close(record.serial, pe);
            }
        }
        Ok(())
    }

    async fn free_deserted_slots(&self) -> Result<()> {
        for (number, record) in self.world.slots_at(Stage::Destroyed) {
            let may_write =
                |mark: Mark| !mark.covers(record.serial) || mark.may_have_stray_messages();
            if self.find_member(&record.team(self.world, number), may_write).await?.is_none() {
                // Another thread may have given the slot to a new team meanwhile.
                self.world.free_slot_if(number, |now| now.serial == record.serial);
            }
        }
        Ok(())
    }

    /// The first member of `team` that is still in the job, and whose mark `matches`.
    async fn find_member(
        &self,
        team: &Team<'_>,
        matches: impl Fn(Mark) -> bool,
    ) -> Result<Option<usize>> {
        for pe in team.pes().filter(|&pe| self.world.absence(pe).is_none()) {
            match self.task.load(team.offset_on(pe, team.area().abandoned), pe).await {
                Ok(word) if matches(Mark(word)) => return Ok(Some(pe)),
                Ok(_) | Err(Error::PeerFailed { .. } | Error::PeerFinished { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}
