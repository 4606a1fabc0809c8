//! The suite on the simulated network, which tests what the core makes of each kind of transport.

use farput_conformance::{Simulator, Suite};
use farput_core::{AtomicOp, Capabilities};

/// Raise `SIMULATED_SEEDS` to search further.
fn seeds() -> u64 {
    std::env::var("SIMULATED_SEEDS").map_or(1, |count| count.parse().unwrap())
}

fn passes(capabilities: Capabilities, pes_per_machine: usize) {
    for seed in 0..seeds() {
        for (pes, through_ring) in [(2, false), (5, false), (3, true)] {
            let simulator = Simulator::new(pes)
                .capabilities(capabilities)
                .pes_per_machine(pes_per_machine)
                .through_ring(through_ring)
                .seed(seed);
            let report = simulator.check(&Suite::new().quick(true));
            assert!(report.failed() + report.skipped() == 0, "{simulator:?}\n{report}");
        }
    }
}

/// In order, with compare-and-swap and add on 8 bytes, which do not match the CPU's.
fn like_infiniband() -> Capabilities {
    let mut capabilities = Simulator::COMPARE_SWAP_ONLY;
    capabilities.atomics64 = capabilities.atomics64.with(AtomicOp::Add);
    capabilities.fences = true;
    capabilities
}

#[test]
fn a_network_that_has_everything() {
    passes(Capabilities::SHARED_MEMORY, 1);
}

#[test]
fn a_network_like_efa() {
    passes(Simulator::EFA, 1);
}

#[test]
fn a_network_with_only_compare_swap() {
    let mut capabilities = Simulator::COMPARE_SWAP_ONLY;
    capabilities.atomics32 = capabilities.atomics64;
    passes(capabilities, 1);
}

#[test]
fn a_network_with_tiny_messages() {
    let mut capabilities = like_infiniband();
    capabilities.max_transfer = 100;
    passes(capabilities, 1);
}

#[test]
fn shared_memory_beside_a_network_like_infiniband() {
    passes(like_infiniband(), 2);
}

#[test]
fn shared_memory_beside_a_network_like_efa() {
    passes(Simulator::EFA, 2);
}

#[test]
#[cfg_attr(debug_assertions, ignore = "it takes minutes unless it is optimised")]
fn teams_and_collectives_at_scale() {
    let suite = Suite::new().quick(true).only(["collective/", "team/"]);
    for (pes, capabilities) in [(33, Simulator::EFA), (256, Capabilities::SHARED_MEMORY)] {
        Simulator::new(pes)
            .heap_size(2 << 20)
            .capabilities(capabilities)
            .check(&suite)
            .assert_passed();
    }
    let suite = suite.only(["barrier", "broadcast", "fcollect", "many_sizes"]);
    Simulator::new(256)
        .heap_size(2 << 20)
        .capabilities(Simulator::EFA)
        .check(&suite)
        .assert_passed();
}
