//! Which of several launchers is the innermost.
//!
//! Launchers pass their variables down, so a process may hold those of several. An outer
//! launcher's were already there in a more distant ancestor than an inner one's. `farput run` also
//! records, in its job's name, which launchers are outside it.

use farput_os::Environment;

use super::kinds::{KINDS, Kind, Style};
use super::lineage::Process;
use crate::Config;
use crate::overseer;
use crate::wire::digest;
use crate::{Error, Result};

/// A launcher whose variables this process has.
#[derive(Debug)]
pub(super) struct Present {
    pub kind: &'static Kind,
    /// Its place in [`KINDS`]. A lower one wins if nothing else shows which launcher is the inner.
    priority: usize,
    pub signature: String,
    size: Option<usize>,
}

impl Present {
    /// A short name for its signature.
    fn tag(&self) -> String {
        hex::encode(&digest(&[self.signature.as_bytes()])[..4])
    }

    /// How many generations up its variables are found, and whether this process started with
    /// them or has set them itself. The innermost launcher has the least.
    fn age(&self, lineage: &[Process]) -> (usize, bool) {
        let has = |process: &Process| {
            self.kind.signature(|name| process.get(name)).as_ref() == Some(&self.signature)
        };
        (lineage.iter().rposition(has).unwrap_or(0), lineage.first().is_some_and(has))
    }
}

pub(super) fn present(environment: &Environment, config: &Config) -> Vec<Present> {
    let one = |(priority, kind): (usize, &'static Kind)| {
        let signature = kind.signature(|name| environment.get(name));
        if kind.style == Style::Own {
            // A program may give these settings itself.
            let given = format!("{:?} {:?} {:?}", config.rank?, config.size, config.job);
            let signature = signature.unwrap_or(given);
            return Some(Present { kind, priority, signature, size: config.size });
        }
        let size = kind.size.iter().find_map(|name| environment.get(name)?.parse().ok());
        Some(Present { kind, priority, signature: signature?, size })
    };
    KINDS.iter().enumerate().filter_map(one).collect()
}

/// The tags of the launchers that are outside a job which this process starts.
pub(super) fn outer_tags(environment: &Environment) -> Vec<String> {
    present(environment, &Config::default()).iter().map(Present::tag).collect()
}

/// The innermost of `present`, which is not empty. If its variables only repeat the size that a
/// launcher outside it gives, that one comes second, since it may offer more.
pub(super) fn innermost(
    mut present: Vec<Present>,
    config: &Config,
    lineage: &[Process],
) -> Result<(&'static Kind, Option<&'static Kind>)> {
    let outside_run = config.rank.and(config.job.as_deref()).and_then(overseer::outer_tags);
    present.retain(|launcher| !outside_run.is_some_and(|tags| tags.contains(&launcher.tag())));
    let age = |launcher: &Present| match launcher.kind.style {
        Style::Own if outside_run.is_some() => (usize::MAX, true),
        _ => launcher.age(lineage),
    };
    let least = present.iter().map(age).min().expect("farput's own settings are never removed");
    let (mut tied, outer): (Vec<_>, Vec<_>) = present.iter().partition(|p| age(p) == least);
    if tied[0].kind.style == Style::Own {
        return Ok((tied[0].kind, None));
    }

    // A launcher that works through a daemon hands on the variables of outer ones with its own.
    let starter = lineage.get(least.0 + 1).map_or("", |process| &process.name);
    let is_starter = |p: &Present| p.kind.daemons.iter().any(|name| starter.starts_with(name));
    if tied.iter().any(|launcher| is_starter(launcher)) {
        tied.retain(|launcher| is_starter(launcher) || launcher.kind.daemons.is_empty());
    }

    // Among the rest, the first is guessed. A wrong guess gives two processes one rank, which they
    // find out when they meet. But a job of one PE never meets, and any script may have set RANK and
    // WORLD_SIZE, so in those two cases sizes that differ are an error.
    let first = tied[0];
    let contradicts = |other: &Present| {
        let is_decisive = first.size == Some(1) || other.kind.style == Style::Torch;
        is_decisive && first.size.zip(other.size).is_some_and(|(one, other)| one != other)
    };
    if let Some(other) = tied.iter().find(|other| contradicts(other)) {
        return Err(conflict(first, other));
    }
    let is_repeated = |other: &&Present| {
        first.kind.may_repeat()
            && other.priority < first.priority
            && first.size.is_some()
            && other.size == first.size
    };
    let repeated = outer.into_iter().filter(is_repeated).min_by_key(|other| age(other));
    Ok((first.kind, repeated.map(|other| other.kind)))
}

fn conflict(one: &Present, other: &Present) -> Error {
    let claim = |Present { kind, size, .. }: &Present| {
        format!("{} ({}={})", kind.name, kind.size[0], size.unwrap_or(0))
    };
    Error::Start(format!(
        "the variables of nested launchers disagree, and nothing shows which is the inner one: {} \
         and {}. Unset those inherited from the outer one, or set FARPUT_RANK, FARPUT_SIZE and \
         FARPUT_JOB",
        claim(one),
        claim(other)
    ))
}
