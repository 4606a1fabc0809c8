//! The settings with which kernels post to an mlx5 NIC themselves. `farput-gpu` implements that.

use std::sync::Arc;

use farput_core::{Bootstrap, World};
use farput_gpu::mlx5::{Pool, QueueSet};

use crate::backend::AnyTransport;
use crate::settings::Settings;
use crate::{Builder, Result};

/// Connects one queue set on a NIC that is not farput's.
pub(crate) type Connect = Arc<
    dyn Fn(&World<'_>, &mut dyn Bootstrap) -> farput_core::Result<Arc<dyn QueueSet>> + Send + Sync,
>;

impl Builder {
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
    pub fn mlx5_model(mut self, connect: Connect) -> Self {
        self.mlx5_model = Some(connect);
        self
    }
}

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
