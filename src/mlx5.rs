//! Connects the queue pairs that kernels post to themselves. `farput-gpu` does the posting.

use std::sync::Arc;

use farput_core::{Bootstrap, World};
use farput_gpu::mlx5::{Pool, QueueSet};

use crate::Result;
use crate::backend::AnyTransport;
use crate::settings::Settings;

/// Connects one queue set on a NIC that is not farput's.
pub(crate) type Connect = Arc<
    dyn Fn(&World<'_>, &mut dyn Bootstrap) -> farput_core::Result<Arc<dyn QueueSet>> + Send + Sync,
>;

/// Connects as many queue sets as the settings ask for. All PEs call it together.
pub(crate) fn connect(
    settings: &Settings,
    model: Option<&Connect>,
    transport: &dyn AnyTransport,
    world: &World<'_>,
    pes: &mut dyn Bootstrap,
) -> Result<Pool> {
    Pool::connect(settings.nic.mlx5, world, || match model {
        Some(model) => model(world, pes),
        None => transport.connect_mlx5(world, pes),
    })
}
