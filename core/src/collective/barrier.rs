//! Barriers. Unlike other collectives they carry no data, so one that times out can be resumed.

use core::mem::ManuallyDrop;
use core::pin::pin;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::exchange::Exchange;
use super::payload::Payload;
use super::{Call, Fold, Run};
use crate::context::task::Task;
use crate::team::Slot;
use crate::{Awaited, Context, Error, Peers, Result, Team};

/// A barrier that timed out, or whose future was dropped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Suspended {
    /// Distinguishes its team from the active sets that share the slot.
    team: [usize; 4],
    exchange: Exchange,
}

fn describe(team: &Team<'_>) -> [usize; 4] {
    [team.pe_of(0), team.pe_of(team.size() - 1), team.size(), team.is_active_set().into()]
}

impl Run<'_> {
    /// Takes over this team's suspended barrier, if there is one.
    #[cold]
    pub(super) fn resume(team: &Team<'_>) -> Option<Exchange> {
        let slot = &team.world.slots[team.slot];
        let is_due = |barrier: &mut Suspended| {
            barrier.team == describe(team) && slot.state.load(Acquire) == Slot::SUSPENDED
        };
        let Suspended { exchange, .. } = team.world.lock(&slot.suspended).take_if(is_due)?;
        slot.state.store(Slot::RUNNING, Release);
        Some(exchange)
    }

    /// Runs the remaining rounds. If the future is dropped, the team's next barrier resumes them.
    async fn finish_barrier(&self, exchange: Exchange) -> Result<()> {
        let mut unfinished = Unfinished { team: self.team, exchange };
        let finished = self.finish(&mut unfinished.exchange).await;
        let exchange = ManuallyDrop::new(unfinished).exchange;
        finished?;
        let verdict = self.verdict(&exchange);
        self.end();
        verdict.map(drop)
    }

    #[inline(never)]
    fn wait_out(&self, exchange: Exchange) -> Result<()> {
        let outcome = self.task.block_on(pin!(self.finish_barrier(exchange)));
        outcome.map_err(|error| self.task.context.name_barrier_timeout(self.team, error))
    }
}

/// A barrier under way. Dropping this suspends it.
struct Unfinished<'t> {
    team: &'t Team<'t>,
    exchange: Exchange,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        let Self { team, exchange } = *self;
        // A keyed active set may be in the middle of binding a lane, which cannot be resumed.
        if team.key.is_none() {
            let suspended = Suspended { team: describe(team), exchange };
            *team.world.lock(&team.world.slots[team.slot].suspended) = Some(suspended);
        }
    }
}

impl Task<'_> {
    /// [`Context::barrier`] if `quiet`, and otherwise [`Context::sync`]. If the future is dropped,
    /// the team's next barrier goes on with this one.
    pub async fn barrier(&self, team: &Team<'_>, quiet: bool) -> Result<()> {
        team.check_owner(self.context.world)?;
        let quieted = if quiet { self.quiet(Peers::All).await } else { Ok(()) };
        let (exchange, run) = match Run::begin(self, team, Call::Sync, []) {
            Ok(run) => (run.open(quieted.as_ref().err(), Fold::Max, 0, Payload::None), run),
            Err(refusal) => {
                (Run::resume(team).ok_or(refusal)?, Run::new(self, team, Call::Sync, []))
            }
        };
        quieted.and(run.finish_barrier(exchange).await)
    }
}

impl Context<'_> {
    /// Waits until every member has called it. Their earlier local stores are then visible, but
    /// puts and atomics are not completed.
    ///
    /// After a timeout, the team's next sync or barrier goes on with this one.
    pub fn sync(&self, team: &Team<'_>) -> Result<()> {
        self.sync_reporting(team, None)
    }

    /// A sync that passes `own_error` on to all members. Among mapped members it is little more
    /// than a store and a load, so it builds a future only if it has to wait.
    #[inline(always)]
    fn sync_reporting(&self, team: &Team<'_>, own_error: Option<&Error>) -> Result<()> {
        let task = Task::blocking(*self);
        let run = match Run::begin(&task, team, Call::Sync, []) {
            Ok(run) => run,
            Err(error) => return self.resume_or(team, error),
        };
        let mut exchange = run.open(own_error, Fold::Max, 0, Payload::None);
        if run.spin_through_rounds(&mut exchange) && exchange.is_all_good() {
            run.end();
            return Ok(());
        }
        run.wait_out(exchange)
    }

    /// Adjusts a timeout error to say whether the barrier can be resumed.
    #[cold]
    pub(crate) fn name_barrier_timeout(&self, team: &Team<'_>, error: Error) -> Error {
        match error {
            _ if team.key.is_some() => self.name_collective_timeout(error),
            Error::Timeout { awaited: Awaited::Collective { pe }, after } => {
                Error::Timeout { awaited: Awaited::Barrier { pe }, after }
            }
            other => other,
        }
    }

    /// Handles a new barrier's `refusal`: resumes the team's suspended barrier if there is one, and
    /// otherwise returns the error.
    #[cold]
    fn resume_or(&self, team: &Team<'_>, refusal: Error) -> Result<()> {
        team.check_owner(self.world)?;
        let task = Task::blocking(*self);
        let exchange = Run::resume(team).ok_or_else(|| self.world.report(refusal))?;
        Run::new(&task, team, Call::Sync, []).wait_out(exchange)
    }

    /// A [`quiet`](Self::quiet) of this context, and then a [`sync`](Self::sync).
    ///
    /// After a timeout, call it again to go on waiting. The other members may have passed it
    /// already, so it need not cover operations that were started in between.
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
        match self.quiet_before_collective() {
            Ok(()) => self.sync(team),
            // No member has been told of this barrier yet, so the next one simply starts afresh.
            Err(error @ Error::Timeout { .. }) => Err(error),
            Err(error) => match self.sync_reporting(team, Some(&error)) {
                Err(timeout @ Error::Timeout { .. }) => Err(timeout),
                _ => Err(error),
            },
        }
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

    /// Completes a barrier of all PEs that timed out earlier, and does nothing if there is none. A PE
    /// calls it before it finishes, since the others may still be in that barrier.
    pub fn resume_barrier_all(&self) -> Result<()> {
        let world = self.team_world();
        let is_suspended = self.world.slots[world.slot].state.load(Acquire) == Slot::SUSPENDED;
        if is_suspended { self.sync(&world) } else { Ok(()) }
    }
}
