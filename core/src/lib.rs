//! The core of farput.
#![no_std]

mod allocator;
mod atomic;
mod bootstrap;
mod error;
mod memory;
mod segment;
mod transport;
mod wait;

pub use allocator::{Allocator, Region, StaticAllocator, Visibility};
pub use atomic::{Atomic, AtomicOp, AtomicSet, Width};
pub use bootstrap::{Bootstrap, Solo};
pub use error::{Awaited, Error, Loss, Result};
pub use segment::{MAX_PES, OFFSET_BITS, Segment};
pub use transport::{
    Capabilities, Completion, Endpoint, Operation, Peers, Start, Ticket, Transfer, Transport,
};
pub use wait::{PeerState, Wait};
