//! The links between the GPUs of a communicator.

use std::fmt;

/// The fastest way between two members' GPUs, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// Each maps the other's device memory.
    Device,
    /// Both map the same pinned host memory.
    Host,
    /// A host thread on each side sends from its host memory to the other's.
    Network,
}

/// Makes communicators use slower links than they could, so that one GPU can test them all
/// (`FARPUT_TOPOLOGY`). It divides the PEs into runs of consecutive numbers, starting at PE 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    mapped: usize,
    machine: usize,
}

impl Topology {
    /// The machines as they are.
    pub const REAL: Self = Self::runs(usize::MAX, usize::MAX);
    /// No GPU maps another.
    pub const HOST: Self = Self::runs(1, usize::MAX);
    /// Each PE is on a machine of its own.
    pub const NETWORK: Self = Self::runs(1, 1);

    const NAMED: [(&str, Self); 3] =
        [("auto", Self::REAL), ("host", Self::HOST), ("network", Self::NETWORK)];

    /// Only runs of `mapped` PEs map each other's GPUs, and only runs of `machine` share host memory.
    pub const fn runs(mapped: usize, machine: usize) -> Self {
        Self { mapped, machine }
    }

    /// The topology that is called `auto`, `host` or `network`.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMED.iter().find(|(known, _)| *known == name).map(|(_, named)| *named)
    }

    /// The best link that it allows between two PEs.
    pub(crate) fn allows(self, one: usize, other: usize) -> Link {
        match [self.mapped, self.machine].map(|run| one / run == other / run) {
            [true, true] => Link::Device,
            [false, true] => Link::Host,
            _ => Link::Network,
        }
    }
}

impl Default for Topology {
    fn default() -> Self {
        Self::REAL
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [mapped, machine] =
            [self.mapped, self.machine].map(|run| run.min(farput_core::MAX_PES));
        match Self::NAMED.iter().find(|(_, named)| named == self) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "{mapped},{machine}"),
        }
    }
}
