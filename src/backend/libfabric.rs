//! The job's side of the libfabric backend.

use farput_backend_libfabric::{Gpu, Libfabric, Options, Provider};

use super::{Members, Plan, Plugin};
use crate::{HeapKind, Result};

fn options(plan: &Plan<'_>) -> Options {
    let mut options = Options::default();
    options.spans_machines = plan.spans_machines();
    options.nics = plan.settings.nic.names.iter().map(|(name, _port)| name.clone()).collect();
    options.link_timeout = plan.link_timeout();
    // Which GPU it is does not matter for the choice of a provider, and opening it is slow.
    options.gpu = (plan.heap().0 == HeapKind::Device).then_some(Gpu::Cuda(0));
    options
}

/// This PE's GPU, unless it is a stand-in that no NIC can reach.
#[cfg_attr(not(any(feature = "cuda", feature = "hip")), expect(unused_variables))]
fn gpu(members: &Members<'_>) -> Option<Gpu> {
    #[cfg(feature = "cuda")]
    if let Ok(cuda) = members.gpu.cuda() {
        return Some(Gpu::Cuda(cuda.ordinal() as u32));
    }
    #[cfg(feature = "hip")]
    if let Ok(hip) = members.gpu.hip() {
        return Some(Gpu::Hip(hip.ordinal() as u32));
    }
    None
}

pub(super) struct LibfabricPlugin;

impl Plugin for LibfabricPlugin {
    type Transport = Libfabric;
    const NAME: &'static str = "libfabric";

    /// Over sockets or shared memory, farput's own backends are faster.
    fn fits(&self, plan: &Plan<'_>) -> Result<(), String> {
        match Provider::choose(&options(plan))? {
            provider if provider.is_rdma() || plan.is_named() => Ok(()),
            provider => Err(format!(
                "it has no RDMA provider: set FARPUT_BACKEND=libfabric to use {}",
                provider.name()
            )),
        }
    }

    fn open(&self, plan: &Plan<'_>, members: &mut Members<'_>) -> Result<Libfabric> {
        let mut options = options(plan);
        options.turn = members.local_rank();
        options.addresses.clone_from(&members.network().addresses);
        options.gpu = options.gpu.and_then(|_| gpu(members));
        Libfabric::connect(&options, members.bootstrap())
    }

    fn pins_memory(&self, transport: &Libfabric) -> bool {
        transport.is_rdma()
    }

    fn describe(&self, plan: &Plan<'_>) -> Vec<(String, String)> {
        let Ok(provider) = Provider::choose(&options(plan)) else { return Vec::new() };
        vec![
            ("library".into(), format!("libfabric {}", provider.library_version())),
            ("provider".into(), provider.to_string()),
        ]
    }
}
