//! farput's transport over InfiniBand and RoCE, on reliable-connected queue pairs.
//!
//! [`Verbs::connect`] finds a [`Port`] that reaches all PEs, and connects a pool of *queue sets* through
//! any [`Bootstrap`](farput_core::Bootstrap). A queue set is a queue pair to every PE, their completion
//! queue and some staging memory. Each endpoint has one to itself while the pool lasts, and the others
//! share one behind a lock. Given a [`SideChannel`], a large job connects each queue pair at its first use.
//!
//! The NIC executes writes, reads, and 64-bit fetch-add and compare-and-swap. The core builds the
//! other 64-bit atomics from compare-and-swap, and has the target's CPU execute all 32-bit ones.
//!
//! It has been run on Soft-RoCE, and on a stand-in for rdma-core. InfiniBand addressing, fabrics that
//! reorder writes, and device memory are not run on hardware.
//!
//! This crate uses `farput-core` and no other part of farput. It loads libibverbs at run time. Start
//! reading at `transport.rs`, then follow an operation through `endpoint.rs` to `queue_set/start.rs`.
//! `nic/` has every call into rdma-core.

mod connect;
mod creator;
mod endpoint;
mod error;
mod first_use;
mod keys;
pub mod mlx5;
mod nic;
mod options;
mod port;
mod queue_set;
mod search;
#[cfg(test)]
mod tests;
mod transport;

pub use error::ConnectError;
pub use options::{DeviceMemory, Handler, Options, PendingAnswer, SideChannel};
pub use port::{Gid, Link, Port};
pub use queue_set::Counters;
pub use transport::{Registration, Verbs};

/// Takes a lock even if a holder has panicked: buffers must still be released while unwinding.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
