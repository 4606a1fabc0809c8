//! Counts the rounds and messages of each collective on the simulated network.
//!
//! `cargo run --release -p farput-conformance --example collective_costs [PES]`

use std::error::Error;
use std::time::Duration;

use farput_conformance::{Node, Simulator, Traffic};
use farput_core::{Reduction, Result};

/// A large array, in 8-byte elements.
const LARGE: usize = 1 << 16;

/// What one collective cost one PE: its name, one-way trips from start to end, and traffic.
type Cost = (&'static str, u128, Traffic);

fn measure(node: &Node<'_>) -> Result<Vec<Cost>> {
    let (pe, world) = (node.context(), &node.context().team_world());
    let (to, from, n) = (pe.alloc::<u64>(LARGE)?, pe.alloc::<u64>(LARGE)?, pe.size());
    let (one, each, share) = (from.slice(..1)?, from.slice(..n)?, from.slice(..LARGE / n)?);
    let (whole, to, set) =
        (from.slice(..LARGE / n * n)?, to.slice(..)?, &world.active_set(0, 0, n)?);
    let calls: [(&str, &dyn Fn() -> Result<()>); 14] = [
        ("barrier", &|| pe.barrier(world)),
        ("broadcast, 8 B", &|| pe.broadcast(world, to, one, 0)),
        ("sum, 8 B", &|| pe.reduce(world, to, one, Reduction::Sum)),
        ("fcollect, 8 B from each", &|| pe.fcollect(world, to, one)),
        ("collect, 8 B from each", &|| pe.collect(world, to, one).map(drop)),
        ("alltoall, 8 B for each", &|| pe.alltoall(world, to, each)),
        ("reduce-scatter, 8 B for each", &|| pe.reduce_scatter(world, to, each, Reduction::Sum)),
        ("broadcast on an active set, 8 B", &|| pe.broadcast(set, to, one, 0)),
        ("sum on an active set, 8 B", &|| pe.reduce(set, to, one, Reduction::Sum)),
        ("broadcast, 512 KiB", &|| pe.broadcast(world, to, whole, 0)),
        ("sum, 512 KiB", &|| pe.reduce(world, to, whole, Reduction::Sum)),
        ("fcollect, 512 KiB in all", &|| pe.fcollect(world, to, share)),
        ("alltoall, 512 KiB in all", &|| pe.alltoall(world, to, whole)),
        ("reduce-scatter, 512 KiB", &|| pe.reduce_scatter(world, to, whole, Reduction::Sum)),
    ];
    let cost = |(name, call): (&'static str, &dyn Fn() -> Result<()>)| {
        // Each call takes far less than a simulated second, so all PEs begin the next together.
        pe.quiet()?;
        let start = Duration::from_secs(node.now().as_secs() + 1);
        node.sleep(start - node.now());
        pe.quiet()?;
        node.take_traffic();
        call()?;
        Ok((name, (node.now() - start).as_millis(), node.take_traffic()))
    };
    calls.into_iter().map(cost).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let pes: usize = std::env::args().nth(1).map_or(Ok(1024), |text| text.parse())?;
    if !(1..=4096).contains(&pes) {
        return Err("give from 1 to 4096 PEs".into());
    }
    let costs = Simulator::new(pes).steady().heap_size(16 * LARGE).run(measure)?;
    println!(
        "| Collective, {pes} PEs | Rounds | Messages, busiest PE | Messages, all PEs | Bytes, busiest PE |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (nth, (name, ..)) in costs[0].iter().enumerate() {
        let each = || costs.iter().map(|of_pe| of_pe[nth]);
        let rounds = each().map(|(_, rounds, _)| rounds).max().unwrap_or(0);
        let messages = || each().map(|(.., traffic)| traffic.messages);
        let bytes = each().map(|(.., traffic)| traffic.bytes).max().unwrap_or(0);
        let (most, all) = (messages().max().unwrap_or(0), messages().sum::<u64>());
        println!("| {name} | {rounds} | {most} | {all} | {bytes} |");
    }
    Ok(())
}
