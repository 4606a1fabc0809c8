//! Detects that a member has abandoned a team, by destroying it or by giving up on a collective.
//!
//! A drop cannot communicate, so such a member only writes the team's serial number into its own
//! area. A member that has waited a long time for its message reads that word.

mod slots;

use core::pin::pin;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{Poll, Waker, ready};
use core::time::Duration;

use super::Run;
use crate::link::Work;
use crate::memory::{load, store};
use crate::{Completion, Peers, Result, Team, Transfer};
pub(crate) use slots::TeamRecord;

/// How often a waiting member reads that word.
const PERIOD: Duration = Duration::from_millis(200);

/// That word: the serial number plus 1 of the last team that the member has abandoned in the slot,
/// and two flags.
#[derive(Clone, Copy)]
struct Mark(u64);

impl Mark {
    const SLOW_MESSAGES: u64 = 1;
    const OUT_OF_STEP: u64 = 2;
    const FLAG_BITS: u32 = 2;

    /// Whether the member has abandoned the team of this `serial`. A slot's serial numbers only rise.
    fn covers(self, serial: u32) -> bool {
        self.0 >> Self::FLAG_BITS > u64::from(serial)
    }

    /// Whether the member's messages may arrive after it has sent them, by a network or a ring.
    fn has_slow_messages(self) -> bool {
        self.0 & Self::SLOW_MESSAGES != 0
    }

    /// Whether one may still arrive even at a member that has ended all its collectives.
    fn may_have_stray_messages(self) -> bool {
        self.has_slow_messages() && self.0 & Self::OUT_OF_STEP != 0
    }
}

impl Team<'_> {
    fn serial(&self) -> u32 {
        self.world.slots[self.slot].serial.load(Relaxed)
    }

    /// Marks the team after a collective that did not end in step.
    #[cold]
    pub(crate) fn mark_abandoned(&self) {
        self.write_mark(false);
    }

    /// Lets the other members see that this one will send them nothing more on this team.
    fn write_mark(&self, is_in_step: bool) {
        if self.key.is_none() {
            let (world, slot) = (self.world, &self.world.slots[self.slot]);
            let is_slow = world.is_networked() || slot.used_ring.load(Relaxed);
            let mark = (u64::from(self.serial()) + 1) << Mark::FLAG_BITS
                | if is_slow { Mark::SLOW_MESSAGES } else { 0 }
                | if is_in_step { 0 } else { Mark::OUT_OF_STEP };
            // SAFETY: an aligned word of the control segment.
            unsafe { store(world.control_address(self.area().abandoned), mark, 8) };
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
            (Question::Abandoned, Ok(word)) if Mark(word).covers(self.team.serial()) => {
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
