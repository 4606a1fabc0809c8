//! The one error type of the core.

use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

/// A result whose error is the core's [`Error`].
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// Why a call failed. [`Error::loss`] says how much is lost with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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
    #[error("{rule}")]
    Invalid {
        /// The rule.
        rule: &'static str,
    },
    /// This path cannot do what was asked.
    #[error("{what} is not supported: {remedy}")]
    Unsupported {
        /// What was asked.
        what: &'static str,
        /// What to change.
        remedy: &'static str,
    },
    /// More of something was needed than there is.
    #[error("{what}: {need} needed, but the limit is {limit}; {remedy}")]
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
         free something, or raise FARPUT_HEAP_SIZE"
    )]
    HeapFull {
        /// The bytes asked for.
        need: u64,
        /// The bytes of the largest free block.
        largest: u64,
    },
    /// Two values that must agree do not.
    #[error("{what} must be the same everywhere, but both {one} and {other} were given")]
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
    #[error("timed out after {after:?} waiting for {awaited}{}", awaited.likely_cause())]
    Timeout {
        /// What the call was waiting for.
        awaited: Awaited,
        /// The time that it was allowed.
        after: Duration,
    },
    /// The context gave up on operations in flight, so it takes no more.
    #[error("this context stopped after an earlier error: open a new one")]
    Stopped,
    /// The operating system, a driver or a network library refused.
    #[error("{what} failed with {source_name} error {code}{}", crate::errno::Meaning(source_name, *code))]
    System {
        /// The call that failed.
        what: &'static str,
        /// Whose error code it is.
        source_name: &'static str,
        /// The code.
        code: i32,
    },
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

impl Error {
    /// What is lost with this error.
    pub fn loss(&self) -> Loss {
        match *self {
            Self::PeerFailed { pe } | Self::PeerFinished { pe } => Loss::Peer(pe),
            Self::Stopped | Self::BadOpcode { .. } | Self::BadBuffer { .. } => Loss::Context,
            Self::Timeout { awaited: Awaited::Transfer { pe }, .. } => Loss::Peer(pe),
            Self::Timeout { awaited: Awaited::Collective { .. }, .. }
            | Self::TeamAbandoned { .. }
            | Self::TeamLost => Loss::Team,
            Self::Timeout { awaited: Awaited::Finish { .. }, .. } | Self::System { .. } => {
                Loss::Instance
            }
            _ => Loss::Call,
        }
    }

    /// A system call named `what` failed with `errno`.
    pub const fn os(what: &'static str, errno: i32) -> Self {
        Self::System { what, source_name: "OS", code: errno }
    }
}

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

/// Whether this process has opened a GPU, whose driver can stall a wait unseen.
static USES_GPU: AtomicBool = AtomicBool::new(false);

impl Awaited {
    /// Has later timeouts say how a GPU's driver may have caused them. Not a promised interface.
    #[doc(hidden)]
    pub fn suspect_gpu() {
        USES_GPU.store(true, Relaxed);
    }

    /// What a timeout's message adds in a process that uses a GPU.
    fn likely_cause(self) -> &'static str {
        match self {
            _ if !USES_GPU.load(Relaxed) => "",
            Self::Completion { .. } | Self::Transfer { .. } | Self::Lock { .. } => {
                "; in device memory, the likely cause is a running kernel that fills the GPU, or \
                 that the driver is waiting for in order to free memory or load code"
            }
            Self::Variable { .. } | Self::Collective { .. } | Self::Kernel => {
                "; if that is up to a kernel, it has likely not started: kernels that wait for each \
                 other must all fit on the GPU, be loaded beforehand and have a hardware queue \
                 each, and no GPU memory may be freed meanwhile"
            }
            Self::Barrier { .. } | Self::Finish { .. } | Self::Proxy => "",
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
