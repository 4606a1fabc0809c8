//! Kernels that post to an mlx5 NIC themselves, against a model of one.

mod cases;
mod memory;
mod model;
mod queue;
mod rate;
#[cfg(feature = "ibverbs")]
mod rdma_core;
mod request;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use farput::gpu::Cpu;
use farput::{Builder, HeapKind};
use model::Model;
use queue::Manner;

use crate::{Suite, faults, mixed, network, streams, teams};

/// Compilers take long over all the kernels, and these use each operation.
pub const FEW_KERNELS: &str =
    concat!(include_str!("../../kernels.cu"), include_str!("../../mlx5.cuh"));

fn page_size() -> usize {
    // SAFETY: it only reads a number.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Suite {
    /// The cases of every configuration, and then those of this path alone.
    pub(crate) fn run_on_mlx5(&mut self, base: &Builder) {
        let network = network::between_all(base);
        if self.words == ["rate"] {
            return self.case("rate", false, |form| rate::measure(&network, form));
        }
        // Some cases open a second device context.
        let usual = Manner { contexts: 2, ..Manner::default() };
        let in_pairs = network::between_pairs(base).proxy_threads(2);
        let mut configurations = vec![
            ("mlx5", usual, network.clone(), 2),
            ("mlx5 beside mapped PEs", Manner { slots: 256, ..usual }, in_pairs, 3),
        ];
        // The model reaches a device heap only where that is the CPU's memory.
        if self.form.as_ref().is_ok_and(|form| !form.is_gpu()) {
            let cluster = mixed::cluster(base, &(Arc::new(Cpu) as _));
            configurations.push(("mlx5, device heap", usual, cluster, 3));
        }
        for (configuration, manner, builder, pes) in configurations {
            let heap = if configuration.ends_with("device heap") {
                HeapKind::Device
            } else {
                HeapKind::Host
            };
            let (model, passed) = (Model::new(manner), self.counts[0]);
            let (builder, named) =
                (model.serve(&builder), |name| format!("{name} [{configuration}]"));
            let on_streams = if configuration == "mlx5" { streams::CASES } else { &[] };
            for (name, case) in [&self.cases(heap), on_streams].concat() {
                self.on_threads(&named(name), false, &builder, pes, case);
            }
            self.on_threads(&named("misuse"), false, &builder, pes, faults::misuse);
            self.on_threads(&named("team misuse"), false, &builder, 2, teams::misuse);
            // Stores straight into a dead peer's device heap are not counted as lost.
            let apart = builder.clone().shared_memory(false);
            self.case(&named("dead peer"), false, |form| faults::dead_peer(&apart, form));
            self.case(&named("dead member"), false, |form| teams::dead_member(&builder, form));
            let ran_all = self.words.is_empty() && self.counts[0] > passed;
            self.case(&named("the model's verdict"), false, |_| {
                if ran_all { model.has_seen_all() } else { model.verdict() }
            });
        }
        for (name, case) in cases::CASES {
            self.case(name, false, |form| case(&network, form));
        }
        #[cfg(feature = "ibverbs")]
        self.run_on_rdma_core(base);
        // The same kernels, where the setting is off.
        for (name, case) in &crate::CASES[..4] {
            self.on_threads(&format!("{name} [mlx5 off]"), false, &network, 2, case);
        }
    }
}
