//! Starting a job on an MPI communicator of the program's.

use farput_backend_ro_mpi::Communicator;

use crate::bootstrap::Rendezvous;
use crate::settings::Settings;
use crate::{Builder, Job, Result};

impl Builder {
    /// Joins a job whose PEs are the ranks of the application's MPI communicator, who all call this.
    ///
    /// `handle` is the integer from `MPI_Comm_c2f`. farput works on a duplicate, and leaves
    /// `MPI_Finalize` to the application, which ends the job first. The backend is chosen as usual.
    ///
    /// # Safety
    ///
    /// `handle` names a live communicator or `MPI_COMM_NULL`. Below `MPI_THREAD_MULTIPLE`, the
    /// application makes MPI calls only inside [`mpi::pause`](crate::mpi::pause) from now until the job has ended.
    pub unsafe fn start_with_communicator(&self, handle: i32) -> Result<Job> {
        let timeout = Settings::resolve(&self.overrides)?.start_timeout;
        // SAFETY: the caller's promise is passed on.
        self.start_by(Rendezvous::Mpi(unsafe { Communicator::from_handle(handle, timeout) }?))
    }
}
