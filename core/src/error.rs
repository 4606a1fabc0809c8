//! The one error type of farput and of all its crates.

use core::fmt;
use core::time::Duration;

use crate::advice::{Advice, Detail, Topic};
use crate::errno::Meaning;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a job could not start, or a call failed. [`Error::loss`] says how much is lost with it.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A PE number, or a rank within a team, is too large.
    #[error("there is no PE {pe}: use a number below {size}")]
    BadPe {
        /// The number given.
        pe: usize,
        /// How many PEs or members there are.
        size: usize,
    },
    /// A range of offsets does not lie within one segment of the target.
    #[error("{len} bytes at offset {offset:#x} are not symmetric memory of PE {pe}")]
    NotSymmetric {
        /// The peer.
        pe: usize,
        /// The symmetric offset.
        offset: u64,
        /// How many bytes.
        len: u64,
    },
    /// An index or a length does not fit a symmetric object or a local slice.
    #[error("the call needs {need} elements, but the array has {len}")]
    OutOfBounds {
        /// How many elements the call needs.
        need: usize,
        /// How many there are.
        len: usize,
    },
    /// An atomic or a scalar is not at a multiple of its size.
    #[error("offset {offset:#x} is misaligned: use a multiple of {align}")]
    Misaligned {
        /// The symmetric offset.
        offset: u64,
        /// What it must be a multiple of.
        align: usize,
    },
    /// A ring holds something that is not a command.
    #[error("opcode {opcode} is not a command here: rebuild the kernel with this version's header")]
    BadOpcode {
        /// What was found.
        opcode: u32,
    },
    /// A command names a local buffer that the proxy may not touch.
    #[error("{len} bytes at address {address:#x} are not memory that the proxy was given")]
    BadBuffer {
        /// Its address, as the producer sees it.
        address: u64,
        /// How many bytes.
        len: u64,
    },
    /// An argument breaks the rule that the text states.
    #[error("{rule}{}", self.advice())]
    Invalid {
        /// The rule.
        rule: &'static str,
    },
    /// This path cannot do what was asked.
    #[error("{what} is not supported: {remedy}{}", self.advice())]
    Unsupported {
        /// What was asked.
        what: &'static str,
        /// What to change.
        remedy: &'static str,
    },
    /// More of something was needed than there is.
    #[error("{what}: {need} needed, but the limit is {limit}; {remedy}{}", self.advice())]
    Limit {
        /// What ran out.
        what: &'static str,
        /// How many were needed.
        need: u64,
        /// How many there are.
        limit: u64,
        /// What to change.
        remedy: &'static str,
    },
    /// The symmetric heap has no free block of that size.
    #[error(
        "the symmetric heap has no room for {need} bytes (its largest free block is {largest}): \
         free something, or make the heap larger{}",
        self.advice()
    )]
    HeapFull {
        /// The bytes asked for.
        need: u64,
        /// The bytes of the largest free block.
        largest: u64,
    },
    /// Two values that must agree do not.
    #[error("{what} must be the same everywhere, but both {one} and {other} were given{}", self.advice())]
    Mismatch {
        /// What must agree.
        what: &'static str,
        /// One of the values.
        one: u64,
        /// The other.
        other: u64,
    },
    /// Members of a team made different collective calls.
    #[error(
        "PE {pe} and another member made different collective calls: \
         all must make the same call, with the same objects, sizes and root"
    )]
    CallMismatch {
        /// One of the members that differ.
        pe: usize,
    },
    /// Another PE's part of a collective call failed; its own error says why.
    #[error("this collective call failed on PE {pe}, whose error gives the cause")]
    FailedElsewhere {
        /// The peer.
        pe: usize,
    },
    /// A peer died or cannot be reached.
    #[error("PE {pe} has failed; the other PEs can still be reached")]
    PeerFailed {
        /// The peer.
        pe: usize,
    },
    /// A peer is finishing, has finished or has dropped its job, while this call still needs it.
    #[error("PE {pe} has already finished its part in the job, or left it, but this call needs it")]
    PeerFinished {
        /// The peer.
        pe: usize,
    },
    /// Another member has abandoned the team of a collective.
    #[error(
        "PE {pe} has destroyed this team, or lost it in a collective that timed out or failed, \
         but this call needs it"
    )]
    TeamAbandoned {
        /// The member.
        pe: usize,
    },
    /// An earlier collective of the team was left half done on this PE.
    #[error(
        "this team is out of step since a collective on it timed out or failed: split a new one \
         from another team, or, if there is none, finish the job and start a new one"
    )]
    TeamLost,
    /// A lock's word holds something that no sequence of locks and unlocks leaves there.
    #[error(
        "this lock's word on PE {pe} was never zeroed, or was overwritten: \
         set it to 0 on every PE before its first use, and use it for nothing else"
    )]
    LockNotZeroed {
        /// The PE whose copy of the word is the lock.
        pe: usize,
    },
    /// A lock's holder timed out as it released it.
    #[error(
        "PE {pe} timed out while it released this lock: \
         try again once a quiet of that PE has completed its writes"
    )]
    UnlockTimedOut {
        /// The holder.
        pe: usize,
    },
    /// A deadline passed.
    #[error("timed out after {after:?} waiting for {awaited}{}{}", Detail(*awaited, *after), self.advice())]
    Timeout {
        /// What the call was waiting for.
        awaited: Awaited,
        /// The time that it was allowed.
        after: Duration,
    },
    /// The context gave up on operations in flight, so it takes no more.
    #[error("this context stopped after an earlier error: open a new one")]
    Stopped,
    /// This PE is no longer in the job that the handle belongs to.
    #[error("this PE has left its job: keep the job for as long as its handles are used")]
    Left,
    /// The operating system, a driver or a network library failed, and the instance cannot go on.
    #[error("{what} failed with {source_name} error {code}{}", Meaning(source_name, *code))]
    System {
        /// The call that failed.
        what: &'static str,
        /// Whose error code it is.
        source_name: &'static str,
        /// The code.
        code: i32,
    },
    /// The operating system, a driver or a network library refused a request, such as one for
    /// memory. Nothing has changed, so only this call is lost.
    #[error("{what} failed with {source_name} error {code}{}", Meaning(source_name, *code))]
    Refused {
        /// The call that failed.
        what: &'static str,
        /// Whose error code it is.
        source_name: &'static str,
        /// The code.
        code: i32,
    },
    /// A kernel asked for the whole job to end.
    #[error("a kernel of this job called global_exit({status}): exit with that status")]
    GlobalExit {
        /// The exit status that it gave.
        status: i32,
    },
    /// A setting has a value that it cannot have, or its name is misspelt.
    #[error("{0}")]
    Setting(Details),
    /// Some PEs had not arrived at the start-up deadline.
    #[error("{0}")]
    Missing(Details),
    /// Two PEs differ in something that they must share, such as a setting.
    #[error("{0}")]
    Disagreement(Details),
    /// The job cannot start, for the reason in the message.
    #[error("{0}")]
    Start(Details),
    /// The operating system refused a thread, a socket or the like.
    #[error("{0}")]
    Os(Details),
    /// Kernels could not be compiled.
    #[error("{0}")]
    Compile(Details),
    /// A device has stopped, after a kernel's bad call or a timeout that it could not undo.
    #[error("{0}")]
    DeviceStopped(Details),
}

/// How much an [`Error`] takes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Only this call.
    Call,
    /// Everything that needs this PE.
    Peer(usize),
    /// The team, whose members are no longer in step: its collectives fail from now on.
    Team,
    /// The context: operations in flight on it may or may not have happened.
    Context,
    /// The whole instance: drop it and start another.
    Instance,
}

/// Shows the message, since this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The texts by which [`Error::advice`] recognises the errors that have a [`Topic`].
pub(crate) const EMPTY_HEAP: &str = "the heap cannot be empty";
pub(crate) const HEAP_BYTES: &str = "bytes of heap";
pub(crate) const HEAP_SIZE: &str = "the heap size";
pub(crate) const USE_HOST_HEAP: &str = "use words of 8 bytes, or a heap in host memory";

impl Error {
    /// What is lost with this error.
    ///
    /// The code that makes an error decides this. Where one cause can cost more or less, it says
    /// which: by the [`Awaited`] of a timeout, by [`System`](Self::System) or
    /// [`Refused`](Self::Refused), or in the [`Details`].
    pub fn loss(&self) -> Loss {
        match *self {
            Self::PeerFailed { pe } | Self::PeerFinished { pe } => Loss::Peer(pe),
            Self::Stopped | Self::BadOpcode { .. } | Self::BadBuffer { .. } => Loss::Context,
            Self::TeamAbandoned { .. } | Self::TeamLost => Loss::Team,
            Self::Left | Self::System { .. } | Self::GlobalExit { .. } => Loss::Instance,
            Self::Timeout { awaited, .. } => awaited.loss(),
            mut other => other.details_mut().map_or(Loss::Call, |details| details.loss),
        }
    }

    /// The value of type `T` that this error was made from, if it has such [`Details`].
    pub fn details<T: core::error::Error + 'static>(mut self) -> Option<&'static T> {
        self.details_mut()?.cause.downcast_ref()
    }

    /// A system call named `what` failed with `errno`, and the instance cannot go on.
    pub const fn os(what: &'static str, errno: i32) -> Self {
        Self::System { what, source_name: "OS", code: errno }
    }

    /// Marks a refusal by the system as costing only this call. It is for code that asked for
    /// memory, a thread or the like, and has left everything as it was. Other errors are unchanged.
    #[cold]
    #[must_use]
    pub fn losing_only_the_call(self) -> Self {
        match self {
            Self::System { what, source_name, code } => Self::Refused { what, source_name, code },
            Self::Os(details) => Self::Os(Details { loss: Loss::Call, ..details }),
            other => other,
        }
    }

    fn details_mut(&mut self) -> Option<&mut Details> {
        match self {
            Self::Setting(details)
            | Self::Missing(details)
            | Self::Disagreement(details)
            | Self::Start(details)
            | Self::Os(details)
            | Self::Compile(details)
            | Self::DeviceStopped(details) => Some(details),
            _ => None,
        }
    }

    fn advice(&self) -> Advice {
        use Awaited::{Collective, Completion, Kernel, Lock, Transfer, Variable};
        Advice(match self {
            Self::HeapFull { .. }
            | Self::Invalid { rule: EMPTY_HEAP }
            | Self::Limit { what: HEAP_BYTES, .. }
            | Self::Mismatch { what: HEAP_SIZE, .. } => Some(Topic::HeapSize),
            Self::Unsupported { remedy: USE_HOST_HEAP, .. } => Some(Topic::HostHeap),
            Self::Timeout {
                awaited: Completion { .. } | Transfer { .. } | Lock { .. }, ..
            } => Some(Topic::SlowTransfer),
            Self::Timeout { awaited: Variable { .. } | Collective { .. } | Kernel, .. } => {
                Some(Topic::SlowKernel)
            }
            _ => None,
        })
    }
}

/// The cause and the loss of an error that arose above the core, where text is made at run time.
///
/// It only refers to its cause, which keeps [`Error`] small and `Copy`. [`Error::details`] gives
/// the cause back.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    cause: &'static (dyn core::error::Error + Send + Sync),
    loss: Loss,
}

impl Details {
    /// Details that show the message of `cause`.
    pub const fn new(cause: &'static (dyn core::error::Error + Send + Sync), loss: Loss) -> Self {
        Self { cause, loss }
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.cause, f)
    }
}

impl PartialEq for Details {
    fn eq(&self, other: &Self) -> bool {
        core::ptr::addr_eq(self.cause, other.cause) && self.loss == other.loss
    }
}

impl Eq for Details {}

// The cause is only ever read, so a panic cannot leave it half changed.
impl core::panic::UnwindSafe for Details {}
impl core::panic::RefUnwindSafe for Details {}

/// `Ok` if `holds`, and otherwise an error that states the broken `rule`.
#[inline]
pub fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid { rule }) }
}

/// `Ok` if an array of `len` elements has `need` of them.
#[inline]
pub fn fits(need: usize, len: usize) -> Result<()> {
    if need <= len { Ok(()) } else { Err(Error::OutOfBounds { need, len }) }
}

/// How many elements an array needs to hold `count` of them `stride` apart.
pub fn span(count: usize, stride: usize) -> Result<usize> {
    require(stride > 0, "a stride must be at least 1")?;
    Ok(count.checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(1)))
}

/// What a wait that timed out was waiting for, and from whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// Any PE to change the local variable at `offset`.
    Variable {
        /// The symmetric offset.
        offset: u64,
    },
    /// Operations to complete at `pe`.
    Completion {
        /// The peer.
        pe: usize,
    },
    /// An operation with a local buffer to complete at `pe`. The buffer could be freed only by
    /// giving that peer up, so it now counts as failed.
    Transfer {
        /// The peer.
        pe: usize,
    },
    /// `pe` to do its part of a collective.
    Collective {
        /// The peer.
        pe: usize,
    },
    /// `pe` to do its part of a barrier, which the team's next barrier resumes.
    Barrier {
        /// The peer.
        pe: usize,
    },
    /// `pe` to finish.
    Finish {
        /// The peer.
        pe: usize,
    },
    /// A lock to be released by its `holder`, if that is known.
    Lock {
        /// The PE that has it.
        holder: Option<usize>,
    },
    /// This PE's proxy to take or finish commands.
    Proxy,
    /// Kernels to end.
    Kernel,
}

impl Awaited {
    /// The PE that it names, if it names one.
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Completion { pe }
            | Self::Transfer { pe }
            | Self::Collective { pe }
            | Self::Barrier { pe }
            | Self::Finish { pe } => Some(pe),
            Self::Lock { holder } => holder,
            _ => None,
        }
    }
}

impl Awaited {
    /// What is lost when a wait for this times out.
    fn loss(self) -> Loss {
        match self {
            Self::Transfer { pe } => Loss::Peer(pe),
            Self::Collective { .. } => Loss::Team,
            Self::Finish { .. } => Loss::Instance,
            _ => Loss::Call,
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Variable { offset } => {
                write!(f, "any PE to change the variable at offset {offset:#x}")
            }
            Self::Completion { pe } => write!(f, "operations to complete at PE {pe}"),
            Self::Transfer { pe } => {
                write!(f, "a transfer with PE {pe}, which now counts as failed")
            }
            Self::Collective { pe } => write!(f, "PE {pe} to join a collective"),
            Self::Barrier { pe } => write!(f, "PE {pe} to join a barrier"),
            Self::Finish { pe } => write!(f, "PE {pe} to finish"),
            Self::Lock { holder: Some(pe) } => write!(f, "PE {pe} to release a lock"),
            Self::Lock { holder: None } => f.write_str("a lock that is changing hands"),
            Self::Proxy => f.write_str("this PE's proxy to finish commands"),
            Self::Kernel => f.write_str("this PE's kernels to end"),
        }
    }
}
