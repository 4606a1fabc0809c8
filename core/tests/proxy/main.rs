//! The proxy, stepped by hand between a ring and a network that the test controls.
#![cfg(not(loom))]

mod aql;
mod faults;
mod flushed;
mod network;
mod order;
mod rig;
mod work;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
