//! farput's transport over TCP. It needs no system library.
//!
//! A PE connects to a peer when it first aims an operation at it. The connection carries requests
//! one way and replies the other, in order, and all the PE's contexts share it. The target's CPU
//! executes each request: a thread that is waiting anyway, or else the transport's own thread.
//!
//! The crate uses the core's traits, `farput-os` for its thread and descriptors, and `mio` for
//! events. Start reading at `transport.rs`.
//!
//! | File | Its job |
//! |---|---|
//! | `transport`, `endpoint` | The core's two traits: exchanging addresses; tickets and completion |
//! | `service`, `lock` | The lock on the engine, and the thread that serves peers while the PE computes |
//! | `engine` | All of a PE's connections and their events; when to send and when to batch |
//! | `card`, `dial`, `listener`, `handshake` | Opening a connection, and proving the job's secret on it |
//! | `requester`, `responder`, `wire` | The protocol, apart from any socket |
//! | `socket`, `stream`, `segments`, `limits` | System calls, buffering, bounds checks and sizes |

mod card;
mod dial;
mod endpoint;
mod engine;
#[cfg(fuzzing)]
pub mod fuzzing;
mod handshake;
mod limits;
mod listener;
mod lock;
mod options;
#[cfg(any(test, fuzzing))]
mod pipe;
mod requester;
mod responder;
mod segments;
mod service;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub use options::{AddressOrder, Options};
pub use transport::Tcp;
