//! The list of backends, and how to add one to it.
//!
//! A backend implements [`Plugin`]. farput's own are Cargo features, and [`register`] adds any other.
//! A job uses the one that `FARPUT_BACKEND` names, or else the first in the list that fits it.
//! `docs/backends.md` walks through an example.

mod choose;
mod close;
pub(crate) mod device_heap;
mod erased;
mod ipc;
#[cfg(feature = "libfabric")]
mod libfabric;
mod list;
#[cfg(feature = "ro-mpi")]
pub mod mpi;
mod name;
mod plugin;
mod register;
#[cfg(feature = "tcp")]
mod tcp;
#[cfg(feature = "ibverbs")]
pub(crate) mod verbs;

use std::sync::Arc;

pub(crate) use choose::{choose, rdma_ports};
pub(crate) use close::close;
pub(crate) use erased::{AnyTransport, unnamed};
use farput_backend_ipc::machine_id;
use farput_core::{Bootstrap, Transport};
use farput_gpu::DeviceHeap;
pub(crate) use list::settings;
pub use name::Backend;
pub use plugin::{Members, PeerStates, Plan, Plugin, Setting};
pub use register::register;

use crate::device::Gpu;
use crate::membership::Membership;
use crate::settings::Settings;
pub use crate::settings::parse;
use crate::{Result, agreement};

/// Makes one PE's transport for [`Builder::transport`](crate::Builder::transport).
pub(crate) type Factory =
    Arc<dyn Fn(&mut dyn Bootstrap) -> Result<Box<dyn AnyTransport>> + Send + Sync>;

/// One PE's transports.
pub(crate) struct Opened {
    /// `None` for a transport from a [`Factory`].
    pub backend: Option<Backend>,
    pub main: Box<dyn AnyTransport>,
    /// Maps the PEs of this machine, beside a network transport.
    pub nearby: Option<Box<dyn Transport>>,
    /// The part of either that maps device memory for kernels.
    pub device_heap: DeviceHeap,
    /// See [`Plugin::pins_memory`].
    pub pins_memory: bool,
    /// See [`Job::network_warning`](crate::Job::network_warning).
    pub warning: Option<String>,
}

impl Opened {
    /// Whether the heap's pages can come and go. Any other network may register them with a NIC.
    pub fn leaves_heap_unpinned(&self) -> bool {
        matches!(self.backend, Some(Backend::Ipc | Backend::Tcp))
    }
}

/// Opens the job's transports. All PEs call it together.
pub(crate) fn open(
    settings: &Settings,
    factory: Option<&Factory>,
    membership: &mut Membership,
    gpu: &Gpu,
) -> Result<Opened> {
    crate::limits::check_room_to_start()?;
    let mpi_obstacle = membership.mpi.obstacle().map(str::to_owned);
    let spans_machines = membership.local_pes < membership.bootstrap.size();
    let plan = Plan { settings, spans_machines, mpi_obstacle: mpi_obstacle.as_deref() };
    let choice = match factory {
        None => Some(agree_on_backend(&plan, &mut *membership.bootstrap)?),
        Some(_) => {
            let name = "the caller's own transport".into();
            agreement::check(settings, name, &mut *membership.bootstrap).map(|()| None)?
        }
    };
    let backend = choice.as_ref().map(|choice| choice.backend);
    let warning = choice
        .filter(|choice| membership.bootstrap.rank() == 0 && choice.fell_to_tcp())
        .and_then(|choice| choice.warning(&rdma_ports()))
        .inspect(|warning| log::warn!("{warning}"));
    let plugin = backend.and_then(Backend::plugin);
    let is_network = plugin.is_none_or(|plugin| plugin.is_network());
    let has_nearby = is_network && settings.shared_memory && Backend::Ipc.is_compiled_in();
    let machine = if has_nearby { machine_id()? } else { 0 };
    let device_heap = DeviceHeap::unopened(is_network.then_some(machine));
    let main = match factory {
        Some(factory) => factory(&mut *membership.bootstrap)?,
        None => {
            let members = &mut Members { membership, gpu, device_heap: &device_heap };
            plugin.expect("only a backend that has a plugin fits").open(&plan, members)?
        }
    };
    if is_network {
        device_heap::require_atomics(main.as_transport(), settings)?;
    }
    let nearby = has_nearby.then(|| ipc::beside_network(&device_heap));
    let pins_memory = main.pins_memory();
    Ok(Opened { backend, main, nearby, device_heap, pins_memory, warning })
}

/// Chooses this PE's backend, and fails unless all PEs have chosen the same.
fn agree_on_backend(plan: &Plan<'_>, pes: &mut dyn Bootstrap) -> Result<choose::Choice> {
    let chosen = choose(plan);
    let meant = chosen.as_ref().ok().map(|choice| choice.backend).or(plan.settings.backend);
    let agreed = agreement::check(plan.settings, meant.map_or("none", Backend::name).into(), pes);
    // A PE that has no backend at all says why. Any other first learns whether the rest agree.
    if meant.is_some() { agreed.and(chosen) } else { chosen }
}

/// Whether a job of MPI ranks on several machines would run over MPI.
pub(crate) fn would_choose_mpi(settings: &Settings) -> bool {
    let plan = Plan { settings, spans_machines: true, mpi_obstacle: None };
    choose(&plan).is_ok_and(|choice| choice.backend == Backend::RoMpi)
}
