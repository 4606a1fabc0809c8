//! The host's side of kernels that post to an mlx5 NIC themselves. Not run on a NIC.
//!
//! A backend supplies each [`QueueSet`]. Connecting one is collective and opening a device context is
//! not, so a job connects a [`Pool`] of them at start-up. Each context then takes one for a
//! [`Posting`], which gives its kernels the addresses of the queues.

pub(crate) mod layout;
mod pages;
mod pair;
mod pool;
mod posting;

pub use pair::{Keyed, Pair};
pub use pool::{Lease, Pool, QueueSet, Registration};
pub use posting::{Counters, Posting};
