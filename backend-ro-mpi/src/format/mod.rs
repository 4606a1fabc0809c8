//! rocSHMEM's reverse-offload ring format. It runs over any transport.
//!
//! A command is one [`Element`]. Its producer fills in the fields and then sets the valid byte; the
//! consumer copies them out and clears that byte before it gives the slot back.

mod collective;
mod consumer;
mod decode;
mod element;
mod encode;
mod reply;
mod requests;

pub use collective::{CollectiveProxy, Teams};
pub use consumer::{Polling, ReverseOffload};
pub use element::{Datatype, Element, Kind, Operator};
