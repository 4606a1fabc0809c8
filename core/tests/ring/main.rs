//! The queue engine and the native format, with no proxy.
#![cfg(not(loom))]

mod commands;
mod engine;
mod memory;

use farput_core::queue::{Native, Queues, Shape};
use farput_core::{Action, Command, StaticAllocator};
use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Runs `test` on one empty ring.
fn with_ring<T>(
    units: usize,
    first_index: u64,
    test: impl FnOnce(&Queues<&StaticAllocator<'_>, Native>) -> T,
) -> T {
    let mut memory = vec![0xa5; 16 * units + 4096];
    let allocator = StaticAllocator::new(&mut memory);
    let mut shape = Shape::new(1, units);
    shape.first_index = first_index;
    test(&Queues::new(&allocator, shape).unwrap())
}

fn store(value: u64) -> Command {
    Action::Store { pe: 0, offset: 0, value, len: 8 }.into()
}
