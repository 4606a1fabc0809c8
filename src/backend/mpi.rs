//! Jobs over MPI, and farput beside a program's own MPI calls.
//!
//! A program that leaves MPI to farput needs nothing from here. One that initialises MPI itself calls
//! [`prepare`] first, may start its job with [`Builder::start_with_communicator`], and makes its own
//! MPI calls inside [`pause`] while the job runs. See `examples/mpi.rs`.

use std::any::Any;
use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use farput_backend_ro_mpi::{Communicator, Mpi, is_applications};
pub use farput_backend_ro_mpi::{Guard, library_version, pause, prepare};
use farput_core::Bootstrap;

use crate::bootstrap::{Rendezvous, launcher};
use crate::instance::Instance;
use crate::settings::{Environment, Settings};
use crate::{Backend, Builder, Error, Job, Result};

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

/// Meets through `MPI_COMM_WORLD` in place of the launcher, if the job may run over MPI. A launcher
/// serves a process only once, so this is decided before the PEs meet.
pub(crate) fn take_over(rendezvous: Rendezvous, settings: &Settings) -> Result<Rendezvous> {
    let named = settings.backend == Some(Backend::RoMpi);
    if !matches!(rendezvous, Rendezvous::Environment { .. })
        || (settings.backend.is_some() && !named)
    {
        return Ok(rendezvous);
    }
    let launch = launcher::detect(&Environment::of_process(), settings)?;
    let wanted = match &launch {
        // A program that calls MPI itself must pause farput, so it has to ask for this backend.
        Some(launch) if launch.can_start_mpi() => {
            named || (launch.may_span() && !is_applications())
        }
        Some(launch) => named && launch.size == 1,
        None => named,
    };
    if !wanted {
        return Ok(rendezvous);
    }
    let world = Communicator::world(settings.start_timeout)?;
    match launch.filter(|launch| launch.size != world.size()) {
        None => Ok(Rendezvous::Mpi(world)),
        Some(launch) => Err(Error::Start(format!(
            "{} started {} ranks, but this program's MPI library ({}) sees {}: \
             use that library's own mpirun",
            launch.launcher,
            launch.size,
            library_version(),
            world.size()
        ))),
    }
}

/// Serves peers until all have ended their job, if it runs over MPI.
///
/// After a failure the others may never come. The instance is then leaked, since they can still
/// write to its memory.
pub(crate) fn close(instance: &Arc<Instance>) {
    let Some(mpi) = (instance.transport() as &dyn Any).downcast_ref::<Mpi>() else { return };
    let failed_at = OnceCell::new();
    let give_up = |waited: Duration| {
        instance.liveness.has_any_failed()
            && waited.saturating_sub(*failed_at.get_or_init(|| waited)) > GRACE
    };
    // A forked child is no rank, and must not touch its parent's connections.
    if instance.liveness.is_forked() || mpi.close(give_up).is_err() {
        std::mem::forget(instance.clone());
    }
}
