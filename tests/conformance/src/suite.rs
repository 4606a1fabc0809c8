//! Running cases, and agreeing on how each went.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farput_core::{Bootstrap, Context, Reduction, Result, Slice, Symmetric, Team};

use crate::cases::{self, Case};
use crate::trial::{Stop, Trial};
use crate::{Fixture, Outcome, Report, Verdict};

/// The most bytes of a cause that reach the other PEs.
const CAUSE_BYTES: usize = 400;

/// Which cases to run, and how hard. All PEs must use the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    cases: Vec<&'static Case>,
    quick: bool,
    deadline: Duration,
}

impl Default for Suite {
    fn default() -> Self {
        Self { cases: cases::all().collect(), quick: false, deadline: Duration::from_secs(60) }
    }
}

impl Suite {
    /// Every case, at full size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only the cases whose names contain one of `parts`, whatever its case.
    pub fn only<S: AsRef<str>>(mut self, parts: impl IntoIterator<Item = S>) -> Self {
        let parts: Vec<String> =
            parts.into_iter().map(|part| part.as_ref().trim().to_lowercase()).collect();
        self.cases.retain(|case| parts.iter().any(|part| case.name.contains(part)));
        self
    }

    /// Whether to use fewer rounds and less data, for a very slow network.
    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }

    /// How long any one call may wait before its case fails. It is a minute at first.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The names of the selected cases, in order.
    pub fn cases(&self) -> impl ExactSizeIterator<Item = &'static str> {
        self.cases.iter().map(|case| case.name)
    }

    /// Runs the cases on `context`, and calls `progress` after each. Every PE of the job calls it,
    /// and they get the same verdicts unless they can no longer reach each other.
    ///
    /// A call that fails leaves the PEs out of step, so the cases after it are skipped and the job
    /// should end. The suite uses up to 8 MiB of heap, and gives it back.
    pub fn run(
        &self,
        context: Context<'_>,
        fixture: &dyn Fixture,
        mut progress: impl FnMut(&Outcome),
    ) -> Report {
        let context = context.within(self.deadline);
        let mut report = Report {
            outcomes: Vec::new(),
            unmapped_peers: context.size() - context.team_shared().size(),
        };
        let mut record = |case: &'static str, verdict: Verdict| {
            let outcome = Outcome { case, verdict };
            progress(&outcome);
            report.outcomes.push(outcome);
        };
        let mut runner = Runner::new(self, context).map_err(|error| {
            record("suite/start", Verdict::Failed(format!("PE {}: {error}", context.pe())));
            "suite/start"
        });
        for case in &self.cases {
            let (ending, cause) = match &mut runner {
                Ok(runner) => runner.run(case, fixture),
                Err(lost) => (Ending::Skipped, format!("the PEs are out of step since {lost}")),
            };
            if ending >= Ending::TimedOut {
                runner = Err(case.name);
            }
            record(case.name, ending.verdict(cause));
        }
        if let Ok(Err(error)) = runner.map(Runner::close) {
            record("suite/end", Verdict::Failed(format!("PE {}: {error}", context.pe())));
        }
        report
    }
}

/// How a case ended on one PE. If PEs differ, the variant that comes last here is reported, since it
/// is the likeliest cause of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Passed,
    Skipped,
    /// A check failed, but the PEs are still in step. After the endings below, they are not.
    CheckFailed,
    TimedOut,
    Broken,
}

impl Ending {
    const ALL: [Self; 5] =
        [Self::Passed, Self::Skipped, Self::CheckFailed, Self::TimedOut, Self::Broken];

    fn verdict(self, cause: String) -> Verdict {
        match self {
            Self::Passed => Verdict::Passed,
            Self::Skipped => Verdict::Skipped(cause),
            Self::CheckFailed | Self::TimedOut | Self::Broken => Verdict::Failed(cause),
        }
    }
}

/// What one PE keeps from case to case.
struct Runner<'a> {
    suite: &'a Suite,
    context: Context<'a>,
    /// A team of all PEs that no case uses, so it still works after a case has timed out.
    verdict_team: Team<'a>,
    worst_ending: Symmetric<'a, u8>,
    arena: Symmetric<'a, u8>,
}

impl<'a> Runner<'a> {
    fn new(suite: &'a Suite, context: Context<'a>) -> Result<Self> {
        let verdict_team = context.split_strided(&context.team_world(), 0, 1, context.size())?;
        let verdict_team = verdict_team.expect("every PE is a member");
        let worst_ending = context.alloc(1)?;
        let wanted = if suite.quick { 512 << 10 } else { 6 << 20 };
        let arena = wanted.min(context.heap_usage().largest_free / 2) as usize;
        let arena = context.alloc_zeroed(arena)?;
        Ok(Self { suite, context, verdict_team, worst_ending, arena })
    }

    fn close(self) -> Result<()> {
        self.context.free(self.arena)?;
        self.context.free(self.worst_ending)?;
        self.context.quiet()
    }

    fn run(&mut self, case: &Case, fixture: &dyn Fixture) -> (Ending, String) {
        let (ending, cause) = self.run_here(case, fixture);
        let cause = match ending {
            Ending::Passed | Ending::Skipped => cause,
            _ => format!("PE {}: {cause}", self.context.pe()),
        };
        self.agree(ending, &cause).unwrap_or_else(|error| {
            let failure = format!("PE {}: no verdict was agreed: {error}", self.context.pe());
            (Ending::Broken, if ending >= Ending::CheckFailed { cause } else { failure })
        })
    }

    fn run_here(&self, case: &Case, fixture: &dyn Fixture) -> (Ending, String) {
        let trial = Trial {
            ctx: self.context,
            me: self.context.pe(),
            pes: self.context.size(),
            fixture,
            quick: self.suite.quick,
            deadline: self.suite.deadline,
            arena: Slice::from(&self.arena),
            used: 0.into(),
            first_failed_check: Default::default(),
        };
        let ran = catch_unwind(AssertUnwindSafe(|| match (case.run)(&trial) {
            Err(stop @ Stop::Error(..)) => Err(stop),
            ran => {
                trial.barrier()?;
                self.context.write(&self.arena, &vec![0; trial.used.load(Relaxed)])?;
                ran
            }
        }));
        match (ran, trial.first_failed_check.get().cloned()) {
            (Ok(Ok(())), None) => (Ending::Passed, String::new()),
            (Ok(Err(Stop::Skip(reason))), None) => (Ending::Skipped, reason),
            (Ok(Ok(()) | Err(Stop::Skip(_))), Some(wrong)) => (Ending::CheckFailed, wrong),
            (_, Some(wrong)) => (Ending::Broken, wrong),
            (Ok(Err(Stop::Error(error, place))), None) => {
                let timed_out = matches!(error, farput_core::Error::Timeout { .. });
                let ending = if timed_out { Ending::TimedOut } else { Ending::Broken };
                (ending, format!("{error} (at {place})"))
            }
            (Err(panic), None) => (Ending::Broken, panic_text(&*panic)),
        }
    }

    /// Returns the worst ending of any PE, and the cause that the first such PE gives.
    fn agree(&self, ending: Ending, cause: &str) -> Result<(Ending, String)> {
        // The deadline is longer, since other PEs may still be waiting for this one in the case.
        let context = self.context.within(self.suite.deadline.saturating_mul(3));
        let mut worst = [ending as u8];
        context.write(&self.worst_ending, &worst)?;
        context.reduce(
            &self.verdict_team,
            &self.worst_ending,
            &self.worst_ending,
            Reduction::Max,
        )?;
        context.read(&mut worst, &self.worst_ending)?;
        let worst = *Ending::ALL.get(usize::from(worst[0])).unwrap_or(&Ending::Broken);
        if worst.max(ending) < Ending::CheckFailed {
            return Ok((worst, cause.to_owned()));
        }
        let mut mine = if ending == worst { cause.as_bytes().to_vec() } else { Vec::new() };
        mine.resize(CAUSE_BYTES, 0);
        let mut all = vec![0; CAUSE_BYTES * context.size()];
        context.bootstrap(&self.verdict_team).all_gather(&mine, &mut all)?;
        let first = all.chunks(CAUSE_BYTES).find(|cause| cause[0] != 0).unwrap_or(cause.as_bytes());
        Ok((worst.max(ending), String::from_utf8_lossy(first).trim_end_matches('\0').to_owned()))
    }
}

pub(crate) fn panic_text(panic: &(dyn std::any::Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!("panicked: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default())
}
