//! Batched atomics, their emulation, and minimum and maximum.

use farput_conformance::Simulator;
use farput_core::{AtomicScalar, Context, Result};

use crate::{NETWORKS, everywhere};

/// The steady simulator's time counts trips, so this does not depend on the machine.
#[test]
fn a_batch_of_100_fetch_adds_takes_at_most_20_trips_on_every_network() {
    for (capabilities, words) in NETWORKS.into_iter().flat_map(|it| [(it, 1), (it, 100)]) {
        let trips =
            Simulator::new(2).capabilities(capabilities).steady().run(|node| -> Result<_> {
                let pe = node.context();
                let counters = pe.alloc::<u64>(words)?;
                pe.write(&counters, &vec![1000; words])?;
                pe.barrier_all()?;
                let (mut olds, start) = ([0; 100], node.now());
                pe.batch(|batch| {
                    let mut olds = olds.iter_mut().enumerate();
                    olds.try_for_each(|(nth, old)| {
                        batch.fetch_add(old, counters.at(nth % words), 1, 1 - pe.pe())
                    })
                })?;
                let trips = (node.now() - start).as_millis();
                olds.sort_unstable();
                assert_eq!(olds, std::array::from_fn(|nth| 1000 + (nth / words) as u64));
                pe.barrier_all().map(|()| trips)
            });
        let trips = trips.unwrap();
        println!("{words} words: {trips:?} ms with {capabilities:?}");
        assert!(trips.iter().all(|&trips| trips <= 20), "{trips:?} with {capabilities:?}");
    }
}

#[test]
fn contended_batches_hand_out_each_value_once() {
    const EACH: usize = 300;
    everywhere(3, |node| {
        let pe = node.context();
        let (counter, seen) = (pe.alloc_zeroed::<u64>(1)?, pe.alloc_zeroed::<u32>(3 * EACH)?);
        let mut olds = [0; EACH];
        pe.batch(|batch| {
            olds.iter_mut().try_for_each(|old| batch.fetch_inc(old, counter.at(0), 2))
        })?;
        pe.batch(|batch| olds.iter().try_for_each(|&old| batch.inc(seen.at(old as usize), 0)))?;
        pe.barrier_all()?;
        assert!(pe.pe() != 0 || pe.local(&seen)?.iter().all(|times| times.load() == 1));
        Ok(())
    });
}

#[test]
fn a_batch_takes_stores_and_atomics_without_results() {
    everywhere(2, |node| {
        let (pe, other) = (node.context(), 1 - node.context().pe());
        let words = pe.alloc::<u64>(9)?;
        pe.write(&words, &[6; 9])?;
        pe.barrier_all()?;
        pe.batch(|batch| {
            batch.p(words.at(0), 1, other)?;
            batch.set(words.at(1), 2, other)?;
            batch.add(words.at(2), 3, other)?;
            batch.and(words.at(3), 3, other)?;
            batch.or(words.at(4), 3, other)?;
            batch.xor(words.at(5), 3, other)?;
            batch.min(words.at(6), 3, other)?;
            batch.max(words.at(7), 8, other)?;
            batch.compare_set(words.at(8), 6, 0, other)
        })?;
        let mut found = [0; 9];
        pe.get(&mut found, &words, other)?;
        assert_eq!(found, [1, 2, 9, 2, 7, 5, 3, 8, 0]);
        pe.barrier_all()
    });
}

/// `values` rise. Each PE offers one of them.
fn extremes<T: AtomicScalar + std::fmt::Debug>(pe: Context<'_>, values: [T; 3]) -> Result<()> {
    let (words, mine) = (pe.alloc::<T>(2)?, values[pe.pe()]);
    pe.write(&words, &[values[1]; 2])?;
    pe.barrier_all()?;
    assert!(values[..2].contains(&pe.fetch_min(words.at(0), mine, 1)?));
    pe.max(words.at(1), mine, 1)?;
    pe.barrier_all()?;
    assert_eq!([pe.g(words.at(0), 1)?, pe.g(words.at(1), 1)?], [values[0], values[2]]);
    pe.free(words)
}

#[test]
fn minimum_and_maximum_compare_as_the_type_does() {
    everywhere(3, |node| {
        let pe = node.context();
        extremes(pe, [1, 7, u32::MAX])?;
        extremes(pe, [1, 7, u64::MAX])?;
        extremes(pe, [i32::MIN, -1, 5])?;
        extremes(pe, [i64::MIN, -1, 5])?;
        extremes(pe, [-2.5_f32, -1.0, 0.5])?;
        extremes(pe, [f64::NEG_INFINITY, -1.0, 0.5])
    });
}
