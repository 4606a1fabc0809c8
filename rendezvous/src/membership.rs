//! What a PE has once it has joined.

use std::fmt;
use std::sync::Arc;

use farput_core::Bootstrap;

use crate::{Liveness, Network};

/// A PE's place in a job. Its owner must call [`Liveness::leave`], also when start-up fails later.
pub struct Membership {
    /// Rank, size and an all-gather, for the rest of start-up.
    pub bootstrap: Box<dyn Bootstrap + Send>,
    /// What has become of the peers.
    pub liveness: Arc<Liveness>,
    /// How many PEs can share memory with this one, itself included: those of its machine and user.
    pub local_pes: usize,
    /// This PE's number among them.
    pub local_rank: usize,
    /// How to reach the peers over sockets.
    pub network: Network,
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Membership").field("rank", &self.bootstrap.rank()).finish_non_exhaustive()
    }
}
