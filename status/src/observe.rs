//! Turns what the core tells of a wait into its record, and into the line of its timeout.

use std::time::{Duration, Instant};

use farput_core::{Awaited, CallKind, LongWait, Observer, Profiler, Subject, TeamKind, World};
use farput_os::thread::with_signals_blocked;

use crate::pes::Pes;
use crate::recorder::{KernelWait, Recorder, UNKNOWN_CALL, other_wait, show_number, variable};
use crate::timeouts;
use crate::wait::{Account, State, Team, Variable, Wait, Waiter};

/// A collective with at least this deadline asks who has not arrived, before it returns its timeout.
/// Shorter deadlines are those of programs that poll, for which that would take too long.
const SHORTEST_DEADLINE_TO_ASK: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(250);

/// All members may time out at once, so each asks only so many.
const MOST_ASKED: usize = 64;

impl Observer for Recorder {
    fn waiting(&self, id: usize, wait: &LongWait<'_>) {
        with_signals_blocked(|| self.record(id, describe(wait), wait.waited, false));
    }

    fn wait_ended(&self, id: usize) {
        with_signals_blocked(|| self.erase(id));
    }

    fn timed_out(&self, id: usize, long: &LongWait<'_>, after: Duration) {
        with_signals_blocked(|| {
            let described = describe(long);
            let mut wait = self.named(described.clone());
            if let Some(team) = &wait.team
                && long.blocks
                && after >= SHORTEST_DEADLINE_TO_ASK
            {
                wait.awaits = self.absentees(team, long.awaited);
            }
            self.record(id, described, after, true);
            self.note_timeout(long.awaited, after, &wait);
        });
    }

    fn profiler(&self) -> Option<&dyn Profiler> {
        self.counters.as_ref().map(|counters| counters as _)
    }
}

/// Reports a wait that is written outside the core, once it is long and until this is dropped.
#[derive(Debug)]
pub struct WaitWatch<'a> {
    recorder: &'a Recorder,
    since: Instant,
    /// What the recorder was last told, and under which id.
    told: Option<(Awaited, usize)>,
}

impl WaitWatch<'_> {
    /// Call it between polls.
    pub fn look(&mut self, world: &World<'_>, awaited: Awaited) {
        let waited = self.since.elapsed();
        if waited >= LongWait::AFTER && self.told.is_none_or(|(told, _)| told != awaited) {
            let id = self.told.map_or(std::ptr::from_ref(self).addr(), |(_, id)| id);
            self.told = Some((awaited, id));
            self.recorder.waiting(id, &LongWait::new(world, awaited, waited));
        }
    }

    /// Call it before returning a timeout, so that its message gets no line of an earlier one.
    pub fn time_out(self, awaited: Awaited, after: Duration) {
        with_signals_blocked(|| timeouts::note(awaited, after, None));
    }
}

impl Drop for WaitWatch<'_> {
    fn drop(&mut self) {
        self.told.inspect(|&(_, id)| self.recorder.wait_ended(id));
    }
}

impl Recorder {
    /// Begins to watch a wait that is written outside the core.
    pub fn watch_wait(&self) -> WaitWatch<'_> {
        WaitWatch { recorder: self, since: Instant::now(), told: None }
    }

    /// Gives the timeout of a kernel's `wait`, which the caller is about to return, its line.
    pub fn kernel_timed_out(&self, wait: KernelWait, after: Duration) {
        with_signals_blocked(|| {
            self.note_timeout(wait.awaited, after, &self.named(wait.into_wait()))
        });
    }

    fn note_timeout(&self, awaited: Awaited, after: Duration, wait: &Wait) {
        // The error itself says what such a wait is for.
        let wait = Wait { other: None, ..wait.clone() };
        let line = (wait.call != UNKNOWN_CALL).then(|| format!("PE {} in {wait}", self.pe));
        timeouts::note(awaited, after, line);
    }

    /// The members that are known not to be in the collective. The partner that has sent nothing
    /// waits for those below it, so those are asked first.
    fn absentees(&self, team: &Team, awaited: Awaited) -> Pes {
        let mut asked: Vec<usize> = team.members.iter().filter(|&pe| pe != self.pe).collect();
        asked.sort_by_key(|&pe| awaited.peer().unwrap_or(0).wrapping_sub(pe));
        asked.truncate(MOST_ASKED);
        let is_absent = |account: &Account| {
            matches!(account.state, State::Waiting | State::Running | State::Stopped)
                && account.waits.iter().all(|wait| wait.team.as_ref() != Some(team))
        };
        let accounts = asked.iter().zip(self.accounts(&asked, PATIENCE));
        accounts.filter(|(_, account)| is_absent(account)).map(|(&pe, _)| pe).collect()
    }
}

/// The record of a wait, without the names that [`Recorder::named`] fills in.
fn describe(long: &LongWait<'_>) -> Wait {
    let by = if long.blocks { Waiter::Thread } else { Waiter::Future };
    let call = long.call.map(CallKind::name);
    let plain = Wait::new(by, call.unwrap_or(UNKNOWN_CALL));
    let team = |kind: &str, members, id, key| Some(Team { kind: kind.into(), members, id, key });
    match long.subject {
        Subject::Variable(awaited) => {
            let show = |bits| show_number(bits, awaited.size, awaited.kind);
            let (wanted, seen) = (show(awaited.wanted), awaited.seen.map(show));
            let unnamed = variable(awaited.offset, awaited.compare, wanted, seen);
            let variable = Variable { size: Some(awaited.size), among: awaited.among, ..unnamed };
            Wait { variable: Some(variable), ..plain }
        }
        Subject::Lock(offset) if matches!(long.awaited, Awaited::Lock { .. }) => {
            let awaits = long.awaited.peer().into_iter().collect();
            Wait { lock: Some(offset.to_string()), awaits, ..plain }
        }
        Subject::Team(outline) => {
            let members = outline.pes(long.world).collect();
            let team = match outline.kind {
                TeamKind::World => team("world", members, 0, None),
                TeamKind::Split { slot, serial } => {
                    let id = u64::from(serial) << 8 | slot.map_or(0xff, |slot| slot as u64);
                    team("split", members, id, None)
                }
                TeamKind::ActiveSet { key } => {
                    team(Team::ACTIVE_SET, members, key, (key != 0).then(String::new))
                }
                _ => team("shared", members, 0, None),
            };
            Wait { team, ..plain }
        }
        _ if long.call == Some(CallKind::Finish) => {
            Wait { team: team(Team::JOB, (0..long.world.size()).collect(), 0, None), ..plain }
        }
        _ => other_wait(by, call, long.awaited),
    }
}
