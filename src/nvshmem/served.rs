//! A module's shared memory, and the thread of the proxy that serves it.

use std::sync::Arc;

use farput_backend_nvshmem_compat::Version;
use farput_backend_nvshmem_compat::attach::{Heaps, SharedState};
use farput_core::{Element, Slice};
use farput_gpu::Platform;

use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::{Error, Job, Result};

/// How a module is served.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Lets kernels load and store the host heaps of PEs on this machine, as `nvshmem_ptr`, `iput`
    /// and `iget` need. All PEs give the same. Atomics still go through the proxy.
    pub direct: bool,
    /// Starts no proxy, for a caller that drains [`Nvshmem::ring`](super::Nvshmem::ring) itself.
    pub unserved: bool,
    /// Treats device heaps as those of GPUs that lack peer atomics, so that one GPU can test how
    /// kernels behave over PCIe.
    pub without_peer_atomics: bool,
    /// How many teams the PEs may have split off at once, for [`Runtime::add_team`](super::Runtime::add_team). Each takes
    /// 5.5 MiB of the heap. All PEs give the same, and no more than 62.
    pub teams: usize,
}

impl Options {
    /// The defaults, with `direct` as the job's [setting](crate::Builder::direct) has it.
    pub fn following_settings(job: &Job) -> Self {
        Self { direct: job.instance.settings.direct, ..Self::default() }
    }
}

#[derive(Debug)]
pub(super) struct Served {
    proxy: Option<ProxyThread>,
    pub state: Arc<SharedState>,
    instance: Arc<Instance>,
}

impl Served {
    /// `sync` is the array in which NVSHMEM's collectives wait. It is not freed before this is dropped.
    pub fn new(
        instance: &Arc<Instance>,
        platform: &Arc<dyn Platform>,
        version: Version,
        options: Options,
        sync: Slice<'_, u64>,
    ) -> Result<Self> {
        let world = instance.world();
        let is_on_host = world.heap().region.host.is_some();
        let addresses = heaps(instance, platform, options)?;
        let has_peer_atomics =
            !options.without_peer_atomics && instance.device_heap.has_peer_atomics();
        let heaps = Heaps { addresses, has_peer_atomics };
        let state = Arc::new(SharedState::new(world, platform, version, heaps, sync)?);
        let (shared, of_thread) = (state.clone(), instance.clone());
        let start = || {
            ProxyThread::for_ring(instance, 0, move |server| {
                // SAFETY: the state is this world's, and the caller keeps `sync`. None of the buffers
                // is ever behind a plain reference.
                unsafe {
                    let (consumer, buffers, wrap) = shared.proxy_parts(of_thread.world())?;
                    server.drain(consumer, buffers, wrap)
                }
            })
        };
        let proxy = (is_on_host && !options.unserved).then(start).transpose()?;
        Ok(Self { proxy, state, instance: instance.clone() })
    }

    pub fn address<T: Element>(&self, array: Slice<'_, T>) -> Result<u64> {
        self.state.address(self.instance.world(), array)
    }

    pub fn check(&self) -> Result<()> {
        self.state.check(self.instance.world(), || self.instance.liveness.exit_status())
    }

    /// Completes all that kernels which have ended left in the ring.
    pub fn quiet(&self) -> Result<()> {
        self.proxy.iter().try_for_each(ProxyThread::quiet)?;
        self.check()
    }

    /// Stops the proxy's thread, before the rest is leaked.
    pub fn end_proxy(&mut self) {
        self.proxy = None;
    }
}

/// Lets the GPU reach the heaps, and returns its address for each, or 0.
pub(super) fn heaps(
    instance: &Instance,
    platform: &Arc<dyn Platform>,
    options: Options,
) -> Result<Vec<u64>> {
    let world = instance.world();
    if world.heap().region.host.is_some() {
        let mut reached = instance.kernel_memory.main_heap(platform, options.direct)?;
        reached.peers[world.pe()] = reached.address;
        return Ok(reached.peers);
    }
    // A network would execute a device heap's atomics, and only a proxy could reach it, but NVSHMEM's
    // kernels get none on a device heap.
    let heap = &instance.device_heap;
    heap.addresses().filter(|_| !heap.is_nearby()).ok_or(Error::Unsupported {
        what: "a device heap beside a network, for NVSHMEM's kernels,",
        remedy: "set FARPUT_HEAP=host, or on one machine FARPUT_BACKEND=ipc",
    })
}
