//! Starting a job.

#[cfg(feature = "ro-mpi")]
mod mpi;
#[cfg(feature = "ibverbs")]
mod verbs;

use std::sync::Arc;
use std::time::Duration;

use farput_core::{Bootstrap, PeerState, Transport};
use farput_gpu::Platform;

use crate::backend;
use crate::bootstrap::{self, Rendezvous};
use crate::device::Gpu;
use crate::error::failed_peer;
use crate::instance::Instance;
use crate::membership::Membership;
use crate::origin::{Equipment, Origin};
use crate::settings::{Overrides, Settings};
use crate::{Backend, HeapKind, Job, Result, RingFormat, Spin, ThreadSeat, UniqueId};

/// How far a [growing](Builder::growing_heap) host heap can grow.
const LARGEST_GROWING_HEAP: usize = 256 << 30;

/// A job's settings. Each method wins over the environment variable that it names.
///
/// ```
/// let job = farput::Builder::new().heap_size(1 << 20).start()?;
/// assert_eq!(job.context().heap_usage().size, 1 << 20);
/// # Ok::<(), farput::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Builder {
    pub(crate) overrides: Overrides,
    pub(crate) equipment: Equipment,
    job_name: String,
    pub(crate) is_for_c: bool,
}

impl Builder {
    /// The defaults, and whatever the environment sets.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn set(
        mut self,
        name: &str,
        change: impl Fn(&mut Settings) + Send + Sync + 'static,
    ) -> Self {
        self.overrides.set(name, change);
        self
    }

    pub(crate) fn set_text(mut self, name: &str, text: &str) -> Self {
        self.overrides.set_text(name, text);
        self
    }

    /// What carries data between PEs (`FARPUT_BACKEND`). By default, the fastest that fits.
    #[must_use]
    pub fn backend(self, backend: Backend) -> Self {
        self.set("FARPUT_BACKEND", move |s| s.backend = Some(backend))
    }

    /// Sets any setting from text, as its environment variable would, a [backend's
    /// own](crate::backend::Setting) included. The name may be typed loosely, as in `"heap size"`. A
    /// wrong name is refused here, and a wrong value when the job starts.
    pub fn setting(self, name: &str, text: &str) -> Result<Self> {
        Ok(self.set_text(crate::settings::name_typed_as(name)?, text))
    }

    /// Uses a transport of the caller's. Every PE calls `make` once, together, as it starts.
    #[must_use]
    pub fn transport<T: Transport + 'static>(
        mut self,
        make: impl Fn(&mut dyn Bootstrap) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.equipment.transport =
            Some(Arc::new(move |bootstrap| Ok(backend::unnamed(make(bootstrap)?))));
        self
    }

    /// Whether PEs on one machine use shared memory beside a network transport (`FARPUT_SHARED_MEMORY`).
    #[must_use]
    pub fn shared_memory(self, on: bool) -> Self {
        self.set("FARPUT_SHARED_MEMORY", move |s| s.shared_memory = on)
    }

    /// The size in bytes of each PE's symmetric heap (`FARPUT_HEAP_SIZE`).
    #[must_use]
    pub fn heap_size(self, bytes: usize) -> Self {
        self.set("FARPUT_HEAP_SIZE", move |s| s.heap_size = bytes)
    }

    /// Lets a host heap grow, as a device heap does, unless `FARPUT_HEAP_SIZE` is set. Over `ipc` and
    /// `tcp` it reserves 256 GiB of addresses, and takes memory as it is used. Any heap that cannot
    /// grow, such as one that a NIC registers, has `otherwise` bytes.
    #[must_use]
    pub fn growing_heap(mut self, otherwise: usize) -> Self {
        self.equipment.fixed_heap_size = Some(otherwise);
        self
    }

    /// Where the symmetric heap lies (`FARPUT_HEAP`).
    #[must_use]
    pub fn heap(self, kind: HeapKind) -> Self {
        self.set("FARPUT_HEAP", move |s| s.heap = kind)
    }

    /// The deadline of every wait that is not given its own, in kernels too (`FARPUT_TIMEOUT`).
    #[must_use]
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into();
        self.set("FARPUT_TIMEOUT", move |s| s.timeout = timeout)
    }

    /// How long start-up waits for the other PEs (`FARPUT_START_TIMEOUT`).
    #[must_use]
    pub fn start_timeout(self, timeout: Duration) -> Self {
        self.set("FARPUT_START_TIMEOUT", move |s| s.start_timeout = timeout)
    }

    /// How long a network tries to reach a peer before that peer counts as failed
    /// (`FARPUT_LINK_TIMEOUT`).
    #[must_use]
    pub fn link_timeout(self, timeout: Duration) -> Self {
        self.set("FARPUT_LINK_TIMEOUT", move |s| s.nic.link_timeout = timeout)
    }

    /// The GPU that this PE uses, through its primary context (`FARPUT_GPU`). By default a
    /// machine's PEs take its GPUs in turn.
    #[must_use]
    pub fn gpu(self, ordinal: usize) -> Self {
        self.set("FARPUT_GPU", move |s| s.gpu = Some(ordinal))
    }

    /// Uses `platform` in place of the GPU that [`gpu`](Self::gpu) selects, for a device heap,
    /// [`Job::gpu`] and [`Job::device`]. With [`Cpu`](farput_gpu::Cpu), PEs that are threads can
    /// try a device heap on a machine that has no GPU.
    ///
    /// ```
    /// use farput::{Builder, HeapKind, gpu::Cpu};
    ///
    /// let builder = Builder::new().heap_size(1 << 20).heap(HeapKind::Device);
    /// let seen = builder.platform(std::sync::Arc::new(Cpu)).spawn(2, |job| -> farput::Result<usize> {
    ///     let pe = job.context();
    ///     let word = pe.alloc_zeroed::<usize>(1)?;
    ///     assert!(pe.address(&word, pe.pe())?.is_none());
    ///     pe.p(word.at(0), 10 + pe.pe(), 1 - pe.pe())?;
    ///     pe.barrier_all()?;
    ///     Ok(pe.g(word.at(0), pe.pe())?)
    /// })?;
    /// assert_eq!(seen, [11, 10]);
    /// # Ok::<(), farput::Error>(())
    /// ```
    #[must_use]
    pub fn platform(mut self, platform: Arc<dyn Platform>) -> Self {
        self.equipment.platform = Some(platform);
        self
    }

    /// How many rings a device context has, each with a proxy thread (`FARPUT_PROXY_THREADS`).
    #[must_use]
    pub fn proxy_threads(self, count: usize) -> Self {
        self.set("FARPUT_PROXY_THREADS", move |s| s.proxy_threads = count)
    }

    /// The cores that proxy threads are bound to, in turn (`FARPUT_PROXY_CORES`).
    #[must_use]
    pub fn proxy_cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        let cores: Vec<usize> = cores.into_iter().collect();
        self.set("FARPUT_PROXY_CORES", move |s| s.proxy_cores.clone_from(&cores))
    }

    /// How long an idle proxy or a wait polls before it starts to sleep (`FARPUT_SPIN`).
    #[must_use]
    pub fn spin(self, spin: Spin) -> Self {
        self.set("FARPUT_SPIN", move |s| s.spin = spin)
    }

    /// The size in bytes of each ring, a power of two (`FARPUT_RING_SIZE`).
    #[must_use]
    pub fn ring_size(self, bytes: usize) -> Self {
        self.set("FARPUT_RING_SIZE", move |s| s.ring_size = bytes)
    }

    /// The format of the rings of devices and of ring contexts (`FARPUT_RING_FORMAT`). PEs may differ.
    #[must_use]
    pub fn ring_format(self, format: RingFormat) -> Self {
        self.set("FARPUT_RING_FORMAT", move |s| s.ring_format = format)
    }

    /// Where kernels' rings lie (`FARPUT_RING_MEMORY`). Device memory needs an AMD GPU with a large
    /// BAR, and a proxy then flushes at every poll. Not run on hardware.
    #[must_use]
    pub fn ring_memory(self, kind: HeapKind) -> Self {
        self.set("FARPUT_RING_MEMORY", move |s| s.ring_memory = kind)
    }

    /// Whether kernels may copy straight to and from the host heaps of this machine's PEs
    /// (`FARPUT_DIRECT`). If not, all their data goes through the proxy.
    #[must_use]
    pub fn direct(self, on: bool) -> Self {
        self.set("FARPUT_DIRECT", move |s| s.direct = on)
    }

    /// How many device contexts at once may have their kernels post to an mlx5 NIC themselves, with
    /// no proxy (`FARPUT_MLX5`). It is 0 at first. Otherwise start-up fails unless the backend is
    /// `ibverbs` on such a NIC. Not run on a NIC.
    #[must_use]
    pub fn mlx5(self, contexts: usize) -> Self {
        self.set("FARPUT_MLX5", move |s| s.nic.mlx5 = contexts)
    }

    /// Takes those contexts' queue pairs from `connect` and not from the backend, so that kernels can
    /// be tested on a model of the NIC. All PEs call it together, once for each context.
    #[must_use]
    pub fn mlx5_model(mut self, connect: crate::mlx5::Connect) -> Self {
        self.equipment.mlx5_model = Some(connect);
        self
    }

    /// Makes communicators use slower links than they could, for testing (`FARPUT_TOPOLOGY`).
    #[must_use]
    pub fn topology(self, topology: crate::Topology) -> Self {
        self.set("FARPUT_TOPOLOGY", move |s| s.topology = topology)
    }

    /// The network interface, by name or address, on which PEs of different machines connect to
    /// start and to watch each other (`FARPUT_INTERFACE`).
    #[must_use]
    pub fn interface(self, name: &str) -> Self {
        self.set_text("FARPUT_INTERFACE", name)
    }

    /// Where the PEs of a job across machines meet, as `HOST` or `HOST:PORT`
    /// (`FARPUT_ROOT_ADDRESS`).
    #[must_use]
    pub fn root_address(self, address: &str) -> Self {
        self.set_text("FARPUT_ROOT_ADDRESS", address)
    }

    /// What a PE on another machine must prove that it holds: 16 or more random characters
    /// (`FARPUT_SECRET`).
    #[must_use]
    pub fn secret(self, secret: &str) -> Self {
        self.set_text("FARPUT_SECRET", secret)
    }

    /// Whether this PE counts its calls and its traffic, for [`Job::profile`] and for a table on
    /// standard error when the job ends (`FARPUT_PROFILE`). That makes small operations slower.
    #[must_use]
    pub fn profile(self, on: bool) -> Self {
        self.set("FARPUT_PROFILE", move |s| s.profile = on)
    }

    /// A name that keeps this job apart from others that the same processes start at the same
    /// time. It adds to the launcher's name for them, or to `FARPUT_JOB`.
    #[must_use]
    pub fn job_name(mut self, name: &str) -> Self {
        self.job_name = name.into();
        self
    }

    /// Joins the job that a launcher has started. With no launcher, this is a job of one PE.
    pub fn start(&self) -> Result<Job> {
        let (name, own_transport) = (self.job_name.clone(), self.equipment.transport.is_some());
        self.start_by(Rendezvous::Environment { name, own_transport, can_pause: !self.is_for_c })
    }

    /// Joins as PE `rank` of `size`, with an id that one of them made and passed to the others.
    pub fn start_with_id(&self, id: UniqueId, rank: usize, size: usize) -> Result<Job> {
        self.start_by(Rendezvous::UniqueId { id: id.0, rank, size })
    }

    /// Joins through the application's own [`Bootstrap`].
    pub fn start_with_bootstrap(&self, bootstrap: impl Bootstrap + Send + 'static) -> Result<Job> {
        self.start_by(Rendezvous::Custom(Box::new(bootstrap)))
    }

    /// Joins a job whose PEs are threads of this process. See also [`spawn`](Self::spawn).
    pub fn start_in_seat(&self, seat: ThreadSeat) -> Result<Job> {
        self.start_by(Rendezvous::Threads(seat))
    }

    pub(crate) fn start_by(&self, rendezvous: Rendezvous) -> Result<Job> {
        self.equipment.start(Settings::resolve(&self.overrides)?, rendezvous)
    }
}

impl Equipment {
    pub fn start(&self, settings: Settings, rendezvous: Rendezvous) -> Result<Job> {
        farput_os::stay_loaded();
        crate::error::name_settings_in_advice();
        // This also covers what MPI, verbs and GPU drivers open as they start.
        let _held = farput_os::descriptor::hold_standard();
        let are_threads = matches!(rendezvous, Rendezvous::Threads(_));
        let _ticker = (!are_threads).then(farput_os::clock::Ticker::start);
        let mut membership = bootstrap::join(rendezvous, &settings)?;
        let heap_size = settings.heap_size;
        let job = self.assemble(settings, &mut membership);
        job.map_err(|error| {
            let error = crate::limits::with_whole_need(error, heap_size, membership.local_pes);
            // A peer that is named may only have given up because another failed.
            let named = failed_peer(error);
            let first = named.and_then(|pe| membership.liveness.trace(pe));
            membership.liveness.leave(PeerState::Failed);
            match first {
                Some(pe) if first != named => farput_core::Error::PeerFailed { pe },
                _ => error,
            }
        })
    }

    fn assemble(&self, mut settings: Settings, membership: &mut Membership) -> Result<Job> {
        let local_rank = self.first_local_rank.unwrap_or(membership.local_rank);
        let equipment = Self { first_local_rank: Some(local_rank), ..self.clone() };
        let origin =
            Origin { equipment, network: membership.network.clone(), note: Default::default() };
        let gpu = Gpu::new(&settings, local_rank, self.platform.clone());
        let fixed_size = self.fixed_heap_size.filter(|_| !settings.is_heap_size_set);
        settings.heap_size = fixed_size.unwrap_or(settings.heap_size);
        let opened = backend::open(&settings, self.transport.as_ref(), membership, &gpu)?;
        if fixed_size.is_some() && settings.heap == HeapKind::Host && opened.leaves_heap_unpinned()
        {
            settings.heap_size = settings.heap_size.max(LARGEST_GROWING_HEAP);
        }
        let instance = Instance::new(settings, membership, opened, gpu, self.mlx5_model.as_ref())?;
        Job::new(instance, origin).and_then(try_device_heap)
    }
}

/// Ends the job now, and not at its first put, if the caller's transport has attached a device heap
/// that it cannot read.
fn try_device_heap(job: Job) -> Result<Job> {
    let (pe, settings) = (job.context(), &job.instance.settings);
    if settings.heap != HeapKind::Device || job.backend().is_some() {
        return Ok(job);
    }
    // SAFETY: the heap lasts as long as the job.
    let first = unsafe { pe.slice_at::<u8>(pe.world().heap().start, 1) }?;
    match pe.within(settings.start_timeout).read(&mut [0], first) {
        Ok(()) => Ok(job),
        Err(error) => {
            job.fail();
            Err(backend::device_heap::explain(error))
        }
    }
}

impl Job {
    /// Starts with the default settings and the environment's. See [`Builder::start`].
    pub fn start() -> Result<Self> {
        Builder::new().start()
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("overrides", &self.overrides).finish_non_exhaustive()
    }
}
