//! One-sided communication from GPU kernels and host threads.
#![allow(dead_code, unused_imports, reason = "nothing starts a job yet")]

mod bootstrap;
mod error;
mod liveness;
mod settings;

#[doc(hidden)]
pub use bootstrap::mark_ended;
pub use bootstrap::{ThreadSeat, UniqueId};
pub use error::{Error, Result};
pub use farput_core::{Bootstrap, Loss, PeerState};
pub use settings::{Backend, HeapKind, Spin};
