//! farput's transport over MPI, and the reverse-offload ring format.
//!
//! The transport needs an MPI library and is behind the feature `transport`, which is on by
//! default. The ring format builds without it, and then needs only `core` and `alloc`.
//!
//! It uses `farput-core` and `farput-os`, and knows no other backend. Start reading at
//! `transport/mod.rs`, which makes the windows, and `transport/engine.rs`, which moves the data.
#![cfg_attr(not(feature = "transport"), no_std)]

extern crate alloc;

pub mod format;
#[cfg(feature = "transport")]
mod transport;

#[cfg(feature = "transport")]
pub use transport::{
    Communicator, Guard, Mpi, finalise, is_applications, library_version, pause, prepare,
};
