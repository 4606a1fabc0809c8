//! What a PE knows of its job once the PEs have met.

use std::sync::Arc;

use farput_core::Bootstrap;
use farput_rendezvous::{Liveness, Network};

/// Whether a job's PEs are MPI ranks.
#[cfg_attr(not(feature = "ro-mpi"), allow(dead_code))]
pub(crate) enum MpiRanks {
    /// They are not, or farput cannot use them as such. The text says why, and what to change.
    Unavailable(String),
    /// They should be the ranks of `MPI_COMM_WORLD`, which may not have been initialised yet.
    World { launcher: &'static str },
    /// They have met through this communicator.
    #[cfg(feature = "ro-mpi")]
    Met(farput_backend_ro_mpi::Communicator),
}

impl MpiRanks {
    pub fn obstacle(&self) -> Option<&str> {
        if let Self::Unavailable(why) = self { Some(why) } else { None }
    }
}

/// A [`farput_rendezvous::Membership`], and whether its PEs are MPI ranks.
pub(crate) struct Membership {
    pub bootstrap: Box<dyn Bootstrap + Send>,
    pub liveness: Arc<Liveness>,
    pub local_pes: usize,
    pub local_rank: usize,
    pub network: Network,
    pub mpi: MpiRanks,
}

impl Membership {
    pub fn new(joined: farput_rendezvous::Membership, mpi: MpiRanks) -> Self {
        let farput_rendezvous::Membership { bootstrap, liveness, local_pes, local_rank, network } =
            joined;
        Self { bootstrap, liveness, local_pes, local_rank, network, mpi }
    }
}
