//! What `farput run` and its PEs tell each other, through local datagram sockets.
//!
//! Only the launcher sees a PE end before it has called anyone, and only the PEs know which of
//! several failures caused the others.

use std::io;

use crate::wire::{Name, digest, random};

const FAILURES: &[u8] = b"failures";
const REPRIEVE: &[u8] = b"reprieve";

/// How the name of a job of `farput run` begins. A random part follows, and a tag for each launcher
/// that is outside the job.
const PREFIX: &str = "farput-run-";

fn name(job: &str, topic: &[u8]) -> [u8; 16] {
    digest(&[job.as_bytes(), topic])
}

/// The tags of the launchers outside `job`, or `None` if `farput run` did not name it.
pub(crate) fn outer_tags(job: &str) -> Option<&str> {
    Some(job.strip_prefix(PREFIX)?.split_once('+')?.1)
}

/// Whether the launcher of `job` says that the process of `pe` has ended.
pub(crate) fn has_ended(job: &str, pe: usize) -> bool {
    Name::is_held(name(job, &pe.to_le_bytes()))
}

/// Tells the launcher of `job` that `pe` has failed.
pub(crate) fn report_failure(job: &str, pe: usize) {
    Name::send(name(job, FAILURES), &pe.to_le_bytes());
}

fn reprieve(job: &str, pe: usize) -> [u8; 16] {
    name(job, &[REPRIEVE, &pe.to_le_bytes()].concat())
}

/// While it lives, `farput run` does not stop this PE after a failure. It is for a PE that is
/// ending by itself, and may have to wait for the reader of its output.
#[derive(Debug)]
pub struct Reprieve {
    _name: Name,
}

impl Reprieve {
    /// Gives none under another launcher, or if this PE has one already.
    pub fn ask() -> Option<Self> {
        let job = std::env::var("FARPUT_JOB").ok().filter(|job| outer_tags(job).is_some())?;
        let pe = std::env::var("FARPUT_RANK").ok()?.parse().ok()?;
        Some(Self { _name: Name::hold(reprieve(&job, pe)).ok()? })
    }
}

/// What `farput run` holds in order to hear from its PEs, and to tell them of one that has ended.
#[derive(Debug)]
pub struct Overseer {
    job: String,
    failures: Name,
    first_failure: Option<usize>,
    /// A socket whose name tells the waiting PEs which PE ended first.
    first_end: Option<Name>,
}

impl Overseer {
    /// Makes up the name of a new job, given [the launchers outside it](crate::launcher::outer_tags).
    pub fn new(outer_tags: &[String]) -> io::Result<Self> {
        let outer = outer_tags.join("+");
        let job = format!("{PREFIX}{}+{outer}", hex::encode(random::<16>()?));
        let failures = Name::hold(name(&job, FAILURES))?;
        Ok(Self { job, failures, first_failure: None, first_end: None })
    }

    /// The job's name, for `FARPUT_JOB`.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// Ends the wait of any PE that expects `pe` at start-up, unless `pe` only left because
    /// another failed.
    pub fn note_end(&mut self, pe: usize) -> io::Result<()> {
        if self.first_end.is_none() && self.first_failure().is_none_or(|failed| failed == pe) {
            self.first_end = Some(Name::hold(name(&self.job, &pe.to_le_bytes()))?);
        }
        Ok(())
    }

    /// Whether `pe` holds a [`Reprieve`].
    pub fn has_reprieve(&self, pe: usize) -> bool {
        Name::is_held(reprieve(&self.job, pe))
    }

    /// The first PE that a peer saw fail.
    pub fn first_failure(&mut self) -> Option<usize> {
        if self.first_failure.is_none() {
            self.first_failure = self.failures.receive().map(usize::from_le_bytes);
        }
        self.first_failure
    }
}
