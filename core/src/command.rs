//! The commands that a kernel sends to its proxy. Each ring format encodes them in its own way.

use crate::{Atomic, Peers};

/// How a signal changes its variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SignalOp {
    /// Stores the value, all at once.
    Set,
    /// Adds the value atomically.
    Add,
}

/// An update of an 8-byte variable that is delivered after a put's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// The variable, at the put's target.
    pub offset: u64,
    /// What to do to it.
    pub op: SignalOp,
    /// The value to store or add.
    pub value: u64,
}

/// What a [`Command`] asks for. Nothing in it is trusted: the proxy checks it all.
///
/// `pe` and `offset` name symmetric memory. `source`, `destination` and `result` are local
/// addresses, as the producer sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A put of the low `len` bytes of `value`, which travels in the command itself. `len` is 1, 2,
    /// 4 or 8, and `offset` is a multiple of it.
    Store {
        /// The target.
        pe: usize,
        /// Where in its symmetric memory.
        offset: u64,
        /// What to write.
        value: u64,
        /// How many bytes.
        len: usize,
    },
    /// A get of 1, 2, 4 or 8 aligned bytes, whose value goes into the [reply](Command::reply).
    Load {
        /// The target.
        pe: usize,
        /// Where in its symmetric memory.
        offset: u64,
        /// How many bytes.
        len: usize,
    },
    /// A put, and perhaps a signal after it.
    Put {
        /// The target.
        pe: usize,
        /// Where in its symmetric memory.
        offset: u64,
        /// The local address to read.
        source: u64,
        /// How many bytes.
        len: u64,
        /// The update that follows the data.
        signal: Option<Signal>,
    },
    /// A get.
    Get {
        /// The target.
        pe: usize,
        /// Where in its symmetric memory.
        offset: u64,
        /// The local address to write.
        destination: u64,
        /// How many bytes.
        len: u64,
    },
    /// An atomic. The old value goes to `result` if there is one, and otherwise into the reply.
    Atomic {
        /// The target.
        pe: usize,
        /// Where in its symmetric memory.
        offset: u64,
        /// The operation and its operands.
        atomic: Atomic,
        /// The local address for the old value.
        result: Option<u64>,
    },
    /// Orders earlier puts and atomics to each of these peers before later ones to the same PE.
    Fence(Peers),
    /// Is answered once all earlier commands to these peers are complete. Later commands do not
    /// wait for it.
    Quiet(Peers),
}

/// One entry of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Command {
    /// What to do.
    pub action: Action,
    /// Where the proxy answers, once the command's local buffer is free or its quiet is over. The
    /// ring's format decides what the number means, such as the index of a reply slot.
    pub reply: Option<u64>,
}

impl Command {
    /// A command with or without a reply.
    #[inline]
    pub const fn new(action: Action, reply: Option<u64>) -> Self {
        Self { action, reply }
    }
}

impl From<Action> for Command {
    #[inline]
    fn from(action: Action) -> Self {
        Self::new(action, None)
    }
}
