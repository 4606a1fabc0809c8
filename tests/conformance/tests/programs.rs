//! Programs on the simulated network: its own promises, and what the core does when peers stall or fail.

mod timeouts;

use std::time::Duration;

use farput_conformance::{Node, Simulator};
use farput_core::{Capabilities, Compare, Context, Error, Reduction, Result};

const NETWORKS: [Capabilities; 3] =
    [Capabilities::SHARED_MEMORY, Simulator::EFA, Simulator::COMPARE_SWAP_ONLY];

/// Runs `program` on each kind of network, from the host and through the ring.
fn everywhere(pes: usize, seeds: u64, program: impl Fn(&Node<'_>) -> Result<()>) {
    for (capabilities, ring) in NETWORKS.into_iter().flat_map(|n| [(n, false), (n, true)]) {
        let simulator = Simulator::new(pes).capabilities(capabilities).through_ring(ring);
        let explored = simulator.explore(0..seeds, &program);
        explored.unwrap_or_else(|failure| panic!("{failure}\n{simulator:?}"));
    }
}

#[test]
fn one_seed_gives_one_run_and_another_gives_another() {
    let run = |seed| {
        Simulator::new(4).through_ring(true).seed(seed).run(|node| {
            let (pe, counter) = (node.context(), node.context().alloc_zeroed::<u64>(1)?);
            let taken: Result<Vec<u64>> = (0..10).map(|_| pe.fetch_inc(counter.at(0), 0)).collect();
            taken.map(|taken| (taken, node.now(), node.take_traffic()))
        })
    };
    assert!(run(7).is_ok() && run(7) == run(7) && run(7) != run(8));
}

#[test]
fn a_hang_and_a_panic_are_reported_with_their_seed_and_pe() {
    let hang = Simulator::new(3).seed(5).run(|node| {
        let pe = node.context();
        if pe.pe() == 1 { Ok(()) } else { pe.barrier_all() }
    });
    let text = hang.unwrap_err().to_string();
    assert!(text.contains("seed 5") && text.contains("waiting for PE 1 to join"), "{text}");

    let panic = Simulator::new(3).through_ring(true).run(|node| {
        assert_ne!(node.context().pe(), 2, "on purpose");
        node.context().within(None).barrier_all()
    });
    let failure = panic.unwrap_err();
    assert!(failure.pe == 2 && failure.cause.contains("on purpose"), "{failure}");
}

#[test]
fn a_stalled_peer_holds_up_nobody_else_within_the_backlog() {
    let program = |node: &Node<'_>, sent: usize| {
        let pe = node.context();
        let (words, flag) = (pe.alloc_zeroed::<u64>(60)?, pe.alloc_zeroed::<u64>(1)?);
        pe.quiet()?;
        if pe.pe() == 0 {
            node.stall(1, true);
            (0..sent).try_for_each(|nth| pe.p(words.at(nth), 1, 1))?;
            pe.fence()?;
            for round in 0..20 {
                pe.put(&words, &[round; 60], 2)?;
                pe.quiet_pe(2)?;
                assert_eq!(pe.g(words.at(59), 2)?, round);
            }
            let quiet = pe.within(Duration::from_secs(1)).quiet();
            assert!(matches!(quiet, Err(Error::Timeout { .. })), "{quiet:?}");
            node.stall(1, false);
            pe.quiet()?;
            assert_eq!(pe.g(words.at(sent - 1), 1)?, 1);
            (0..3).try_for_each(|peer| pe.p(flag.at(0), 1, peer))?;
        }
        pe.wait_until(flag.at(0), Compare::Eq, 1).map(drop)
    };
    everywhere(3, 3, |node| program(node, 10));
    // This is far more than the network takes, so the proxy has to keep the rest.
    for capabilities in NETWORKS {
        let simulator = Simulator::new(3).capabilities(capabilities).through_ring(true);
        simulator.explore(0..3, |node| program(node, 60)).unwrap();
    }
}

/// A bit of everything, until a call fails.
fn work(pe: Context<'_>, words: farput_core::Slice<'_, u64>) -> Result<()> {
    for round in 0.. {
        let peer = (pe.pe() + round) % pe.size();
        pe.put(words.slice(8..)?, &[7; 2000], peer)?;
        pe.fence()?;
        pe.xor(words.at(0), 1, peer)?;
        pe.lock(words.at(1))?.unlock()?;
        pe.batch(|batch| batch.put_from(words.slice(4..)?, words.slice(8..10)?, peer))?;
        let data = words.slice(8..[9, 2008][round % 2])?;
        pe.barrier_all()?;
        pe.reduce(&pe.team_world(), data, data, Reduction::Max)?;
    }
    Ok(())
}

#[test]
fn a_failure_at_any_moment_is_named_and_the_survivors_go_on() {
    everywhere(4, 25, |node| {
        let pe = node.context();
        let words = pe.alloc_zeroed::<u64>(2008)?;
        let survivors = pe.split_strided(&pe.team_world(), 0, 1, 3)?;
        pe.barrier_all()?;
        node.sleep(Duration::from_secs(1));
        node.concurrently(2, |thread| {
            if thread == 0 {
                let error = work(pe.within(None), (&words).into()).unwrap_err();
                assert!(pe.pe() == 3 || error == Error::PeerFailed { pe: 3 }, "{error}");
            } else if pe.pe() == 3 {
                node.sleep(Duration::from_millis(node.now().as_millis() as u64 * 7919 % 2000));
                node.fail(3);
            }
        });
        let Some(survivors) = survivors else { return Ok(()) };
        assert_eq!(pe.failed_pes().collect::<Vec<_>>(), [3]);
        assert_eq!(pe.fetch(words.at(0), 3), Err(Error::PeerFailed { pe: 3 }));
        // The first quiet may report what was lost with the failed PE.
        assert!(matches!(pe.quiet(), Ok(()) | Err(Error::PeerFailed { pe: 3 })));
        pe.acknowledge_failure(3)?;
        pe.inc(words.at(2), 0)?;
        pe.barrier(&survivors)?;
        assert_eq!(pe.fetch(words.at(2), 0)?, 3);
        pe.barrier(&survivors)
    });
}

#[test]
fn a_barrier_waits_for_puts_but_not_for_the_messages_of_the_last_one() {
    let ran = Simulator::new(2).steady().run(|node| {
        let pe = node.context();
        let word = pe.alloc::<u64>(1)?;
        node.sleep(Duration::from_secs(1) - node.now());
        (0..10).try_for_each(|_| pe.barrier_all())?;
        assert_eq!(node.now(), Duration::from_millis(1010));
        pe.p(word.at(0), 7, 1 - pe.pe())?;
        pe.barrier_all()?;
        assert_eq!(node.now(), Duration::from_millis(1013));
        Ok::<_, Error>(())
    });
    ran.unwrap();
}

#[test]
fn small_collectives_take_log_n_rounds_and_messages() {
    for pes in [2_usize, 3, 16, 50] {
        let rounds = pes.next_power_of_two().ilog2();
        let ran = Simulator::new(pes).steady().run(|node| {
            let (pe, world) = (node.context(), &node.context().team_world());
            let (one, all) = (pe.alloc::<u64>(1)?, pe.alloc::<u64>(pes)?);
            let calls: [&dyn Fn() -> Result<()>; 4] = [
                &|| pe.sync(world),
                &|| pe.broadcast(world, &all, &one, 0),
                &|| pe.fcollect(world, &all, &one),
                &|| pe.reduce(world, &one, &one, Reduction::Sum),
            ];
            for (second, call) in (1..).map(Duration::from_secs).zip(calls) {
                node.sleep(second - node.now());
                node.take_traffic();
                call()?;
                assert_eq!(node.now() - second, Duration::from_millis(rounds.into()));
                assert!(node.take_traffic().messages <= 2 * u64::from(rounds));
            }
            Ok::<_, Error>(())
        });
        ran.unwrap();
    }
}

#[test]
fn tiny_data_needs_no_round_trip_where_the_network_cannot_order_writes() {
    let ran = Simulator::new(4).capabilities(Simulator::EFA).steady().run(|node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        let numbers = pe.alloc::<u64>(8)?;
        node.sleep(Duration::from_secs(1) - node.now());
        pe.sync(world)?;
        let without_data = node.now().subsec_millis();
        node.sleep(Duration::from_secs(2) - node.now());
        pe.reduce(world, &numbers, &numbers, Reduction::Sum)?;
        assert_eq!(node.now().subsec_millis(), without_data);
        Ok::<_, Error>(())
    });
    ran.unwrap();
}

#[test]
fn tiny_data_of_every_length_arrives_whole_also_after_calls_that_did_not_match() {
    everywhere(2, 1, |node| {
        let (pe, world) = (node.context(), &node.context().team_world());
        let array = pe.alloc::<u8>(200)?;
        for len in (1..=24).chain(155..=190) {
            let (bytes, root) = (array.slice(..len)?, len % 2);
            // Zeros, and bytes that look like tags.
            let data: Vec<u8> = (0..len).map(|at| (at * len % 25) as u8).collect();
            if len % 3 == 0 {
                let mixed = match pe.pe() == root {
                    true => pe.broadcast(world, bytes, bytes, root),
                    false => pe.sync(world),
                };
                assert!(matches!(mixed, Err(Error::CallMismatch { .. })), "{mixed:?}");
            }
            let mut found = vec![99; len];
            pe.write(bytes, if pe.pe() == root { &data } else { &found })?;
            pe.broadcast(world, bytes, bytes, root)?;
            pe.read(&mut found, bytes)?;
            assert_eq!(found, data);
        }
        pe.barrier_all()
    });
}

#[test]
fn a_batch_that_lost_a_get_fails_even_if_another_quiet_took_the_news() {
    everywhere(2, 2, |node| {
        let (pe, mut buffer) = (node.context(), [0; 100]);
        let array = pe.alloc::<u8>(100)?;
        pe.barrier_all()?;
        pe.quiet()?;
        node.sleep(Duration::from_secs(if pe.pe() == 0 { 1 } else { 100 }));
        if pe.pe() == 0 {
            node.stall(1, true);
            let outcome = pe.batch(|batch| {
                batch.get(&mut buffer, &array, 1)?;
                node.fail(1);
                assert_eq!(pe.quiet(), Err(Error::PeerFailed { pe: 1 }));
                pe.acknowledge_failure(1)
            });
            assert_eq!(outcome, Err(Error::PeerFailed { pe: 1 }));
        }
        Ok(())
    });
}

#[test]
fn a_team_and_its_active_set_are_different_calls() {
    everywhere(2, 1, |node| {
        let pe = node.context();
        let team = pe.team_world();
        let set = team.active_set(0, 0, 2)?;
        let outcome = pe.sync(if pe.pe() == 0 { &team } else { &set });
        assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
        Ok(())
    });
}
