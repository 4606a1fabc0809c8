//! Jobs over MPI, and farput beside a program's own MPI calls.
//!
//! A program that leaves MPI to farput needs nothing from here. One that initialises MPI itself calls
//! [`prepare`] first, may start its job with [`Builder::start_with_communicator`], and makes its own
//! MPI calls inside [`pause`] while the job runs. See `examples/mpi.rs`.

use std::any::Any;
use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use farput_backend_ro_mpi::{Communicator, Mpi};
pub use farput_backend_ro_mpi::{Guard, library_version, pause, prepare};
use farput_core::{Bootstrap, Wait};

use crate::bootstrap::launched::require_ranks;
use crate::bootstrap::{Membership, MpiRanks, Rendezvous, launcher, program_mpi};
use crate::instance::Instance;
use crate::settings::Settings;
use crate::{Builder, Error, Job, Result};

/// How long the end of a job waits for the other PEs once one has failed.
const GRACE: Duration = Duration::from_secs(2);

impl Builder {
    /// Joins a job whose PEs are the ranks of the application's MPI communicator, who all call this.
    ///
    /// `handle` is the integer from `MPI_Comm_c2f`. farput works on a duplicate, and leaves
    /// `MPI_Finalize` to the application, which ends the job first. The backend is chosen as usual.
    ///
    /// # Safety
    ///
    /// `handle` names a live communicator or `MPI_COMM_NULL`. Below `MPI_THREAD_MULTIPLE`, the
    /// application makes MPI calls only inside [`mpi::pause`](pause) from now until the job has ended.
    pub unsafe fn start_with_communicator(&self, handle: i32) -> Result<Job> {
        let timeout = Settings::resolve(&self.overrides)?.start_timeout;
        // SAFETY: the caller's promise is passed on.
        self.start_by(Rendezvous::Mpi(unsafe { Communicator::from_handle(handle, timeout) }?))
    }
}

/// A duplicate of `MPI_COMM_WORLD`. MPI is initialised if nobody has done that.
pub(crate) fn world(settings: &Settings) -> Result<Communicator> {
    let open =
        if program_mpi::is_called() { Communicator::world_shared } else { Communicator::world };
    let world = open(settings.start_timeout)?;
    // MPI now has a session of its own.
    launcher::end_pmix_session();
    Ok(world)
}

/// Opens the transport, once all PEs have chosen it.
pub(super) fn open(settings: &Settings, membership: &Membership) -> Result<Mpi> {
    let ranks = match &membership.mpi {
        MpiRanks::Met(ranks) => ranks.clone(),
        MpiRanks::World { launcher } => {
            let (pes, world) = (&membership.bootstrap, world(settings)?);
            require_ranks(launcher, (pes.rank(), pes.size()), (world.rank(), world.size()))?;
            world
        }
        MpiRanks::Unavailable(why) => return Err(Error::Start(why.clone())),
    };
    // MPI itself would wait for a failed PE for good.
    let (report, watched) = (ranks.failure_reporter(), Arc::downgrade(&membership.liveness));
    let first_failure = move || watched.upgrade().and_then(|liveness| liveness.first_failure());
    membership.liveness.on_change(Box::new(move || first_failure().into_iter().for_each(&report)));
    Ok(Mpi::new(ranks)?)
}

/// Whether a removed segment's memory must stay as it is until the job ends.
pub(crate) fn still_reaches(instance: &Instance, region: &farput_core::Region) -> bool {
    let mpi = (instance.transport() as &dyn Any).downcast_ref::<Mpi>();
    mpi.is_some_and(|mpi| mpi.still_reaches(region))
}

/// Serves peers until all have ended their job, if it runs over MPI.
///
/// After a failure or a timeout the others may never come. The instance is then leaked, since
/// they can still write to its memory.
pub(crate) fn close(instance: &Arc<Instance>) {
    let Some(mpi) = (instance.transport() as &dyn Any).downcast_ref::<Mpi>() else { return };
    let failed_at = OnceCell::new();
    // A PE that is merely done early serves the others for however long they work.
    let timeout = instance.settings.timeout.filter(|_| instance.world().has_timed_out());
    let give_up = |waited: Duration| {
        timeout.is_some_and(|timeout| waited > timeout.max(GRACE))
            || (instance.liveness.has_any_failed()
                && waited.saturating_sub(*failed_at.get_or_init(|| waited)) > GRACE)
    };
    // A forked child is no rank, and must not touch its parent's connections.
    if instance.liveness.is_forked() || mpi.close(give_up).is_err() {
        std::mem::forget(instance.clone());
    }
}
