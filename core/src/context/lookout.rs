//! What a call tells the [`Observer`](crate::Observer) and the [`Profiler`].

use core::cell::Cell;
use core::time::Duration;

use super::Context;
use super::task::Task;
use crate::collective::Call;
use crate::link::Work;
use crate::{
    Awaited, AwaitedVariable, CallKind, Cost, LongWait, Profiler, Result, Segment, Subject, Team,
    Traffic, Transfer,
};

/// What a [`Task`] is doing for the program.
#[derive(Debug, Default)]
pub(crate) struct Purpose {
    call: Cell<Option<CallKind>>,
    /// Whether the profiler has counted the call. Some calls wait in several stretches.
    is_counted: Cell<bool>,
    subject: Cell<Subject>,
    /// The bytes that it has moved, if there is a profiler.
    bytes: Cell<u64>,
}

impl Task<'_> {
    /// Says what the program has called, unless this is a step of a call that has said so already.
    #[inline(always)]
    pub(crate) fn begin(&self, call: CallKind) {
        if self.purpose.call.get().is_none() {
            self.purpose.call.set(Some(call));
        }
    }

    /// Says that this is a collective of `team`, even if it began with a quiet.
    #[inline]
    pub(crate) fn begin_collective(&self, call: Call, team: &Team<'_>) {
        let purpose = &self.purpose;
        if !matches!(purpose.subject.replace(Subject::Team(team.outline())), Subject::Team(_)) {
            purpose.call.set(Some(kind_of(call)));
            purpose.is_counted.set(false);
        }
    }

    /// Says what the call is about. `subject` runs once, and for variables again after each report.
    #[inline(always)]
    pub(crate) fn describe(&self, subject: impl FnOnce() -> Subject) {
        if matches!(self.purpose.subject.get(), Subject::None) {
            self.purpose.subject.set(subject());
        }
    }

    /// Counts checked `work`. It then does the work with loads and stores if only the profiler has
    /// kept the context from that, and says whether it did.
    ///
    /// # Safety
    ///
    /// Its buffer is valid.
    #[cold]
    pub(super) unsafe fn count_and_try_mapped(&self, work: &Work) -> bool {
        let world = self.context.world;
        // Of what goes to a control segment, only a collective's puts carry the program's data.
        let is_data = Segment::window_of(work.offset) != 0
            || (matches!(work.transfer, Transfer::Put { .. })
                && matches!(self.purpose.subject.get(), Subject::Team(_)));
        if is_data {
            self.count_traffic(Traffic::of(world, work, false));
        }
        // SAFETY: the work is checked, and the caller vouches for its buffer. With no network and
        // no ring, nothing is ever in flight that the work would have to follow.
        self.context.is_direct() && !world.is_networked() && unsafe { work.try_mapped(world) }
    }

    /// Adds `traffic` to this call's bytes, if there is a profiler.
    #[inline]
    pub(super) fn count_traffic(&self, traffic: Traffic) {
        let Some(profiler) = self.context.state.profiler else { return };
        self.purpose.bytes.set(self.purpose.bytes.get() + traffic.bytes);
        // What goes through a ring is counted by its proxy.
        if self.context.is_direct() {
            profiler.traffic(traffic);
        }
    }

    /// The task stays in one place while it waits, so no other has its address.
    pub(super) fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    fn long_wait(&self, awaited: Awaited, waited: Duration) -> LongWait<'_> {
        let mut subject = self.purpose.subject.get();
        if let Subject::Variable(variable) = &mut subject {
            variable.seen = self.context.read_awaited(variable).ok();
            // The next poll describes it afresh, since another of a set may be the unmet one by now.
            self.purpose.subject.take();
        }
        let (world, call) = (self.context.world, self.purpose.call.get());
        LongWait { world, call, awaited, subject, waited, blocks: self.blocks }
    }
}

fn kind_of(call: Call) -> CallKind {
    match call {
        Call::Sync => CallKind::Barrier,
        Call::Broadcast => CallKind::Broadcast,
        Call::Collect => CallKind::Collect,
        Call::FixedCollect => CallKind::FixedCollect,
        Call::AllToAll | Call::UnevenAllToAll => CallKind::AllToAll,
        Call::Reduce => CallKind::Reduce,
        Call::ReduceScatter => CallKind::ReduceScatter,
        Call::AllGather => CallKind::SetUp,
        Call::Allocate => CallKind::Alloc,
        Call::Resize => CallKind::Realloc,
        Call::Free => CallKind::Free,
        Call::Split => CallKind::Split,
        Call::AddSegment => CallKind::AddSegment,
        Call::RemoveSegment => CallKind::RemoveSegment,
        Call::InclusiveScan | Call::ExclusiveScan => CallKind::Scan,
    }
}

/// Watches one task while something polls it. Dropping this reports the end of the wait.
pub(super) struct Lookout<'t> {
    task: &'t Task<'t>,
    /// When it first looked at the clock, and how long after that the next report is due.
    clock: Option<(Duration, Duration)>,
    /// What the observer was last told: the awaited peer, and a variable's offset and value.
    told: Option<(Awaited, u64, Option<u64>)>,
}

impl<'t> Lookout<'t> {
    #[inline(always)]
    pub(super) fn new(task: &'t Task<'t>) -> Self {
        if let Some(profiler) = task.context.state.profiler
            && task.blocks
        {
            profiler.enter();
        }
        Self { task, clock: None, told: None }
    }

    /// Whether a blocking wait should [`look`](Self::look) after this many pauses. Reading the
    /// clock costs more than a poll, so most do not.
    #[inline(always)]
    pub(super) fn is_due(&self, rounds: u32) -> bool {
        rounds % 64 == 63 || (rounds == 0 && self.task.context.state.profiler.is_some())
    }

    /// Tells the observer of a wait that has become long, or has changed since.
    #[inline(never)]
    pub(super) fn look(&mut self, now: Duration) {
        let (since, due) = self.clock.get_or_insert((now, LongWait::AFTER));
        let waited = now.saturating_sub(*since);
        if waited >= *due {
            *due = waited + LongWait::AFTER;
            self.report(waited);
        }
    }

    #[cold]
    fn report(&mut self, waited: Duration) {
        let Some(observer) = self.task.context.world.wait.observer() else { return };
        let wait = self.task.long_wait(self.task.culprit(), waited);
        let gist = match wait.subject {
            Subject::Variable(variable) => (wait.awaited, variable.offset, variable.seen),
            _ => (wait.awaited, 0, None),
        };
        if self.told.replace(gist) != Some(gist) {
            observer.waiting(self.task.id(), &wait);
        }
    }

    /// The error of a wait whose deadline has passed.
    #[cold]
    pub(super) fn time_out(&mut self, after: Duration) -> crate::Error {
        let awaited = self.task.culprit();
        if let Some(observer) = self.task.context.world.wait.observer() {
            self.told = None;
            observer.timed_out(self.task.id(), &self.task.long_wait(awaited, after), after);
        }
        crate::Error::Timeout { awaited, after }
    }

    #[cold]
    fn end(&self) {
        let Task { context: Context { world, state, .. }, purpose, .. } = self.task;
        if let Some(observer) = world.wait.observer().filter(|_| self.told.is_some()) {
            observer.wait_ended(self.task.id());
        }
        let Some(profiler) = state.profiler else { return };
        let waited = self.clock.map(|(since, _)| world.wait.now().saturating_sub(since));
        let cost = Cost { bytes: purpose.bytes.take(), waited: waited.unwrap_or_default() };
        if !self.task.blocks {
            // Other tasks have run on this thread meanwhile, and were no part of this call.
            profiler.enter();
        }
        let call = purpose.call.get();
        profiler.leave(call, call.is_some() && !purpose.is_counted.replace(true), cost);
    }
}

impl Drop for Lookout<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.told.is_some() || self.task.context.state.profiler.is_some() {
            self.end();
        }
    }
}

/// Counts a blocking call that has no task of its own, or several, when it is dropped.
pub(crate) struct Counted<'a>(&'a dyn Profiler, CallKind);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.leave(Some(self.1), true, Cost::default());
    }
}

impl<'a> Context<'a> {
    /// Counts a call that lasts as long as the result does, if there is a profiler.
    #[inline(always)]
    pub(crate) fn counted(&self, call: CallKind) -> Option<Counted<'a>> {
        let profiler = self.state.profiler?;
        profiler.enter();
        Some(Counted(profiler, call))
    }

    fn read_awaited(&self, variable: &AwaitedVariable) -> Result<u64> {
        let offset = variable.offset;
        match variable.size {
            1 => self.observe_at::<u8>(offset).map(u64::from),
            2 => self.observe_at::<u16>(offset).map(u64::from),
            4 => self.observe_at::<u32>(offset).map(u64::from),
            _ => self.observe_at(offset),
        }
    }
}
