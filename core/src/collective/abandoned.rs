//! Detects that a member has abandoned a team, by destroying it or by giving up on a collective.
//!
//! A drop cannot communicate, so such a member only writes the team's serial number into its own
//! area. A member that has waited a long time for its message reads that word.

use core::mem::ManuallyDrop;
use core::pin::pin;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::task::{Poll, Waker, ready};
use core::time::Duration;

use super::Run;
use crate::link::Work;
use crate::memory::{load, store};
use crate::team::{Members, Slot};
use crate::{Completion, Peers, Result, Team, Transfer, World};

/// How often a waiting member reads that word.
const PERIOD: Duration = Duration::from_millis(200);

/// The low bit of a member's word. It is set if messages of that member may still be in flight.
const IN_FLIGHT: u64 = 1;

/// A team that was dropped while its members were out of step. Its slot stays taken while members
/// may still write to it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retired {
    members: Members,
    rank: usize,
    same_slot: bool,
}

impl Team<'_> {
    /// A member's word is at least this once it has abandoned this team, since a slot's serial
    /// numbers only rise.
    fn abandoned_mark(&self) -> u64 {
        (u64::from(self.world.slots[self.slot].serial.load(Relaxed)) + 1) << 1
    }

    /// Lets the other members see that this one will send them nothing more on this team.
    #[cold]
    pub(crate) fn mark_abandoned(&self) {
        if self.key.is_none() {
            let (world, word) = (self.world, self.world.control_address(self.area().abandoned));
            let in_flight = world.is_networked() || world.slots[self.slot].used_ring.load(Relaxed);
            // SAFETY: an aligned word of the control segment.
            unsafe { store(word, self.abandoned_mark() | u64::from(in_flight), 8) };
        }
    }

    /// Saves what [`World::reclaim_slots`] needs, when this team is dropped while out of step.
    #[cold]
    pub(crate) fn retire(&self) {
        let (members, rank, same_slot) = (self.members, self.rank(), self.has_same_slot());
        *self.world.slots[self.slot].retired.lock() = Some(Retired { members, rank, same_slot });
    }

    /// Whether every member has abandoned the team with nothing in flight, so that none can write
    /// to this PE's area any more.
    fn is_deserted(&self) -> bool {
        self.pes().all(|pe| {
            let word = self.world.routes.mapped(pe, self.offset_on(pe, self.area().abandoned), 8);
            // SAFETY: an aligned, mapped word of that member's control segment.
            let word = word.map(|word| unsafe { load(word, 8) });
            word.is_some_and(|word| word >= self.abandoned_mark() && word & IN_FLIGHT == 0)
        })
    }
}

impl World<'_> {
    /// Frees the slots of retired teams that all their members have abandoned.
    pub(crate) fn reclaim_slots(&self) {
        for (number, slot) in self.slots.iter().enumerate() {
            let is_deserted = |&mut Retired { members, rank, same_slot }: &mut Retired| {
                let team = Team::split_off(self, members, rank, number, same_slot);
                ManuallyDrop::new(team).is_deserted()
            };
            if self.lock(&slot.retired).take_if(is_deserted).is_some() {
                (*slot.suspended.lock(), *slot.missing_member.lock()) = (None, None);
                slot.state.store(Slot::FREE, Release);
                self.used_slots.fetch_and(!(1 << number), Release);
            }
        }
    }
}

/// The state of a waiting member's check on whether another has abandoned the team. It is a state
/// machine, since a future would enlarge the future of every collective.
#[derive(Default)]
pub(super) struct Inquiry {
    /// When the next question is due.
    due: Option<Duration>,
    question: Question,
    is_asked: bool,
    /// How many times in a row the answer was yes.
    agreeing: u8,
}

#[derive(Clone, Copy, Default)]
enum Question {
    /// Whether the member has abandoned the team.
    #[default]
    Abandoned,
    /// How many messages it had sent by then.
    Sent,
}

/// The outcome of `future`, if it needs no more than one poll.
fn at_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut core::task::Context::from_waker(Waker::noop()))
}

impl Run<'_> {
    /// Advances `inquiry` without waiting. Returns whether `pe` has abandoned the team, and has no
    /// message still on the way to this PE.
    #[cold]
    pub(super) fn is_abandoned_by(&self, pe: usize, inquiry: &mut Inquiry) -> bool {
        let now = self.world.wait.now();
        if self.team.key.is_some() || now < *inquiry.due.get_or_insert(now + PERIOD) {
            return false;
        }
        let (offset, len) = match inquiry.question {
            Question::Abandoned => (self.area.abandoned, 8),
            Question::Sent => (self.area.sent_to(self.world.pe), 4),
        };
        let Poll::Ready(answer) = self.read_from(pe, offset, len, &mut inquiry.is_asked) else {
            return false;
        };
        // SAFETY: an aligned counter of the control segment.
        let taken = unsafe { load(self.world.control_address(self.area.taken_from(pe)), 4) } as u32;
        let agreeing = match (inquiry.question, answer) {
            (Question::Abandoned, Ok(word)) if word >= self.team.abandoned_mark() => {
                (inquiry.question, inquiry.is_asked) = (Question::Sent, false);
                return false;
            }
            (Question::Sent, Ok(sent)) if sent as u32 != taken.wrapping_add(1) => {
                inquiry.agreeing + 1
            }
            _ => 0,
        };
        *inquiry = Inquiry { agreeing, ..Inquiry::default() };
        // A late answer to an earlier question can land in the same cell, so two answers must
        // agree.
        agreeing >= 2
    }

    /// Polls a get of the `len` bytes on `pe` that correspond to this PE's `offset`.
    fn read_from(
        &self,
        pe: usize,
        offset: u64,
        len: usize,
        is_asked: &mut bool,
    ) -> Poll<Result<u64>> {
        let destination = self.world.control_address(self.area.answer);
        if !*is_asked {
            let get = Transfer::Get { destination, len };
            let work = Work::new(pe, self.offset_on(pe, offset), get);
            // SAFETY: the cell lasts as long as the world.
            ready!(at_once(unsafe { self.task.start(work, false) }))?;
            *is_asked = true;
        }
        ready!(at_once(self.task.flush(Peers::One(pe), Completion::Local)))?;
        // SAFETY: the cell is an aligned word.
        Poll::Ready(Ok(unsafe { load(destination, len) }))
    }
}
