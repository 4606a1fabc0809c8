//! How an embedder learns what calls wait for, and where time goes.
//!
//! Neither costs a fast path anything. A wait describes itself only once it has lasted a while.
//! With a [`Profiler`], contexts close their shortcuts, and calls are counted on the slow paths.

use core::time::Duration;

use crate::link::Work;
use crate::team::Members;
use crate::{Awaited, Compare, NumberKind, Transfer, World};

/// Is told of long waits. [`Wait::observer`](crate::Wait::observer) supplies it.
///
/// An `id` tells a wait from the others that are going on.
pub trait Observer: Sync {
    /// A wait has lasted [`LongWait::AFTER`], or has changed since it was last described.
    fn waiting(&self, id: usize, wait: &LongWait<'_>);

    /// A wait that was described has ended.
    fn wait_ended(&self, id: usize);

    /// A wait, described or not, is about to end with a timeout. `wait_ended` does not follow.
    fn timed_out(&self, id: usize, wait: &LongWait<'_>, after: Duration);

    /// What counts this PE's calls, if anything does. The answer must never change.
    fn profiler(&self) -> Option<&dyn Profiler> {
        None
    }
}

/// Counts calls and traffic.
pub trait Profiler: Sync {
    /// This thread begins a blocking call. Calls that it makes before the matching
    /// [`leave`](Self::leave) are the library's own.
    fn enter(&self);

    /// Ends what [`enter`](Self::enter) began. `call` is `None` for the library's own work. Unless
    /// it `is_new`, this was a further stretch of a call that has been counted.
    fn leave(&self, call: Option<CallKind>, is_new: bool, cost: Cost);

    /// Counts operations that went to a peer.
    fn traffic(&self, traffic: Traffic);
}

/// What one call took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// The bytes of data that it moved.
    pub bytes: u64,
    /// The time from the first poll that found nothing to its end.
    pub waited: Duration,
}

/// Some operations of this PE on one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traffic {
    /// The peer.
    pub pe: usize,
    /// How many operations there were.
    pub operations: u64,
    /// The bytes of all of them.
    pub bytes: u64,
    /// Whether the bytes came from the peer.
    pub is_get: bool,
    /// Whether loads and stores carried them, and not the transport.
    pub is_mapped: bool,
    /// Whether a proxy carried them out, and not their caller.
    pub by_proxy: bool,
}

impl Traffic {
    pub(crate) fn of(world: &World<'_>, work: &Work, by_proxy: bool) -> Self {
        Self {
            pe: work.pe,
            operations: 1,
            bytes: work.transfer.bytes() as u64,
            is_get: matches!(work.transfer, Transfer::Get { .. }),
            is_mapped: work.mapped(world).is_some(),
            by_proxy,
        }
    }

    /// Operations that a caller has handed to the transport together.
    pub(crate) fn by_transport(pe: usize, operations: u64, bytes: u64, is_get: bool) -> Self {
        Self { pe, operations, bytes, is_get, is_mapped: false, by_proxy: false }
    }

    /// A run of 8-byte stores that a proxy has taken.
    pub(crate) fn of_stores(pe: usize, count: usize, is_mapped: bool) -> Self {
        let operations = count as u64;
        Self { pe, operations, bytes: 8 * operations, is_get: false, is_mapped, by_proxy: true }
    }
}

macro_rules! call_kinds {
    ($($kind:ident = $name:literal,)*) => {
        /// What a program has called. Calls that differ only in their types, or in whether they
        /// block, are of one kind.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum CallKind {
            $(#[doc = concat!("`", $name, "`")] $kind,)*
        }

        impl CallKind {
            /// Every kind, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

call_kinds! {
    Put = "put",
    PutSignal = "put_signal",
    Get = "get",
    Atomic = "atomic",
    PutStrided = "put_strided",
    GetStrided = "get_strided",
    Scatter = "scatter",
    Gather = "gather",
    Fence = "fence",
    Quiet = "quiet",
    Test = "test",
    WaitUntil = "wait_until",
    WaitUntilAll = "wait_until_all",
    WaitUntilAny = "wait_until_any",
    WaitUntilSome = "wait_until_some",
    WaitFor = "wait",
    Lock = "lock",
    TryLock = "try_lock",
    Unlock = "unlock",
    Barrier = "barrier",
    Broadcast = "broadcast",
    Collect = "collect",
    FixedCollect = "fcollect",
    AllToAll = "alltoall",
    Reduce = "reduce",
    ReduceScatter = "reduce_scatter",
    Scan = "scan",
    Alloc = "alloc",
    Realloc = "realloc",
    Free = "free",
    Split = "split",
    AddSegment = "add_segment",
    RemoveSegment = "remove_segment",
    SetUp = "set-up",
    Finish = "finish",
}

impl CallKind {
    pub(crate) fn of(work: &Work) -> Self {
        match work.transfer {
            _ if work.signal.is_some() => Self::PutSignal,
            Transfer::Store { .. } | Transfer::Put { .. } => Self::Put,
            Transfer::Get { .. } => Self::Get,
            Transfer::Atomic { .. } => Self::Atomic,
        }
    }
}

/// A wait, as an [`Observer`] sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LongWait<'a> {
    /// The world of the PE that waits.
    pub world: &'a World<'a>,
    /// The program's call, if that is known.
    pub call: Option<CallKind>,
    /// What a timeout would name. In a collective that is only the next partner, who may itself be
    /// waiting for another member.
    pub awaited: Awaited,
    /// What the call is about.
    pub subject: Subject,
    /// About how long it has lasted.
    pub waited: Duration,
    /// Whether its thread waits, and not only a future.
    pub blocks: bool,
}

impl<'a> LongWait<'a> {
    /// How long a wait lasts before it is described, and how often it looks for a change.
    pub const AFTER: Duration = Duration::from_millis(100);

    /// A blocking wait that the embedder has written itself.
    pub fn new(world: &'a World<'a>, awaited: Awaited, waited: Duration) -> Self {
        Self { world, call: None, awaited, subject: Subject::None, waited, blocks: true }
    }
}

/// What a call that waits is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// Nothing that its [`Awaited`] does not say.
    #[default]
    None,
    /// Variables of this PE.
    Variable(AwaitedVariable),
    /// The lock whose word is at this symmetric offset.
    Lock(u64),
    /// A collective of this team.
    Team(TeamOutline),
}

/// A variable that does not satisfy its wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AwaitedVariable {
    /// Its symmetric offset.
    pub offset: u64,
    /// Its size in bytes.
    pub size: u8,
    /// What its bits mean.
    pub kind: NumberKind,
    /// How it is compared with `wanted`.
    pub compare: Compare,
    /// The bits that it is compared with.
    pub wanted: u64,
    /// The bits that it holds, if they could be read.
    pub seen: Option<u64>,
    /// How many variables the call was given.
    pub among: usize,
}

/// Enough of a team to recognise it on its other members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TeamOutline {
    pub(crate) members: Members,
    /// What sort of team it is.
    pub kind: TeamKind,
}

impl TeamOutline {
    /// The members' PEs, in rank order. `world` is that of the wait.
    pub fn pes(&self, world: &World<'_>) -> impl Iterator<Item = usize> {
        self.members.pes(world)
    }
}

/// Tells apart teams that have the same members. It is the same on all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TeamKind {
    /// All PEs.
    World,
    /// The PEs that map each other.
    Shared,
    /// A team that was split off.
    Split {
        /// Its slot, if that is the same on all members.
        slot: Option<usize>,
        /// What tells it from earlier teams in that slot.
        serial: u32,
    },
    /// An active set.
    ActiveSet {
        /// Its key, or 0 if it has none.
        key: u64,
    },
}
