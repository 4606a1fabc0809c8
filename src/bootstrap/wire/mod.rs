//! Sockets, the frames on them, and the handshake that opens each.

mod door;
pub(crate) mod frame;
mod key;
mod name;
mod socket;
mod unforked;

pub(super) use door::{Arrival, Door, Knock, knock};
pub(super) use key::{Key, digest, random};
pub(super) use name::Name;
pub(super) use socket::{Address, Connection, Socket, await_event};
