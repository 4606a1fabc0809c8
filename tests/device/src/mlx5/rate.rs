//! How fast a kernel posts 8-byte puts to one queue pair, beside the same kernel on a ring.

use farput::Builder;
use farput::farput_core::queue::status;

use super::cases::{PATIENCE_NS, Sender, is_flooded, with_sender};
use super::queue::Behaviour;
use crate::form::Form;
use crate::{Outcome, ensure};

/// As many as the largest send queue holds, so that a burst never waits for the model.
const BURST: u64 = 1 << 14;
const ROUNDS: u64 = 5;

/// Millions of puts a second, from the first thread's start to the last one's end.
fn best_rate(sender: &Sender<'_>, grid: (u32, u32), count: u64, quiets: bool) -> Outcome<f64> {
    let mut best = 0.0_f64;
    for seed in 0..ROUNDS {
        // Takes the last round's completions, so that the queue starts empty.
        sender.run("flood", (1, 1), &[0, 0, PATIENCE_NS, 1])?;
        let found = sender.run("flood", grid, &[count, seed, PATIENCE_NS, quiets.into()])?;
        ensure(found[0] == status::OK, "the kernel succeeds")?;
        best = best.max(count as f64 * 1e3 / (found[1] - !found[2]) as f64);
    }
    sender.rig.device.quiet()?;
    Ok(best)
}

pub fn measure(builder: &Builder, form: &Form) -> Outcome {
    println!("blocks x threads  puts     slots  until     M/s by NIC  per doorbell  M/s by ring");
    let shapes = [(1, 1, 2048), (64, 1, BURST), (1, 32, BURST), (8, 32, BURST), (32, 256, BURST)];
    let bursts = shapes.map(|shape| (shape, BURST as u32, false));
    for ((blocks, threads, count), slots, quiets) in
        bursts.into_iter().chain([((32, 256, 1 << 18), 1024, true)])
    {
        let (grid, behaviour) =
            (form.grid(blocks, threads), Behaviour { slots, ..Behaviour::default() });
        let until = if quiets { "complete" } else { "posted" };
        print!("{:>6} x {:<7}  {count:<7}  {slots:<5}  {until:<8}", grid.0, grid.1);
        // A ring's puts would complete at the pace of the tests' network, which says nothing.
        for &contexts in if quiets { &[1][..] } else { &[1, 0] } {
            let heaps = with_sender(
                (builder, form),
                Behaviour { contexts, ..behaviour },
                (2, count as usize),
                |sender| {
                    print!("  {:>10.2}", best_rate(&sender, grid, count, quiets)?);
                    if contexts == 1 {
                        let counters = sender.counters()?;
                        print!("  {:>12.1}", counters.entries as f64 / counters.doorbells as f64);
                    }
                    Ok(())
                },
            )?;
            is_flooded(&heaps[1], ROUNDS - 1)?;
        }
        println!();
    }
    Ok(())
}
