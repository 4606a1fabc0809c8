//! farput's transport over libfabric, which reaches Amazon's EFA, HPE's Slingshot and other networks.
//!
//! [`Libfabric::connect`] chooses a [`Provider`], asks it what it has, and declares that to the core.
//! libfabric is loaded at run time, so building needs nothing of it. The crate uses only
//! `farput-core` and `farput-os`.
//!
//! It has been run on the providers `tcp`, `shm` and `udp`, and on `verbs` over Soft-RoCE. EFA,
//! Slingshot (`cxi`) and GPU memory are not run on hardware.
//!
//! | File | Its job |
//! |---|---|
//! | `transport.rs` (start here) | The core's traits, and what the PEs agree on |
//! | `engine.rs` | Picks a lane for each operation, polls, and abandons |
//! | `ledger.rs` | What each endpoint waits for, and which peers have failed |
//! | `port.rs`, `lane.rs`, `staging.rs` | Segments, libfabric endpoints with their operations, and copy buffers |
//! | `provider.rs`, `atomics.rs` | Choosing a provider, and what is known about each |
//! | [`raw`], `sys.rs`, `library.rs` | libfabric's objects, its ABI, and loading it |

mod atomics;
mod engine;
mod lane;
mod ledger;
mod library;
mod options;
mod port;
mod provider;
pub mod raw;
mod staging;
mod sys;
#[cfg(test)]
mod tests;
mod transport;

pub use options::{Gpu, Options};
pub use provider::Provider;
pub use transport::Libfabric;

/// Takes a lock even if a holder has panicked: buffers must still be released while unwinding.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
