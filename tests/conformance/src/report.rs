//! What a run of the suite found.

use std::fmt;

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every check held on every PE.
    Passed,
    /// It failed, with this cause.
    Failed(String),
    /// It was not run, for this reason.
    Skipped(String),
}

/// One case and its verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The case's name, such as `order/fence_orders_a_flag_behind_data`.
    pub case: &'static str,
    /// How it ended.
    pub verdict: Verdict,
}

impl Outcome {
    /// For cases of the caller's own, to be reported beside the suite's.
    pub fn new(case: &'static str, verdict: Verdict) -> Self {
        Self { case, verdict }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.verdict {
            Verdict::Passed => write!(f, "passed   {}", self.case),
            Verdict::Failed(cause) => write!(f, "FAILED   {}: {cause}", self.case),
            Verdict::Skipped(reason) => write!(f, "skipped  {}: {reason}", self.case),
        }
    }
}

/// The outcomes of a run. It is displayed as the cases that did not pass, and then
/// `N passed, N failed, N skipped`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "a failed case is reported here, and does not panic"]
pub struct Report {
    /// Each selected case, in the order run.
    pub outcomes: Vec<Outcome>,
    /// How many peers this PE reached through the transport's endpoints, not by loads and stores.
    pub unmapped_peers: usize,
}

impl Report {
    /// How many cases passed.
    pub fn passed(&self) -> usize {
        self.count(|verdict| *verdict == Verdict::Passed)
    }

    /// How many cases failed.
    pub fn failed(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Failed(_)))
    }

    /// How many cases were skipped.
    pub fn skipped(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Skipped(_)))
    }

    fn count(&self, counts: impl Fn(&Verdict) -> bool) -> usize {
        self.outcomes.iter().filter(|outcome| counts(&outcome.verdict)).count()
    }

    /// `N passed, N failed, N skipped`.
    pub fn summary(&self) -> String {
        format!("{} passed, {} failed, {} skipped", self.passed(), self.failed(), self.skipped())
    }

    /// Panics with the report, unless some case passed and none failed.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failed() == 0 && self.passed() > 0, "\n{self}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for outcome in self.outcomes.iter().filter(|outcome| outcome.verdict != Verdict::Passed) {
            writeln!(f, "{outcome}")?;
        }
        f.write_str(&self.summary())
    }
}
