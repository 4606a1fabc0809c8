//! farput's transport over MPI, and the reverse-offload ring format.
//!
//! The transport needs an MPI library and is behind the feature `transport`, which is on by
//! default. The ring format builds without it, and then needs only `core` and `alloc`.
#![cfg_attr(not(feature = "transport"), no_std)]

extern crate alloc;

pub mod format;
#[cfg(feature = "transport")]
mod transport;

#[cfg(feature = "transport")]
#[doc(hidden)]
pub use transport::finalise;
#[cfg(feature = "transport")]
pub use transport::{Communicator, Guard, Mpi, is_applications, library_version, pause, prepare};
