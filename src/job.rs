//! A running PE.

use std::sync::Arc;

use farput_backend_ro_mpi::format::ReverseOffload;
use farput_core::queue::aql::Aql;
use farput_core::queue::{Encode, Native};
use farput_core::{Context, ContextOptions, PeerState};

use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::{Backend, Builder, OwnedContext, Result, RingFormat};

/// One PE's part in a job. Threads may share it.
///
/// Dropping it completes this PE's operations and tells the others that it has finished, or, during
/// a panic, that it has failed. It waits for no one: use [`finish`](Self::finish) if peers may
/// still be reaching this PE's memory over a network. Over MPI, whose windows end together, it
/// does wait, and serves the others until they have dropped theirs.
#[derive(Debug)]
pub struct Job {
    default: OwnedContext<'static>,
    _progress: Option<ProxyThread>,
    pub(crate) instance: Arc<Instance>,
}

impl Job {
    /// Starts with the default settings and the environment's. See [`Builder::start`].
    pub fn start() -> Result<Self> {
        Builder::new().start()
    }

    pub(crate) fn new(instance: Arc<Instance>) -> Result<Self> {
        let watched = instance.clone();
        // `Liveness::leave` drops the listener, and with it this hold on the instance.
        instance.liveness.on_change(Box::new(move || watched.world().notice_failures()));
        if instance.world().needs_progress() {
            instance.liveness.stay_awake();
        }
        let progress =
            instance.world().needs_progress().then(|| ProxyThread::for_progress(&instance));
        let default = OwnedContext::new(&instance, ContextOptions::default())?;
        Ok(Self { default, _progress: progress.transpose()?, instance })
    }

    /// The default context, through which every operation is done.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        self.default.context()
    }

    /// Opens another context. Its fence and quiet cover only its own operations.
    pub fn new_context(&self, options: ContextOptions) -> Result<OwnedContext<'_>> {
        OwnedContext::new(&self.instance, options)
    }

    /// Opens a context whose operations all go through a ring and a proxy thread, as a kernel's do.
    pub fn new_ring_context(&self, options: ContextOptions) -> Result<OwnedContext<'_>> {
        match self.ring_format() {
            RingFormat::Native => self.new_ring_context_in(Native, options),
            RingFormat::ReverseOffload => self.new_ring_context_in(ReverseOffload::new(), options),
            RingFormat::Aql => self.new_ring_context_in(Aql::new(), options),
            #[cfg(feature = "nvshmem-compat")]
            RingFormat::Nvshmem => {
                self.new_ring_context_in(crate::nvshmem::format::Nvshmem::default(), options)
            }
            #[cfg(not(feature = "nvshmem-compat"))]
            RingFormat::Nvshmem => Err(farput_core::Error::Unsupported {
                what: "NVSHMEM's ring format in this build",
                remedy: "build with the feature \"nvshmem-compat\"",
            }
            .into()),
        }
    }

    /// The format of its rings, as [`Builder::ring_format`] selects it.
    pub fn ring_format(&self) -> RingFormat {
        self.instance.settings.ring_format
    }

    /// Opens a ring context in this format, whatever the setting says.
    pub fn new_ring_context_in<F: Encode + 'static>(
        &self,
        format: F,
        options: ContextOptions,
    ) -> Result<OwnedContext<'_>> {
        OwnedContext::through_ring(&self.instance, format, options)
    }

    /// The backend in use, or `None` for a [transport of the caller's](Builder::transport).
    pub fn backend(&self) -> Option<Backend> {
        self.instance.backend
    }

    /// This PE's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.instance.local_rank
    }

    /// Ends this PE after a barrier of all PEs.
    pub fn finish(self) -> Result<()> {
        Ok(self.context().barrier_all()?)
    }

    /// Ends this PE as failed, so that every peer's wait on it ends with an error that names it.
    pub fn fail(self) {
        self.instance.liveness.leave(PeerState::Failed);
    }

    /// Does what dropping it does, but frees nothing: for a process that exits while other threads
    /// may still use the job.
    #[doc(hidden)]
    pub fn leave(&self) {
        let liveness = &self.instance.liveness;
        if std::thread::panicking() {
            liveness.leave(PeerState::Failed);
        } else if liveness.is_member() {
            // Operations that were lost with a peer are no fault of this PE's.
            let drained = self.context().drain();
            let in_order =
                matches!(drained.map_err(|error| error.loss()), Ok(()) | Err(crate::Loss::Peer(_)));
            liveness.leave(if in_order { PeerState::Finished } else { PeerState::Failed });
        }
        #[cfg(feature = "ro-mpi")]
        crate::backend::mpi::close(&self.instance);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.leave();
    }
}
