//! Sockets, the frames on them, and the handshake that opens each connection.

mod connection;
#[cfg_attr(fuzzing, expect(missing_docs, reason = "only the fuzzer sees it"))]
pub mod frame;
mod handshake;
mod key;
mod name;
mod poll;
mod socket;

pub(crate) use connection::Connection;
pub(crate) use handshake::{Arrival, Door, Greeting, Handshake};
pub(crate) use key::{Key, digest, random};
pub(crate) use name::Name;
pub(crate) use poll::{Poll, Ready, await_event};
pub(crate) use socket::{Address, SILENCE, Socket};
