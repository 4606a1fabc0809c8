//! The proxies of a device whose kernels produce the reverse-offload format.

use std::sync::{Arc, OnceLock};

use farput_backend_ro_mpi::format::{CollectiveProxy, ReverseOffload, Teams};
use farput_core::{Buffers, ContextOptions, Error, Team};
use farput_gpu::{DeviceMemory, Platform};

use super::context::OwnedDeviceContext;
use crate::instance::Instance;
use crate::owned::Owned;
use crate::proxy_threads::ProxyThread;
use crate::{OwnedContext, Result};

/// The most teams that a PE can be in.
const TEAMS: usize = 64;

/// What the proxies of one device share.
#[derive(Debug)]
pub(super) struct Offload {
    /// Kernels name a team by its index here plus 1, since 0 is the world.
    teams: [OnceLock<Owned<Team<'static>, Instance>>; TEAMS],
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
        let mut team = Owned::new(self.instance.clone(), |instance| team.rebind(instance.world()))?;
        for (communicator, place) in (1..).zip(&self.teams) {
            match place.set(team) {
                Ok(()) => return Ok(communicator),
                Err(refused) => team = refused,
            }
        }
        let (limit, remedy) = (TEAMS as u64, "ask for each team's communicator once");
        Err(Error::Limit { what: "teams of one device", need: limit + 1, limit, remedy })
    }

    /// Starts the thread that drains `ring` and runs its collectives.
    pub fn serve(
        self: &Arc<Self>,
        context: &Arc<OwnedDeviceContext<ReverseOffload<'static>>>,
        ring: usize,
    ) -> Result<ProxyThread> {
        let (shared, context) = (self.clone(), context.clone());
        ProxyThread::for_ring(&self.instance, ring, move |server| {
            let (context, heap) = (context.get(), shared.instance.world().heap());
            let replies = context.rings().device_addresses(ring).expect("rings are pinned").replies;
            let format = ReverseOffload::for_device(context.heap_address(), heap.start, replies);
            // Only a device heap has data behind the GPU's cache.
            let format =
                if heap.region.host.is_none() { format.flushing(&shared.memory) } else { format };
            let consumer = context.rings().consumer(ring, format)?;
            let own = OwnedContext::new(&shared.instance, ContextOptions::default())?;
            let wrap = |proxy| CollectiveProxy::new(proxy, own.context(), &*shared);
            // SAFETY: the buffers are the device context's own and the heap. Neither is behind a plain
            // reference.
            unsafe { server.drain(consumer, Buffers::Within(context.buffers()), wrap) }
        })
    }
}

impl Teams for Offload {
    fn find(&self, communicator: u64) -> Option<&Team<'_>> {
        self.teams.get(communicator.checked_sub(1)? as usize)?.get().map(Owned::get)
    }
}
