//! What the core offers to runtimes, on the simulated network: futures, users' own data, and many
//! small operations.

mod atomics;
mod data;
mod futures;
mod lists;

use farput_conformance::{Node, Simulator};
use farput_core::{Capabilities, Result};

const NETWORKS: [Capabilities; 3] =
    [Capabilities::SHARED_MEMORY, Simulator::EFA, Simulator::COMPARE_SWAP_ONLY];

/// Runs `program` on each kind of network: from the host, through a ring, and beside shared memory.
fn everywhere(pes: usize, program: impl Fn(&Node<'_>) -> Result<()>) {
    for (seed, capabilities) in (0..).zip(NETWORKS) {
        let plain = Simulator::new(pes).capabilities(capabilities).seed(seed);
        for simulator in [plain, plain.through_ring(true), plain.pes_per_machine(2)] {
            simulator.run(&program).unwrap_or_else(|failure| panic!("{failure}\n{simulator:?}"));
        }
    }
}
