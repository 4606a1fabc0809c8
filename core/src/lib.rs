//! The core of farput: one-sided communication with no OS and no allocator.
//!
//! Most programs use the `farput` crate, which assembles all this. Use the core to write a backend,
//! or to embed farput in a runtime that owns its memory and its threads.
//!
//! | Layer | Its job |
//! |---|---|
//! | [`Allocator`], [`Bootstrap`], [`Wait`] | What the embedder supplies: memory, a first all-gather, a way to block |
//! | [`Transport`], [`Endpoint`] | What a backend supplies: moving bytes, and whichever atomics and ordering it has |
//! | [`World`] | One PE's routes, segments, heap and teams; it makes up for what the transport lacks |
//! | [`Context`] | Every operation, for host threads, on [`Symmetric`] arrays and [`Team`]s |
//! | [`Nonblocking`], [`Reactor`] | The same operations as futures, and what wakes their tasks |
//! | [`Observer`], [`Profiler`] | What the embedder may learn: what calls wait for, and where time goes |
//! | [`queue`], [`RingProxy`] | Rings that kernels write [`Command`]s into, and the [`Proxy`] that drains them |
//!
//! The target must have 64-bit atomics.
#![no_std]

#[cfg(loom)]
extern crate std;

mod advice;
mod allocator;
mod atomic;
mod bootstrap;
mod collective;
mod command;
mod context;
mod element;
mod emulate;
mod errno;
mod error;
mod heap;
mod lent;
mod link;
mod local_reducer;
mod memory;
#[cfg(doctest)]
mod misuse;
mod number;
mod observer;
mod proxy;
pub mod queue;
mod reactor;
mod route;
mod segment;
mod split;
mod symmetric;
mod symmetric_heap;
mod team;
mod transport;
mod wait;
mod world;

pub use advice::{TimeoutDetail, Topic, detail_timeouts};
pub use allocator::{Allocator, Region, StaticAllocator, Visibility};
pub use atomic::{Atomic, AtomicOp, AtomicSet, Width};
pub use bootstrap::{Bootstrap, Solo};
pub use collective::UnmappedReduction;
pub use collective::{Combiner, Scan, TeamBootstrap};
pub use command::{Action, Command, Signal, SignalOp};
pub use context::{
    Attachment, Batch, Compare, Condition, Context, ContextOptions, ContextState, LockGuard,
    MappedHeap, Nonblocking, SharedCell, Strided,
};
pub use element::{Addend, AtomicInteger, AtomicScalar, Element, Reduction, Scalar};
pub use error::{Awaited, Details, Error, Loss, Result};
pub use half::{bf16, f16};
pub use heap::{Block, HeapUsage};
pub use local_reducer::LocalReducer;
pub use number::{Number, NumberKind, number_kind};
pub use observer::{
    AwaitedVariable, CallKind, Cost, LongWait, Observer, Profiler, Subject, TeamKind, TeamOutline,
    Traffic,
};
pub use proxy::{Buffers, Pending, Proxy, RingProxy, Step};
pub use reactor::{Cause, Reactor, Watch};
pub use route::Peer;
pub use segment::{MAX_PES, OFFSET_BITS, Segment};
pub use symmetric::{Slice, Symmetric, Var};
pub use symmetric_heap::{Growth, SymmetricHeap};
pub use team::Team;
pub use transport::{
    Capabilities, Completion, Endpoint, Operation, Peers, Start, Ticket, Transfer, Transport,
};
#[cfg(loom)]
pub use wait::modelled_doorbell;
pub use wait::{Departures, Farewell, PeerState, Stopwatch, Wait};
pub use world::{Parts, World};

/// Checks of arguments that give the core's errors, for backends and bindings.
pub mod checks {
    pub use crate::error::{fits, require, span};
}

/// Collectives as futures over untyped memory, for proxies and for bindings to other languages.
///
/// [`Context::block_on_team`] runs one to its end. A proxy instead polls it once in each step.
pub mod resumable {
    pub use crate::collective::{Arrays, Reducer, Span};
    pub use crate::context::task::Task;
    pub use crate::element::Combine;
}
