//! The job's side of the InfiniBand and RoCE backend.

#[cfg(feature = "cuda")]
mod cuda;
mod mlx5;

use std::sync::Arc;

use farput_backend_ibverbs::{
    ConnectError, Handler, Options, PendingAnswer, Port, SideChannel, Verbs,
};
use farput_core::{Bootstrap, World};
use farput_gpu::mlx5::QueueSet;
use farput_rendezvous::Requests;

use super::{Members, Plan, Plugin};
use crate::error::cannot_start;
use crate::settings::Settings;
use crate::{Error, HeapKind, Result};

/// Beside one for each proxy thread: the shared one, the default context's, and one to spare.
const HOST_QUEUE_PAIRS: usize = 3;

/// Covers what the library keeps after the heap, and the rounding of each segment to whole pages.
const SPARE_BYTES: usize = 1 << 20;

fn options(settings: &Settings, local_rank: usize) -> Options {
    let (nic, mut options) = (&settings.nic, Options::default());
    options.nics.clone_from(&nic.names);
    options.local_rank = local_rank;
    options.gid_index = nic.gid_index;
    options.partition_key = nic.partition_key;
    options.mtu = nic.mtu;
    options.service_level = nic.service_level;
    options.traffic_class = nic.traffic_class;
    options.queue_pairs = nic.queue_pairs.unwrap_or(HOST_QUEUE_PAIRS + settings.proxy_threads);
    options.link_timeout = nic.link_timeout;
    options.ordered_writes = nic.ordered_writes;
    options
}

/// The port that the settings have this machine's first PE try first, GPUs aside; or why there is none.
pub(crate) fn port(settings: &Settings) -> Result<Port> {
    Port::choose(&options(settings, 0)).map_err(into_error)
}

fn into_error(error: ConnectError) -> Error {
    match error {
        ConnectError::Core(error) => error,
        other => cannot_start(other.to_string()),
    }
}

/// Start-up's sockets, as the way to connect a queue pair at its first use.
#[derive(Debug)]
struct OverSockets(Requests);

impl SideChannel for OverSockets {
    fn serve(&self, handler: Handler) {
        self.0.serve(handler);
    }

    fn request(&self, pe: usize, request: &[u8]) -> PendingAnswer {
        let mut request = self.0.send(pe, request);
        Box::new(move || request.poll())
    }
}

pub(super) struct VerbsPlugin;

impl Plugin for VerbsPlugin {
    type Transport = Verbs;
    const NAME: &'static str = "ibverbs";

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        port(plan.settings).map(drop).map_err(|error| error.to_string())
    }

    fn open(&self, plan: &Plan<'_>, members: &mut Members<'_>) -> Result<Verbs> {
        let mut options = options(plan.settings, members.local_rank());
        let (kind, heap_size) = plan.heap();
        let heap = if kind == HeapKind::Host { heap_size } else { 0 };
        let control = farput_core::Parts::most_control_bytes(members.bootstrap().size());
        options.expected_bytes = heap + control + SPARE_BYTES;
        let requests = members.network().requests.clone();
        options.side_channel = requests.map(|requests| Arc::new(OverSockets(requests)) as _);
        #[cfg(feature = "cuda")]
        let options = cuda::beside(members.gpu, kind, options);
        Verbs::connect(options, members.bootstrap()).map_err(into_error)
    }

    fn pins_memory(&self, _: &Verbs) -> bool {
        true
    }

    fn connect_mlx5(
        &self,
        verbs: &Verbs,
        world: &World<'_>,
        pes: &mut dyn Bootstrap,
    ) -> farput_core::Result<Arc<dyn QueueSet>> {
        mlx5::connect(verbs, world, pes)
    }

    /// Each port's MTU and GIDs, and those that a machine's first PE would use.
    fn describe(&self, plan: &Plan<'_>) -> Vec<(String, String)> {
        let line = |(port, heading): (Port, &str)| {
            let gids: String = port.gids.iter().map(|gid| format!(", {gid}")).collect();
            (format!("{}:{}", port.device, port.number), format!("{heading}MTU {}{gids}", port.mtu))
        };
        let chosen = port(plan.settings).ok().map(|port| (port, "CHOSEN, with "));
        Port::all().into_iter().map(|port| (port, "")).chain(chosen).map(line).collect()
    }
}
