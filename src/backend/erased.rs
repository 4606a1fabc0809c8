//! A [`Plugin`] and its transport as trait objects, so that one list and one job can hold any.

use std::sync::Arc;
use std::time::Duration;

use farput_core::{Bootstrap, Endpoint, Region, Transport, World};
use farput_gpu::mlx5::QueueSet;

use super::plugin::NO_MLX5;
use super::{Members, Plan, Plugin, Setting};
use crate::Result;

/// See [`Plugin`] for each method.
pub(super) trait AnyPlugin: Sync {
    fn name(&self) -> &'static str;
    fn settings(&self) -> &'static [Setting];
    fn is_network(&self) -> bool;
    fn fits(&self, plan: &Plan<'_>) -> Result<(), String>;
    fn describe(&self, plan: &Plan<'_>) -> Vec<(String, String)>;
    fn open(
        &'static self,
        plan: &Plan<'_>,
        members: &mut Members<'_>,
    ) -> Result<Box<dyn AnyTransport>>;
}

impl<P: Plugin> AnyPlugin for P {
    fn name(&self) -> &'static str {
        P::NAME
    }

    fn settings(&self) -> &'static [Setting] {
        P::SETTINGS
    }

    fn is_network(&self) -> bool {
        P::IS_NETWORK
    }

    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        Plugin::fits(self, plan)
    }

    fn describe(&self, plan: &Plan<'_>) -> Vec<(String, String)> {
        Plugin::describe(self, plan)
    }

    fn open(
        &'static self,
        plan: &Plan<'_>,
        members: &mut Members<'_>,
    ) -> Result<Box<dyn AnyTransport>> {
        Ok(Box::new(OfPlugin { plugin: self, transport: Plugin::open(self, plan, members)? }))
    }
}

/// An open transport, and what its backend does with it. See [`Plugin`] for the provided methods.
pub(crate) trait AnyTransport: Send + Sync {
    fn as_transport(&self) -> &dyn Transport;

    fn open_boxed(&self) -> farput_core::Result<Box<dyn Endpoint + '_>>;

    fn pins_memory(&self) -> bool {
        false
    }

    fn close(&self, _give_up: &dyn Fn(Duration) -> bool) -> farput_core::Result<()> {
        Ok(())
    }

    fn still_reaches(&self, _region: &Region) -> bool {
        false
    }

    fn connect_mlx5(
        &self,
        _: &World<'_>,
        _: &mut dyn Bootstrap,
    ) -> farput_core::Result<Arc<dyn QueueSet>> {
        Err(NO_MLX5)
    }
}

struct OfPlugin<P: Plugin> {
    plugin: &'static P,
    transport: P::Transport,
}

impl<P: Plugin> AnyTransport for OfPlugin<P> {
    fn as_transport(&self) -> &dyn Transport {
        &self.transport
    }

    fn open_boxed(&self) -> farput_core::Result<Box<dyn Endpoint + '_>> {
        Ok(Box::new(self.transport.open()?))
    }

    fn pins_memory(&self) -> bool {
        self.plugin.pins_memory(&self.transport)
    }

    fn close(&self, give_up: &dyn Fn(Duration) -> bool) -> farput_core::Result<()> {
        self.plugin.close(&self.transport, give_up)
    }

    fn still_reaches(&self, region: &Region) -> bool {
        self.plugin.still_reaches(&self.transport, region)
    }

    fn connect_mlx5(
        &self,
        world: &World<'_>,
        pes: &mut dyn Bootstrap,
    ) -> farput_core::Result<Arc<dyn QueueSet>> {
        self.plugin.connect_mlx5(&self.transport, world, pes)
    }
}

/// Wraps a transport from [`Builder::transport`](crate::Builder::transport), which has no plugin.
pub(crate) fn unnamed(transport: impl Transport + 'static) -> Box<dyn AnyTransport> {
    struct Unnamed<T>(T);

    impl<T: Transport> AnyTransport for Unnamed<T> {
        fn as_transport(&self) -> &dyn Transport {
            &self.0
        }

        fn open_boxed(&self) -> farput_core::Result<Box<dyn Endpoint + '_>> {
            Ok(Box::new(self.0.open()?))
        }
    }

    Box::new(Unnamed(transport))
}
