//! The proxies of a device whose kernels produce the reverse-offload format.

use std::sync::{Arc, OnceLock};

use farput_backend_ro_mpi::format::{CollectiveProxy, ReverseOffload, Teams};
use farput_core::{Buffers, ContextOptions, Error, Team};
use farput_gpu::{Channel, DeviceMemory, Platform};

use crate::instance::Instance;
use crate::proxy_threads::ProxyThread;
use crate::stable::Stable;
use crate::{OwnedContext, Result};

/// As many as a PE can have.
const TEAMS: usize = 64;

/// What the proxies of one device share.
#[derive(Debug)]
pub(super) struct Offload {
    /// A team's communicator is 1 more than its index.
    teams: [OnceLock<Team<'static>>; TEAMS],
    memory: DeviceMemory,
    instance: Arc<Instance>,
}

impl Offload {
    pub fn new(instance: &Arc<Instance>, platform: &Arc<dyn Platform>) -> Arc<Self> {
        let (teams, memory) = ([const { OnceLock::new() }; TEAMS], DeviceMemory(platform.clone()));
        Arc::new(Self { teams, memory, instance: instance.clone() })
    }

    /// Keeps a team, and returns its communicator.
    pub fn add(&self, team: Team<'_>) -> Result<u64> {
        // SAFETY: the fields drop the teams before the instance.
        let mut team = team.rebind(unsafe { self.instance.lend_world() })?;
        for (communicator, place) in (1..).zip(&self.teams) {
            match place.set(team) {
                Ok(()) => return Ok(communicator),
                Err(refused) => team = refused,
            }
        }
        let (limit, remedy) = (TEAMS as u64, "ask for each team's communicator once");
        Err(Error::Limit { what: "teams of one device", need: limit + 1, limit, remedy }.into())
    }

    /// Starts the thread that drains `ring` and runs its collectives.
    ///
    /// # Safety
    ///
    /// The channel is this instance's, and outlives the thread.
    pub unsafe fn serve(
        self: &Arc<Self>,
        channel: &'static Channel<'static, ReverseOffload<'static>>,
        ring: usize,
    ) -> Result<ProxyThread> {
        let (instance, heap) = (&self.instance, self.instance.world().heap());
        let replies = channel.rings().device_addresses(ring).expect("rings are pinned").replies;
        let context = Stable::new(OwnedContext::new(instance, ContextOptions::default())?);
        // SAFETY: the thread drops the proxy before the context and its hold on `self`. The
        // channel's buffers are its own and the heap, neither of which is behind a plain reference.
        unsafe {
            let shared: &'static Self = &*Arc::as_ptr(self);
            let format = ReverseOffload::for_device(channel.heap_address(), heap.start, replies);
            // Only a device heap has data behind the GPU's cache.
            let format =
                if heap.region.host.is_none() { format.flushing(&shared.memory) } else { format };
            let consumer = channel.rings().consumer(ring, format)?;
            let buffers = Buffers::Within(channel.buffers());
            ProxyThread::around_ring(instance, ring, consumer, buffers, |proxy| {
                let proxy = CollectiveProxy::new(proxy, context.lend().context(), shared);
                (proxy, (context, self.clone()))
            })
        }
    }
}

impl Teams for Offload {
    fn find(&self, communicator: u64) -> Option<&Team<'_>> {
        self.teams.get(communicator.checked_sub(1)? as usize)?.get()
    }
}
