//! Kernels that post to an mlx5 NIC themselves. Opening a device context is not collective, so the
//! queue pairs are connected at start-up, and lent to one context after another.

mod lease;

use std::sync::{Arc, Mutex};

use farput_core::{AtomicOp, Bootstrap, Error, World};
use farput_gpu::mlx5::{self, Lane, Pair};
pub(crate) use lease::Lease;

use crate::backend::AnyTransport;
use crate::liveness::lock;
use crate::settings::Settings;
use crate::{Builder, Result};

/// Connects one lane on a NIC that is not farput's.
pub(crate) type Connect =
    Arc<dyn Fn(&World<'_>, &mut dyn Bootstrap) -> farput_core::Result<Arc<dyn Lane>> + Send + Sync>;

impl Builder {
    /// How many device contexts at once may have their kernels post to an mlx5 NIC themselves, with
    /// no proxy (`FARPUT_MLX5`). It is 0 at first. Otherwise start-up fails unless the backend is
    /// `ibverbs` on such a NIC. Not run on a NIC.
    #[must_use]
    pub fn mlx5(self, contexts: usize) -> Self {
        self.set("FARPUT_MLX5", move |s| s.nic.mlx5 = contexts)
    }

    /// Takes those contexts' queue pairs from a model of the NIC. It is not a promised interface.
    #[doc(hidden)]
    #[must_use]
    pub fn mlx5_model(mut self, connect: Connect) -> Self {
        self.mlx5_model = Some(connect);
        self
    }
}

/// A PE's lanes. Peers' kernels need all of them, whether or not this PE's use any.
#[derive(Default)]
pub(crate) struct Lanes {
    free: Mutex<Vec<Arc<dyn Lane>>>,
    count: usize,
}

impl Lanes {
    /// As many as the settings ask for. All PEs call it together.
    pub fn connect(
        settings: &Settings,
        model: Option<&Connect>,
        transport: &dyn AnyTransport,
        world: &World<'_>,
        pes: &mut dyn Bootstrap,
    ) -> Result<Self> {
        let mut connect = || -> farput_core::Result<Arc<dyn Lane>> {
            let lane = match model {
                Some(model) => model(world, pes),
                None => transport.connect_mlx5(world, pes),
            }?;
            // Kernels leave 64-bit atomics to the NIC, so everyone else must too.
            if !world.capabilities().atomics64.contains(AtomicOp::CompareSwap) {
                let what = "posting from kernels to a NIC that has no atomics";
                return Err(Error::Unsupported { what, remedy: "set FARPUT_MLX5=off" });
            }
            lane.pairs().iter().try_for_each(Pair::check).map(|()| lane)
        };
        let count = settings.nic.mlx5;
        let free = (0..count).map(|_| connect()).collect::<farput_core::Result<_>>()?;
        Ok(Self { free: Mutex::new(free), count })
    }

    /// One that no context has and on which nothing is in flight, or none if the setting is off.
    fn take(&self) -> farput_core::Result<Option<Arc<dyn Lane>>> {
        let mut free = lock(&self.free);
        match free.iter().position(|lane| mlx5::is_idle(&**lane)) {
            Some(nth) => Ok(Some(free.remove(nth))),
            None if self.count == 0 => Ok(None),
            None => Err(Error::Limit {
                what: "device contexts that post to the NIC, open or with entries in flight",
                need: self.count as u64 + 1,
                limit: self.count as u64,
                remedy: "raise FARPUT_MLX5",
            }),
        }
    }
}
