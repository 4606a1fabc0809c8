//! The kernels against a plain reference. They run on CPU threads, or on GPU 0 if `TEST_ON_GPU` is set.

mod failures;
mod low_latency;
mod normal;
mod problem;
mod rig;

use anyhow::Result;
use farput::Topology;
use farput::gpu::LinkKind;
use farput_ep::{Format, Shape, Sizes};

use problem::Problem;
use rig::{Rig, Setup};

/// Runs both modes by turns on random problems. Ranks differ in how they make each call.
fn random_layers(rig: &Rig<'_>, seeds: std::ops::Range<u64>, most_tokens: usize) -> Result<()> {
    for seed in seeds {
        rig.clear();
        let way = if seed % 2 == 0 { seed / 2 } else { seed + 3 * rig.rank() as u64 };
        low_latency::Layer::new(rig, Problem::random(seed, rig.ranks(), most_tokens))
            .run(way, &[])?;
        normal::Layer::new(rig, Problem::random(seed, rig.ranks(), 2 * most_tokens))?.run(&[])?;
    }
    Ok(())
}

#[test]
fn mapped_ranks_get_the_plain_result() {
    for (ranks, blocks, seeds) in [(1, 2, 0..2), (2, 64, 2..6), (3, 1, 6..10), (4, 3, 8..16)] {
        Setup::new(ranks, Topology::REAL, blocks).run(|rig| random_layers(rig, seeds.clone(), 40));
    }
}

#[test]
fn ranks_with_few_tokens_and_with_many_combine_together() {
    Setup::new(3, Topology::REAL, 5).run(|rig| {
        let shape = Shape { max_tokens: 60, hidden: 384, experts: 9 };
        for (way, counts) in
            (0..).zip([[1, 2, 0], [5, 5, 5], [1, 60, 3], [60, 2, 30], [0, 60, 1], [3, 1, 60]])
        {
            let mut problem = Problem::full(way, 3, shape, 11);
            problem
                .choices
                .iter_mut()
                .zip(counts)
                .for_each(|(tokens, count)| tokens.truncate(count));
            rig.clear();
            let mut layer = low_latency::Layer::new(rig, problem);
            layer.run(way, &[])?;
            layer.drop_some_choices();
            layer.run(way + 2 * rig.rank() as u64, &[])?;
        }
        Ok(())
    });
}

#[test]
fn every_link_and_mixtures_give_the_plain_result() {
    use LinkKind::{Device, Host, Network};
    let cases = [
        (Topology::HOST, 3, [Device, Host, Host].as_slice()),
        (Topology::NETWORK, 1, &[Device, Network, Network]),
        (Topology::runs(2, 3), 2, &[Device, Device, Host, Network, Network]),
    ];
    for (nth, (topology, blocks, links)) in (0..).zip(cases) {
        Setup::new(links.len(), topology, blocks).run(|rig| {
            let found = (0..rig.ranks()).map(|rank| rig.buffer.link(rank).unwrap());
            assert!(rig.rank() != 0 || found.eq(links.iter().copied()));
            random_layers(rig, 20 + 4 * nth..24 + 4 * nth, 40)
        });
    }
}

#[test]
fn ranks_that_share_no_memory_get_the_plain_result_over_tcp() {
    let setup = Setup { is_over_tcp: true, ..Setup::new(3, Topology::NETWORK, 3) };
    setup.run(|rig| random_layers(rig, 40..44, 30));
}

#[test]
fn thirty_two_ranks_get_the_plain_result() {
    // A GPU runs at most 32 streams at once, and each rank has a second one for its copies.
    let ranks = if rig::is_on_gpu() { 12 } else { 32 };
    for (topology, seed) in [(Topology::REAL, 51), (Topology::runs(4, 8), 52)] {
        let mut setup = Setup::new(ranks, topology, 2);
        setup.options.sizes = Sizes { message_bytes: 16 << 10, combine_bytes: 2 << 20 };
        setup.run(|rig| random_layers(rig, seed..seed + 1, 6));
    }
}

#[test]
#[ignore = "it takes long, and one GPU cannot run so many ranks at once"]
fn a_hundred_and_sixty_ranks_get_the_plain_result() {
    // Each thread maps every heap, and Linux limits the mappings of a process.
    const RANKS: usize = 160;
    let mut setup = Setup { arena_bytes: 2 << 20, ..Setup::new(RANKS, Topology::REAL, 1) };
    setup.options.sizes = Sizes { message_bytes: 4 << 10, combine_bytes: 1 << 20 };
    let shape = Shape { max_tokens: 2, hidden: 128, experts: RANKS };
    setup.run(|rig| {
        let problem = Problem::of(1, RANKS, shape, 16, Format::Fp8);
        low_latency::Layer::new(rig, problem.clone()).run(rig.rank() as u64, &[])?;
        normal::Layer::new(rig, problem)?.run(&[])
    });
}

#[test]
fn large_shapes_take_several_batches_and_rounds_of_the_ring() {
    // They have more tokens than a flag can count, the most experts, and a common hidden size.
    let shapes = [(1100, 128, 4, 16), (40, 128, 4096, 3), (9, 7168, 8, 8)];
    for (topology, blocks) in [(Topology::REAL, 2), (Topology::HOST, 1)] {
        let mut setup = Setup { arena_bytes: 96 << 20, ..Setup::new(2, topology, blocks) };
        setup.options.sizes = Sizes { message_bytes: 1 << 20, combine_bytes: 96 << 20 };
        setup.run(|rig| {
            for (seed, (max_tokens, hidden, experts, top_k)) in (3..).zip(shapes) {
                let shape = Shape { max_tokens, hidden, experts };
                let problem = Problem::full(seed, 2, shape, top_k);
                rig.clear();
                low_latency::Layer::new(rig, problem.clone()).run(2 * rig.rank() as u64, &[])?;
                normal::Layer::new(rig, problem)?.run(&[])?;
            }
            Ok(())
        });
    }
}

#[test]
fn two_calls_are_in_flight_and_a_third_is_refused() {
    for topology in [Topology::REAL, Topology::runs(1, 2)] {
        Setup::new(3, topology, 2).run(|rig| {
            let (buffer, stream) = (&rig.buffer, rig.stream());
            let mut layers =
                [60, 61].map(|seed| low_latency::Layer::new(rig, Problem::random(seed, 3, 20)));
            for round in 1..=3 {
                // SAFETY: the arrays have these shapes, and the test waits before it uses them.
                unsafe {
                    let first = buffer.send_dispatch(&layers[0].dispatch, stream)?;
                    let second = buffer.send_dispatch(&layers[1].dispatch, stream)?;
                    assert!(buffer.barrier(stream).unwrap_err().to_string().contains("in flight"));
                    buffer.receive(second, stream)?;
                    buffer.receive(first, stream)?;
                    rig.finish()?;
                    for layer in &mut layers {
                        let counts = layer.check_dispatch(&[]);
                        let totals = rig.read::<i32>(layer.dispatch.total_counts, counts.len());
                        assert!(counts.iter().map(|count| round * count).eq(totals));
                        assert!(
                            rig.read::<i64>(layer.dispatch.wait_cycles, 3).iter().sum::<i64>() > 0
                        );
                        layer.run_experts(layer.combine.rows, &[]);
                    }
                    let first = buffer.send_combine(&layers[0].combine, stream)?;
                    let second = buffer.send_combine(&layers[1].combine, stream)?;
                    rig.finish()?;
                    // What has been sent no longer depends on the experts' rows.
                    layers.iter().for_each(|layer| rig.write(layer.combine.rows, &[!0_u8; 256]));
                    buffer.receive(first, stream)?;
                    buffer.receive(second, stream)?;
                }
                rig.finish()?;
                layers.iter().for_each(|layer| drop(layer.check_combine(&[])));
            }
            Ok(())
        });
    }
}

#[test]
fn a_repeat_gives_the_same_bits_also_after_the_raw_buffer_is_zeroed() {
    Setup::new(3, Topology::REAL, 3).run(|rig| {
        let mut layer = low_latency::Layer::new(rig, Problem::random(70, 3, 30));
        for way in [0, 4] {
            let first = layer.run(way, &[])?;
            if rig.rank() != 1 {
                rig.write(rig.buffer.raw().0, &vec![0_u8; rig.buffer.raw().1]);
            }
            assert!(layer.run(way, &[])? == first);
        }
        layer.drop_some_choices();
        [0, 2, 4].into_iter().try_for_each(|way| layer.run(way, &[]).map(drop))
    });
}
