//! Gather, scatter and scatter-add.

use std::pin::pin;
use std::time::Duration;

use farput_conformance::Simulator;
use farput_core::{Context, Element, Error, Result};

use crate::futures::{finish, poll};
use crate::{NETWORKS, everywhere};

/// `count` different places in arrays of `len`, in an order with no pattern.
fn places(pes: usize, len: usize, count: usize) -> Vec<(usize, usize)> {
    (0..count).map(|nth| nth * 7919 % (pes * len)).map(|key| (key % pes, key / pes)).collect()
}

/// PE 0 scatters, and all gather.
fn there_and_back<T: Element + PartialEq>(
    pe: Context<'_>,
    count: usize,
    make: fn(usize) -> T,
) -> Result<()> {
    let (array, places) = (pe.alloc_zeroed::<T>(count)?, places(pe.size(), count, count));
    let values = Vec::from_iter(places.iter().map(|&(pe, index)| make(3 * index + pe + 1)));
    if pe.pe() == 0 {
        pe.scatter(&array, &values, &places)?;
    }
    pe.sync_all()?;
    for (&(_, index), value) in places.iter().zip(&values).filter(|(place, _)| place.0 == pe.pe()) {
        assert!(pe.local(&array)?[index].load() == *value);
    }
    let mut found = vec![T::zeroed(); count];
    pe.gather(&mut found, &array, &places)?;
    assert!(found == values);
    pe.free(array)
}

#[test]
fn elements_of_any_size_are_scattered_and_gathered() {
    everywhere(3, |node| {
        let pe = node.context();
        there_and_back(pe, 0, |value| value as u8)?;
        there_and_back(pe, 40, |value| value as u16)?;
        there_and_back(pe, 40, |value| [value as u8; 3])?;
        there_and_back(pe, 300, |value| value as u64)?;
        // These take several rounds, and those are larger than a lane.
        there_and_back(pe, 200, |value| [value as u32; 256])?;
        there_and_back(pe, 4, |value| [value as u64; 2000])
    });
}

#[test]
fn scatter_add_loses_nothing_beside_other_atomics() {
    everywhere(3, |node| {
        let pe = node.context();
        let (counts, rows) = (pe.alloc_zeroed::<u64>(4)?, pe.alloc_zeroed::<[f32; 3]>(4)?);
        let places = Vec::from_iter((0..60).map(|nth| (nth % 3, nth % 4)));
        (0..3).try_for_each(|other| pe.add(counts.at(0), 100, other))?;
        pe.scatter_add(&counts, &[2; 60], &places)?;
        finish(node, pe.nonblocking().scatter_add(&rows, [[0.5, 1.0, -2.0]; 60], &places))?;
        pe.barrier_all()?;
        let own = [0, 1, 2, 3].map(|index| (pe.pe(), index));
        assert_eq!(
            finish(node, pe.nonblocking().gather([0; 4], &counts, &own))?,
            [330, 30, 30, 30]
        );
        assert!(pe.local(&rows)?.iter().all(|row| row.load() == [7.5, 15.0, -30.0]));
        pe.barrier_all()
    });
}

#[test]
fn each_pe_gets_one_request_and_all_answer_at_once() {
    for (capabilities, most_trips) in NETWORKS.into_iter().zip([3, 9, 9]) {
        let ran = Simulator::new(9).capabilities(capabilities).steady().run(|node| -> Result<()> {
            let (pe, array) = (node.context(), node.context().alloc_zeroed::<u64>(100)?);
            if pe.pe() == 0 {
                pe.quiet()?;
                let (start, _) = (node.now(), node.take_traffic());
                pe.gather(&mut [0; 900], &array, &places(9, 100, 900))?;
                // A request is a put, and a store that announces it.
                assert_eq!(node.take_traffic().messages, 2 * 8);
                assert!((node.now() - start).as_millis() <= most_trips, "{:?}", node.now() - start);
            }
            pe.barrier_all()
        });
        ran.unwrap();
    }
}

#[test]
fn a_bad_list_changes_nothing() {
    everywhere(2, |node| {
        let (pe, array) = (node.context(), node.context().alloc_zeroed::<u64>(2)?);
        let scatter = |last| pe.scatter(&array, &[1; 3], &[(0, 0), (1, 0), last]);
        assert_eq!(scatter((2, 0)), Err(Error::BadPe { pe: 2, size: 2 }));
        assert_eq!(scatter((0, 2)), Err(Error::OutOfBounds { need: 3, len: 2 }));
        assert!(matches!(pe.scatter(&array, &[1], &[]), Err(Error::Mismatch { .. })));
        pe.barrier_all()?;
        assert_eq!(pe.g(array.at(0), pe.pe())?, 0);
        Ok(())
    });
}

#[test]
fn calls_that_are_dropped_or_left_pending_disturb_no_other() {
    everywhere(2, |node| {
        let (pe, array) = (node.context(), node.context().alloc::<usize>(50)?);
        pe.write(&array, &Vec::from_iter(0..50))?;
        pe.barrier_all()?;
        let other = 1 - pe.pe();
        let (last, all) = ([(other, 49); 50], Vec::from_iter((0..50).map(|index| (other, index))));
        let check = || {
            let found = finish(node, pe.nonblocking().gather(vec![0; 50], &array, &all));
            found.map(|found| assert!(found.into_iter().eq(0..50)))
        };
        for polls in (1..6).cycle().take(20) {
            let _ = poll(node, pin!(pe.nonblocking().gather([0; 50], &array, &last)), polls);
            check()?;
        }
        pe.barrier_all()?;
        if pe.pe() == 0 && pe.team_shared().size() == 1 {
            node.take_traffic();
            check()?;
            assert!(node.take_traffic().messages < 10, "dropped calls have kept their lanes");
        }
        pe.barrier_all()?;
        let mut pending = Vec::new();
        for _ in 0..6 {
            let mut gather = Box::pin(pe.nonblocking().gather([0; 50], &array, &last));
            pending.extend(poll(node, gather.as_mut(), 1).is_pending().then_some(gather));
            check()?;
        }
        for gather in pending {
            assert_eq!(finish(node, gather)?, [49; 50]);
        }
        pe.barrier_all()
    });
}

#[test]
fn a_silent_or_failed_peer_is_named() {
    let ran = Simulator::new(3).run(|node| -> Result<()> {
        let (pe, array) = (node.context(), node.context().alloc_zeroed::<u64>(1)?);
        if pe.pe() == 0 {
            node.sleep(Duration::from_millis(500));
            node.stall(2, true);
            let late =
                pe.within(Duration::from_secs(1)).gather(&mut [0; 2], &array, &[(1, 0), (2, 0)]);
            assert!(late.unwrap_err().to_string().contains("at PE 2"));
            let mut gather = pin!(pe.nonblocking().gather([0; 2], &array, &[(1, 0), (2, 0)]));
            assert!(poll(node, gather.as_mut(), 50).is_pending());
            node.fail(2);
            assert_eq!(finish(node, gather), Err(Error::PeerFailed { pe: 2 }));
            pe.gather(&mut [0], &array, &[(1, 0)])?;
        }
        while node.now() < Duration::from_secs(3) && pe.progress().is_ok() {
            node.sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    ran.unwrap();
}

/// The target here takes messages without making progress, so only its answer shows that it has
/// carried a request out.
#[test]
fn a_quiet_or_a_fence_waits_for_a_scatter_that_was_given_up() {
    for is_fenced in [false, true] {
        let ran = Simulator::new(2).steady().run(|node| -> Result<()> {
            let (pe, array) = (node.context(), node.context().alloc_zeroed::<u64>(1)?);
            if pe.pe() == 0 {
                node.sleep(Duration::from_millis(100));
                let late = pe.within(Duration::from_millis(100)).scatter(&array, &[1], &[(1, 0)]);
                assert!(matches!(late, Err(Error::Timeout { .. })), "{late:?}");
                if is_fenced { pe.fence() } else { pe.quiet() }?;
                pe.p(array.at(0), 2, 1)?;
            } else {
                node.sleep(Duration::from_secs(2));
            }
            pe.barrier_all()?;
            assert_eq!(pe.g(array.at(0), 1)?, 2);
            pe.barrier_all()
        });
        ran.unwrap();
    }
}

#[test]
fn more_calls_than_lanes_still_send_one_request_each() {
    let ran = Simulator::new(2).steady().run(|node| -> Result<()> {
        let (pe, array) = (node.context(), node.context().alloc_zeroed::<u64>(1)?);
        if pe.pe() == 0 {
            let add = |_| Box::pin(pe.nonblocking().scatter_add(&array, [1; 50], &[(1, 0); 50]));
            let (mut adds, _) = (Vec::from_iter((0..100).map(add)), node.take_traffic());
            let cx = &mut std::task::Context::from_waker(std::task::Waker::noop());
            while !adds.is_empty() {
                adds.retain_mut(|add| add.as_mut().poll(cx).map(Result::unwrap).is_pending());
                node.sleep(Duration::from_millis(1));
            }
            assert_eq!(node.take_traffic().messages, 2 * 100);
            assert_eq!(pe.g(array.at(0), 1)?, 100 * 50);
        }
        pe.barrier_all()
    });
    ran.unwrap();
}
