//! Kernels that post to an mlx5 NIC themselves, against a model of one.

mod cases;
mod memory;
mod model;
mod queue;
pub mod rate;
#[cfg(feature = "ibverbs")]
mod rdma_core;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use farput::gpu::Cpu;
use farput::{Builder, HeapKind};
use farput_test_support::mixed;
use model::Model;
use queue::Behaviour;

use crate::{Suite, faults, network, streams, teams};

/// Compilers take long over all the kernels, and these use each operation.
pub const FEW_KERNELS: &str =
    concat!(include_str!("../../kernels.cu"), include_str!("../../mlx5.cuh"));

fn page_size() -> usize {
    // SAFETY: it only reads a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Adds the common cases, and then those of this path alone. `runs_all` says that no filter applies.
pub fn add(suite: &mut Suite, base: &Builder, runs_all: bool) {
    let network = network::between_all(base);
    // Some cases open a second device context.
    let usual = Behaviour { contexts: 2, ..Behaviour::default() };
    let in_pairs = network::between_pairs(base).proxy_threads(2);
    let mut configurations = vec![
        ("mlx5", usual, network.clone(), 2),
        ("mlx5 beside mapped PEs", Behaviour { slots: 256, ..usual }, in_pairs, 3),
    ];
    // The model reaches a device heap only where that is the CPU's memory.
    if suite.is_on_cpu() {
        let cluster = mixed::cluster(base, &(Arc::new(Cpu) as _));
        configurations.push(("mlx5, device heap", usual, cluster, 3));
    }
    for (configuration, behaviour, builder, pes) in configurations {
        let heap =
            if configuration.ends_with("device heap") { HeapKind::Device } else { HeapKind::Host };
        let model = Model::new(behaviour);
        let (builder, named) = (model.serve(&builder), |name| format!("{name} [{configuration}]"));
        let on_streams = if configuration == "mlx5" { streams::CASES } else { &[] };
        for (name, case) in [&suite.common_cases(heap), on_streams].concat() {
            suite.on_threads(&named(name), &builder, pes, case);
        }
        suite.on_threads(&named("misuse"), &builder, pes, faults::misuse);
        suite.on_threads(&named("team misuse"), &builder, 2, teams::misuse);
        // Stores straight into a dead peer's device heap are not counted as lost.
        let apart = builder.clone().shared_memory(false);
        suite.with_builder(&named("dead peer"), &apart, faults::dead_peer);
        suite.with_builder(&named("dead member"), &builder, teams::dead_member);
        suite.add(&named("the model's verdict"), move |_| {
            if runs_all { model.has_seen_all() } else { model.verdict() }
        });
    }
    for (name, case) in cases::CASES {
        suite.with_builder(name, &network, case);
    }
    #[cfg(feature = "ibverbs")]
    rdma_core::cases::add(suite, base);
    // The same kernels, where the setting is off.
    for (name, case) in &crate::cases::CASES[..4] {
        suite.on_threads(&format!("{name} [mlx5 off]"), &network, 2, case);
    }
}
