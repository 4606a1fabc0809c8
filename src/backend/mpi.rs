//! Jobs over MPI, and farput beside a program's own MPI calls.
//!
//! A program that leaves MPI to farput needs nothing from here. One that initialises MPI itself calls
//! [`prepare`] first, may start its job with [`Builder::start_with_communicator`](crate::Builder::start_with_communicator), and makes its own
//! MPI calls inside [`pause`] while the job runs. See `examples/mpi.rs`.

use std::time::Duration;

use farput_backend_ro_mpi::{Communicator, Mpi};
pub use farput_backend_ro_mpi::{Guard, library_version, pause, prepare};
use farput_core::{Bootstrap, Region};
use farput_rendezvous::launcher::{self, program_mpi};

use super::{Members, Plan, Plugin};
use crate::Result;
use crate::error::cannot_start;
use crate::membership::MpiRanks;
use crate::settings::Settings;

/// A duplicate of `MPI_COMM_WORLD`. MPI is initialised if nobody has done that.
pub(crate) fn world(settings: &Settings) -> Result<Communicator> {
    let open =
        if program_mpi::is_called() { Communicator::world_shared } else { Communicator::world };
    let world = open(settings.start_timeout)?;
    // MPI now has a session of its own.
    launcher::end_pmix_session();
    Ok(world)
}

/// Refuses an MPI library that sees another rank or size than the `launcher` gave.
pub(crate) fn require_ranks(
    launcher: &str,
    given: (usize, usize),
    mpi: (usize, usize),
) -> Result<()> {
    if given == mpi {
        return Ok(());
    }
    Err(farput_rendezvous::Error::Start(format!(
        "{launcher} started {} ranks and gave this process rank {}, but this program's MPI library \
         ({}) sees {} and gives it rank {}: use that library's own mpirun",
        given.1,
        given.0,
        library_version(),
        mpi.1,
        mpi.0
    ))
    .into())
}

pub(super) struct MpiPlugin;

impl Plugin for MpiPlugin {
    type Transport = Mpi;
    const NAME: &'static str = "ro-mpi";

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        plan.mpi_obstacle.map_or(Ok(()), |why| Err(why.into()))
    }

    fn open(&self, plan: &Plan<'_>, members: &mut Members<'_>) -> Result<Mpi> {
        let ranks = match &members.membership.mpi {
            MpiRanks::Met(ranks) => ranks.clone(),
            MpiRanks::World { launcher } => {
                let (pes, world) = (&members.membership.bootstrap, world(plan.settings)?);
                require_ranks(launcher, (pes.rank(), pes.size()), (world.rank(), world.size()))?;
                world
            }
            MpiRanks::Unavailable(why) => return Err(cannot_start(why.clone())),
        };
        // MPI itself would wait forever for a failed PE.
        let (report, peers) = (ranks.failure_reporter(), members.peers());
        members.peers().on_change(move || peers.first_failure().into_iter().for_each(&report));
        Mpi::new(ranks)
    }

    /// MPI's windows end together, so this serves the other PEs until all have ended their job.
    fn close(&self, mpi: &Mpi, give_up: &dyn Fn(Duration) -> bool) -> farput_core::Result<()> {
        mpi.close(give_up)
    }

    fn still_reaches(&self, mpi: &Mpi, region: &Region) -> bool {
        mpi.still_reaches(region)
    }

    fn describe(&self, _: &Plan<'_>) -> Vec<(String, String)> {
        vec![("library".into(), library_version())]
    }
}
