//! What a PE is doing, as it tells others and as a report shows it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::pes::Pes;

/// What is known of a PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Some thread, future or kernel of it is in a long wait.
    Waiting,
    /// It is alive, and in no long wait of farput's.
    Running,
    /// A signal or a debugger has stopped its process.
    Stopped,
    /// It did not answer in time.
    Silent,
    /// It has left the job.
    Finished,
    /// It has died, or has given up.
    Failed,
}

impl State {
    /// What to say of PEs in this state, after "is" or "are".
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Running => "not in a wait: computing, polling, or blocked outside farput",
            Self::Stopped => "stopped by a signal or a debugger",
            Self::Silent => "not answering: stopped, very busy or cut off",
            Self::Finished => "no longer in the job",
            Self::Failed => "gone, after failing",
        }
    }
}

/// What it is that waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Waiter {
    /// A thread of the host.
    Thread,
    /// A future.
    Future,
    /// A kernel.
    Kernel,
}

/// A variable that does not yet satisfy a wait.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Variable {
    /// Its symbol, such as `flags[3]`, or its place, such as `heap+0x40`.
    pub name: String,
    /// Its symmetric offset.
    pub offset: u64,
    /// Its size in bytes. A kernel does not say.
    pub size: Option<u8>,
    /// The value that it holds, if that could be read.
    pub seen: Option<String>,
    /// The comparison, such as `>=`.
    pub compare: String,
    /// The value that it is compared with.
    pub wanted: String,
    /// How many variables the call was given.
    pub among: usize,
}

/// The team of a collective.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Team {
    /// `world`, `shared`, `split` or `active set`, or `job` for the wait of `finish`.
    pub kind: String,
    /// Its PEs.
    pub members: Pes,
    /// What tells it from other teams of that kind and those members. For an active set that is its
    /// key, or 0.
    pub id: u64,
    /// An active set's key as the program knows it, such as `pSync sync_a`.
    pub key: Option<String>,
}

impl Team {
    pub(crate) const ACTIVE_SET: &str = "active set";
    pub(crate) const JOB: &str = "job";
}

/// One wait, or several of one PE that are alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// What it is that waits.
    pub by: Waiter,
    /// The call, such as `barrier` or `wait_until`.
    pub call: String,
    /// For a wait on variables, one that is not ready.
    pub variable: Option<Variable>,
    /// For a collective, its team.
    pub team: Option<Team>,
    /// For a lock, the name of its word.
    pub lock: Option<String>,
    /// For any other wait, what it is for.
    pub other: Option<String>,
    /// The PEs that it needs: the members that have not arrived, a lock's holder, or the target of
    /// a transfer. A variable has none, since any PE could set it.
    pub awaits: Pes,
    /// For a kernel, the first block that waits, and the thread within it.
    pub block_and_thread: Option<(u32, u32)>,
    /// How many threads, futures or blocks of a PE wait like this.
    pub count: usize,
    /// How long the longest of them has waited, in milliseconds.
    pub waited_ms: u64,
}

impl Wait {
    pub(crate) fn new(by: Waiter, call: &str) -> Self {
        Self {
            by,
            call: call.into(),
            variable: None,
            team: None,
            lock: None,
            other: None,
            awaits: Pes::default(),
            block_and_thread: None,
            count: 1,
            waited_ms: 0,
        }
    }

    /// The wait without its duration, for finding those that are alike.
    pub(crate) fn timeless(&self) -> Self {
        Self { waited_ms: 0, ..self.clone() }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.by, self.block_and_thread) {
            (_, Some((block, thread))) => write!(f, "kernel, block {block}, thread {thread}: ")?,
            (Waiter::Kernel, _) => f.write_str("kernel: ")?,
            (Waiter::Future, _) => f.write_str("future: ")?,
            (Waiter::Thread, _) => {}
        }
        f.write_str(&self.call)?;
        let (awaits, has) = (self.awaits.named(), self.awaits.agree("has", "have"));
        if let Some(Variable { name, seen, compare, wanted, among, .. }) = &self.variable {
            write!(f, " {name} {compare} {wanted}")?;
            seen.iter().try_for_each(|seen| write!(f, ", but it is {seen}"))?;
            if *among > 1 {
                write!(f, " (one of {among} variables)")?;
            }
        }
        if let Some(Team { kind, members, key, .. }) = &self.team {
            match kind.as_str() {
                Team::JOB => {}
                "world" => f.write_str(" of the world team")?,
                Team::ACTIVE_SET => write!(f, " of the active set of {}", members.named())?,
                _ => write!(f, " of the {kind} team of {}", members.named())?,
            }
            key.iter().try_for_each(|key| write!(f, " with {key}"))?;
            if !self.awaits.is_empty() {
                write!(f, ": {awaits} {has} not arrived")?;
            }
        }
        if let Some(name) = &self.lock {
            write!(f, " {name}")?;
            if !self.awaits.is_empty() {
                write!(f, ", which {awaits} holds")?;
            }
        }
        self.other.iter().try_for_each(|other| write!(f, ": waiting for {other}"))?;
        if self.count > 1 {
            write!(f, " ({} more alike)", self.count - 1)?;
        }
        Ok(())
    }
}

/// One PE's answer to a survey, or what is known of a PE that gave none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Account {
    pub state: State,
    pub host: Option<String>,
    pub process: Option<u32>,
    pub waits: Vec<Wait>,
}

impl Account {
    pub fn of_absent(state: State, process: Option<u32>) -> Self {
        Self { state, host: None, process, waits: Vec::new() }
    }
}

/// PEs that are doing the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// The PEs.
    pub pes: Pes,
    /// The state of each.
    pub state: State,
    /// The waits of each, with the time of the PE that has waited longest.
    pub waits: Vec<Wait>,
}
