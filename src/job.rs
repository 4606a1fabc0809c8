//! A running PE.

use std::sync::{Arc, Mutex, OnceLock};

use farput_backend_ro_mpi::format::ReverseOffload;
use farput_core::checks::require;
use farput_core::queue::aql::Aql;
use farput_core::queue::{Encode, Native};
use farput_core::{Context, ContextOptions, Farewell, Loss, PeerState, Wait};

use crate::instance::Instance;
use crate::liveness::lock;
use crate::origin::Origin;
use crate::proxy_threads::ProxyThread;
use crate::reactor::ReactorGuard;
use crate::{Backend, HeapKind, OwnedContext, Result, RingFormat};

/// One PE's part in a job. Threads may share it.
///
/// End it with [`finish`](Self::finish). Dropping it, as `?` does, completes this PE's operations
/// and then ends the others' waits on variables with an error that names this PE. That is harmless
/// after the job's last barrier. During a panic, dropping it is a [failure](Self::fail).
///
/// A drop waits for no one, though peers may still be reaching this PE's memory over a network.
/// Over MPI, whose windows end together, it does wait, and serves the others meanwhile.
#[derive(Debug)]
pub struct Job {
    pub(crate) instance: Arc<Instance>,
    shared: Arc<Shared>,
    /// `None` in a [hold](Self::hold), whose drop does not end the PE.
    original: Option<Original>,
}

/// What a job shares with its holds.
#[derive(Debug)]
struct Shared {
    default: OwnedContext<'static>,
    /// How the PE leaves, if that is on purpose.
    farewell: OnceLock<Farewell>,
    origin: Origin,
    /// Each tells some kernels who has gone. Other listeners hear nothing once the PE has left, but
    /// these must still hear of its own failure.
    kernel_listeners: Mutex<Vec<KernelListener>>,
}

struct KernelListener(Arc<dyn Fn() + Send + Sync>);

impl std::fmt::Debug for KernelListener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("KernelListener")
    }
}

/// What ends when the PE leaves.
#[derive(Debug)]
struct Original {
    _progress: Option<ProxyThread>,
    _reactor: ReactorGuard,
}

impl Job {
    pub(crate) fn new(instance: Arc<Instance>, origin: Origin) -> Result<Self> {
        let watched = instance.clone();
        // `Liveness::leave` drops the listener, and with it this hold on the instance.
        instance.liveness.on_change(Box::new(move || watched.world().notice_failures()));
        if instance.world().needs_progress() {
            instance.liveness.stay_awake();
        }
        let is_needed = instance.world().needs_progress() || instance.world().serves_lists();
        let progress = is_needed.then(|| ProxyThread::for_progress(&instance));
        let default = OwnedContext::new(&instance, ContextOptions::default())?;
        instance.liveness.note_started();
        crate::forks::disable_in_children(&instance);
        if instance.settings.heap == HeapKind::Device {
            instance.liveness.expect_kernels();
        }
        let original = Some(Original {
            _progress: progress.transpose()?,
            _reactor: ReactorGuard::new(&instance),
        });
        let shared = Arc::new(Shared {
            default,
            farewell: OnceLock::new(),
            origin,
            kernel_listeners: Mutex::default(),
        });
        Ok(Self { instance, shared, original })
    }

    /// A second handle to this job, for threads, tasks and [owned handles](Self::own) that cannot
    /// borrow it.
    ///
    /// A hold keeps the job's memory alive, but does not keep the PE in the job. Once the original
    /// is finished or dropped, operations end with [`Left`](farput_core::Error::Left). To stay in the job
    /// until the last user is done, put the original in an `Arc` instead.
    pub fn hold(&self) -> Arc<Self> {
        Arc::new(Self {
            instance: self.instance.clone(),
            shared: self.shared.clone(),
            original: None,
        })
    }

    /// The default context, through which every operation is done.
    #[inline]
    pub fn context(&self) -> Context<'_> {
        self.shared.default.context()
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
            }),
        }
    }

    /// The format of its rings, as [`Builder::ring_format`](crate::Builder::ring_format) selects it.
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

    /// The backend in use, or `None` for a [transport of the caller's](crate::Builder::transport).
    pub fn backend(&self) -> Option<Backend> {
        self.instance.backend
    }

    /// On PE 0, why the job uses TCP though the machine has an active RDMA port. It is also logged.
    pub fn network_warning(&self) -> Option<&str> {
        self.instance.network_warning.as_deref()
    }

    /// This PE's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.instance.local_rank
    }

    /// Completes this PE's operations, and ends it once every other PE is finishing too.
    ///
    /// Until then its memory can be reached, and the others' waits on variables go on, so this is
    /// also how a PE leaves early. A collective or a lock that needs this PE is an error.
    ///
    /// It gives an error if a peer has failed, or has left without this call: at once, or after
    /// waiting for the others if that was [acknowledged](Context::acknowledge_failure).
    pub fn finish(self) -> Result<()> {
        crate::bootstrap::check_program_mpi()?;
        self.finish_shared()
    }

    /// Does all that [`finish`](Self::finish) does, except drop the job. It is for a job that is
    /// shared through an `Arc`.
    pub fn finish_shared(&self) -> farput_core::Result<()> {
        let (pe, liveness) = (self.context(), &self.instance.liveness);
        require(liveness.is_member(), "this PE has failed, or is a forked child of its process")?;
        let is_peer_loss = |error: &farput_core::Error| matches!(error.loss(), Loss::Peer(_));
        // If a barrier timed out, the other PEs may still be in it and need this one to complete it.
        if let Err(error @ farput_core::Error::Timeout { .. }) = pe.resume_barrier_all() {
            return Err(error);
        }
        let drained = pe.drain();
        if let Err(error) = drained
            && !is_peer_loss(&error)
        {
            return Err(error);
        }
        self.announce(Farewell::Finishing);
        let met = pe.wait_for_all_to_finish(farput_os::thread::note_waiting);
        // If this PE gives up waiting, others may still need its memory. So it counts as finished
        // only if the wait succeeded, or failed because of a peer.
        if met.as_ref().err().is_none_or(is_peer_loss) {
            self.shared.farewell.get_or_init(|| Farewell::Finishing);
        }
        if met.is_ok() {
            self.instance.reports.gather_profiles();
        }
        met.and(drained)
    }

    /// Ends this PE as failed, so that every peer's wait on it ends with an error that names it.
    /// So do the waits of this PE's own threads.
    pub fn fail(&self) {
        let liveness = &self.instance.liveness;
        self.name_cause();
        liveness.leave(PeerState::Failed);
        liveness.record(self.context().pe(), PeerState::Failed);
        self.instance.world().notice_failures();
        if !liveness.is_forked() {
            lock(&self.shared.kernel_listeners).iter().for_each(|listener| listener.0());
        }
    }

    /// Calls `listener` whenever a PE has gone, also if that is this one and it has failed.
    pub(crate) fn tell_kernels_by(&self, listener: impl Fn() + Send + Sync + 'static) {
        let listener = Arc::new(listener);
        lock(&self.shared.kernel_listeners).push(KernelListener(listener.clone()));
        self.instance.liveness.on_change(Box::new(move || listener()));
    }

    /// Makes a later drop say that this PE's work is done, so that it ends no peer's wait.
    pub(crate) fn mark_done(&self) {
        self.shared.farewell.get_or_init(|| Farewell::Ended);
    }

    /// Leaves the job as a PE whose work is done, without waiting for the others. It frees nothing,
    /// so it suits a process that exits while other threads may still be in calls.
    pub fn leave(&self) {
        self.mark_done();
        self.depart();
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.shared.origin
    }

    fn announce(&self, farewell: Farewell) {
        self.instance.liveness.say_farewell(farewell);
    }

    /// If this PE is leaving because a peer failed or left early, tells the others which peer that
    /// was, so that their errors name it and not this PE.
    fn name_cause(&self) {
        let (context, liveness) = (self.context(), &self.instance.liveness);
        if let Some(pe) = self.instance.world().blamed()
            && (context.peer_state(pe) == Ok(PeerState::Failed)
                || liveness.farewell(pe).is_some_and(Farewell::is_early))
        {
            liveness.name_cause(pe);
        }
    }

    /// Completes this PE's operations, tells the others how it leaves, and closes the transport.
    fn depart(&self) {
        let liveness = &self.instance.liveness;
        if std::thread::panicking() {
            self.fail();
        } else if liveness.is_member() {
            let timed_out = self.instance.world().has_timed_out();
            // Naming the cause comes first, since the drain may meet peers that left later.
            if self.shared.farewell.get().is_none() {
                self.name_cause();
            }
            match (self.context().drain().map_err(|error| error.loss()), self.shared.farewell.get())
            {
                // Operations that were lost with a peer are no fault of this PE's.
                (Ok(()) | Err(Loss::Peer(_)), Some(Farewell::Finishing)) => {}
                (Ok(()) | Err(Loss::Peer(_)), farewell) => {
                    let early = if timed_out { Farewell::TimedOut } else { Farewell::Dropped };
                    self.announce(farewell.copied().unwrap_or(early));
                }
                (Err(_), _) => self.fail(),
            }
        }
        // This PE goes on watching its peers for as long as it serves them.
        crate::backend::close(&self.instance);
        liveness.leave(PeerState::Finished);
        self.instance.reports.leave();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.original.is_some() {
            self.depart();
            self.original = None;
            if Arc::strong_count(&self.shared) > 1 {
                // Nothing watches the peers any more, so a hold's wait might never end.
                self.instance.world().close();
            }
        }
    }
}
