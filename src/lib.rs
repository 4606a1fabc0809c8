//! One-sided communication from GPU kernels and host threads.
#![allow(dead_code, unused_imports, reason = "nothing starts a job yet")]

mod bootstrap;
#[doc(hidden)]
pub mod command;
mod error;
mod liveness;
mod logging;
mod settings;

pub use bootstrap::{ThreadSeat, UniqueId};
pub use error::{Error, Result};
pub use farput_core::{Bootstrap, Loss, PeerState};
pub use logging::log_to_stderr;
pub use settings::{Backend, HeapKind, Spin};
