//! Choosing and opening a job's transport.

pub(crate) mod device_heap;
#[cfg(feature = "ro-mpi")]
pub mod mpi;
#[cfg(feature = "ibverbs")]
pub(crate) mod verbs;

use std::any::Any;
use std::sync::Arc;

use farput_core::{Bootstrap, Endpoint, Transport};
use farput_gpu::DeviceHeap;

use crate::bootstrap::Membership;
use crate::device::Gpu;
use crate::settings::Settings;
use crate::{Backend, Error, Result, agreement};

/// A [`Transport`] whose endpoints can be opened without knowing its type.
pub(crate) trait AnyTransport: Transport + Any {
    fn open_boxed(&self) -> farput_core::Result<Box<dyn Endpoint + '_>>;
}

impl<T: Transport + 'static> AnyTransport for T {
    fn open_boxed(&self) -> farput_core::Result<Box<dyn Endpoint + '_>> {
        Ok(Box::new(self.open()?))
    }
}

/// Makes one PE's transport for a backend that is not farput's.
pub(crate) type Factory =
    Arc<dyn Fn(&mut dyn Bootstrap) -> Result<Box<dyn AnyTransport>> + Send + Sync>;

/// One PE's transports.
pub(crate) struct Opened {
    /// `None` for a transport that is not farput's.
    pub backend: Option<Backend>,
    pub main: Box<dyn AnyTransport>,
    /// Maps the PEs of this machine, beside a network transport.
    pub nearby: Option<Box<dyn Transport>>,
    /// The part of either that maps device memory for kernels.
    pub device_heap: DeviceHeap,
}

/// Why `backend` cannot serve this job from this PE, if it cannot.
#[cfg_attr(not(feature = "ibverbs"), expect(unused_variables))]
pub(crate) fn obstacle(
    backend: Backend,
    settings: &Settings,
    one_machine: bool,
    against_mpi: Option<&str>,
) -> Option<String> {
    let absent = || Some(format!("not compiled in: build with the feature \"{backend}\""));
    match backend {
        Backend::Ipc if !cfg!(feature = "ipc") => absent(),
        Backend::Ipc => (!one_machine).then(|| "the job spans machines".into()),
        Backend::RoMpi if !cfg!(feature = "ro-mpi") => absent(),
        Backend::RoMpi => against_mpi.map(str::to_owned),
        #[cfg(feature = "ibverbs")]
        Backend::Ibverbs => verbs::port(settings).err().map(|error| error.to_string()),
        #[cfg(not(feature = "ibverbs"))]
        Backend::Ibverbs => absent(),
    }
}

/// The backend that the settings name, or else the fastest that fits.
fn choose(settings: &Settings, one_machine: bool, against_mpi: Option<&str>) -> Result<Backend> {
    let fastest_first = [Backend::Ipc, Backend::Ibverbs, Backend::RoMpi];
    let mut reasons = Vec::new();
    // Whoever names a NIC wants it used across machines, or to hear why it cannot be.
    let names_nic = !one_machine && !settings.nic.names.is_empty();
    let named = settings.backend.or(names_nic.then_some(Backend::Ibverbs));
    for backend in fastest_first.into_iter().filter(|&b| named.is_none_or(|named| named == b)) {
        match obstacle(backend, settings, one_machine, against_mpi) {
            None => return Ok(backend),
            Some(reason) => reasons.push(format!("{backend}: {reason}")),
        }
    }
    Err(Error::Start(format!("no backend fits this job ({})", reasons.join("; "))))
}

/// Opens the job's transports. All PEs call it together.
#[cfg_attr(not(feature = "ibverbs"), expect(unused_variables))]
pub(crate) fn open(
    settings: &Settings,
    factory: Option<&Factory>,
    membership: &mut Membership,
    gpu: &Gpu,
) -> Result<Opened> {
    crate::limits::check_room_to_start()?;
    let bootstrap = &mut *membership.bootstrap;
    if let Some(factory) = factory {
        agreement::check(settings, "the caller's own transport".into(), bootstrap)?;
        return Opened::network(None, factory(bootstrap)?, settings);
    }
    let chosen =
        choose(settings, membership.local_pes == bootstrap.size(), membership.mpi.obstacle());
    // A PE that has no backend at all says why. Any other first learns whether the rest agree.
    let meant = chosen.as_ref().ok().copied().or(settings.backend);
    let agreed =
        agreement::check(settings, meant.map_or("none".into(), |b| b.to_string()), bootstrap);
    let backend = if meant.is_some() { agreed.and(chosen) } else { chosen }?;
    match backend {
        #[cfg(feature = "ibverbs")]
        Backend::Ibverbs => {
            let main = Box::new(verbs::open(settings, membership, gpu)?);
            Opened::network(Some(backend), main, settings)
        }
        #[cfg(feature = "ro-mpi")]
        Backend::RoMpi => {
            let main = Box::new(mpi::open(settings, membership)?);
            Opened::network(Some(backend), main, settings)
        }
        Backend::Ipc => Ok(Opened::one_machine()),
        #[cfg(not(all(feature = "ibverbs", feature = "ro-mpi")))]
        _ => unreachable!("`choose` gives only what is compiled in"),
    }
}
