//! Sockets, the frames on them, and the handshake that opens each.

mod door;
pub mod frame;
mod key;
mod name;
mod socket;

pub(crate) use door::{Arrival, Door, Knock, knock};
pub(crate) use key::{Key, digest, random};
pub(crate) use name::Name;
pub(crate) use socket::{Address, Connection, Socket, await_event};
