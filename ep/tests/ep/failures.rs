//! Bad input, and ranks that die or fall silent.

use std::time::Duration;

use anyhow::Result;
use farput::{Error, Topology};
use farput_ep::{Dispatch, Format, LowLatencyDispatch, Shape};

use crate::low_latency::Layer;
use crate::normal;
use crate::problem::Problem;
use crate::rig::{Rig, Setup};

const TOPOLOGIES: [Topology; 3] = [Topology::REAL, Topology::HOST, Topology::NETWORK];

fn shrinking(ranks: usize, topology: Topology) -> Setup {
    let mut setup = Setup::new(ranks, topology, 3);
    setup.options.shrink = true;
    setup
}

fn full_problem(seed: u64, ranks: usize) -> Problem {
    Problem::full(seed, ranks, Shape { max_tokens: 20, hidden: 128, experts: 2 * ranks }, 4)
}

fn masks(rig: &Rig<'_>) -> Result<Vec<usize>> {
    let status = rig.output::<i32>(rig.ranks());
    // SAFETY: the array has a word for each rank.
    unsafe { rig.buffer.query_masks(status, rig.stream()) }?;
    rig.finish()?;
    let status = rig.whole::<i32>(status, rig.ranks());
    Ok((0..rig.ranks()).filter(|&rank| status[rank] != 0).collect())
}

fn clear_masks(rig: &Rig<'_>) -> Result<()> {
    // SAFETY: the stream is this GPU's.
    Ok(unsafe { rig.buffer.clear_masks(rig.stream()) }?)
}

fn barrier(rig: &Rig<'_>) -> farput::Result<()> {
    // SAFETY: the stream is this GPU's.
    unsafe { rig.buffer.barrier(rig.stream()) }.and_then(|()| rig.finish())
}

#[test]
fn bad_arguments_are_refused_and_queue_nothing() {
    Setup::new(2, Topology::REAL, 2).run(|rig| {
        let mut layer = Layer::new(rig, full_problem(1, 2));
        let (good, shape) = (layer.dispatch, layer.dispatch.shape);
        let shaped = |shape| LowLatencyDispatch { shape, ..good };
        for (call, words) in [
            (LowLatencyDispatch { tokens: 21, ..good }, "tokens in one call"),
            (LowLatencyDispatch { top_k: 17, ..good }, "top-k"),
            (LowLatencyDispatch { top_k: 0, ..good }, "at least one choice"),
            (LowLatencyDispatch { x: good.x + 2, ..good }, "aligned"),
            (LowLatencyDispatch { scales: 0, ..good }, "address 0"),
            (shaped(Shape { hidden: 192, ..shape }), "multiple of 128"),
            (shaped(Shape { experts: 3, ..shape }), "multiple of the number of ranks"),
            (shaped(Shape { max_tokens: 60_000, ..shape }), "make the buffer larger"),
            (shaped(Shape { max_tokens: usize::MAX, ..shape }), "normal mode"),
        ] {
            layer.dispatch = call;
            let error = layer.queue_dispatch(false).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        assert!(clear_masks(rig).unwrap_err().to_string().contains("shrinking"));
        assert!(rig.buffer.counts().is_err());
        layer.dispatch = good;
        layer.run(0, &[]).map(drop)
    });
}

#[test]
fn a_bad_choice_is_dropped_and_reported_once_on_its_rank() {
    Setup::new(2, Topology::REAL, 2).run(|rig| {
        let mut problem = full_problem(2, 2);
        problem.choices[1][3][1] = -1;
        let mut layer = Layer::new(rig, problem);
        let place = layer.dispatch.choices + 8 * (3 * 4 + 1);
        let choose = |choice: i64| (rig.rank() == 1).then(|| rig.write(place, &[choice]));
        for bad in [4, -2, 1 << 32] {
            choose(bad);
            layer.queue_dispatch(false)?;
            match rig.finish() {
                Err(Error::Limit { need, limit: 4, .. }) => assert_eq!(need as i64, bad + 1),
                Err(Error::Invalid { .. }) => assert_eq!(bad, -2),
                outcome => assert_eq!((outcome, rig.rank()), (Ok(()), 0)),
            }
            layer.check_dispatch(&[]);
        }
        // The dispatch has dropped this choice, so the combine cannot have it.
        choose(0);
        layer.run_experts(layer.combine.rows, &[]);
        layer.queue_combine(false)?;
        assert_eq!(rig.finish().is_err(), rig.rank() == 1);
        choose(-1);
        layer.run(0, &[]).map(drop)
    });
}

#[test]
fn different_calls_are_an_error_on_both_ranks() {
    for topology in TOPOLOGIES {
        Setup::new(2, topology, 2).run(|rig| {
            let mut layer = Layer::new(rig, full_problem(3, 2));
            layer.dispatch.format = [Format::Fp8, Format::Fp8PowerOfTwo][rig.rank()];
            layer.queue_dispatch(false)?;
            assert_eq!(rig.finish(), Err(Error::CallMismatch { pe: 1 - rig.rank() }));
            Ok(())
        });
    }
}

#[test]
fn too_small_a_capacity_is_an_error_and_overwrites_nothing() {
    Setup::new(2, Topology::REAL, 2).run(|rig| {
        let layer = normal::Layer::new(rig, full_problem(4, 2))?;
        let route = layer.plan(&[])?;
        rig.meet();
        let call: Dispatch = layer.dispatch_call(4, [1, 40][rig.rank()]);
        // SAFETY: the arrays have these shapes.
        unsafe { rig.buffer.dispatch(&route, &call, rig.stream()) }?;
        let error = rig.finish().unwrap_err();
        assert!(rig.rank() == 1 || error.to_string().contains("capacity"), "{error}");
        assert!(rig.rank() == 0 || error == Error::FailedElsewhere { pe: 0 }, "{error}");
        rig.whole::<u8>(call.rows, call.capacity * call.row_bytes);
        Ok(())
    });
}

#[test]
fn without_shrinking_a_dead_rank_is_named() {
    for (nth, topology) in TOPOLOGIES.into_iter().enumerate() {
        Setup::new(3, topology, 2).run(|rig| {
            let (low, normal) =
                (Layer::new(rig, full_problem(5, 3)), normal::Layer::new(rig, full_problem(5, 3))?);
            rig.meet();
            if rig.rank() == 1 {
                rig.job.fail();
                return Ok(());
            }
            let error = match nth {
                1 => normal.plan(&[]).unwrap_err().downcast()?,
                _ => low.queue_dispatch(false).and_then(|()| rig.finish()).unwrap_err(),
            };
            assert_eq!([Err(error), barrier(rig)], [Err(Error::PeerFailed { pe: 1 }); 2]);
            Ok(())
        });
    }
}

#[test]
fn survivors_go_on_without_ranks_that_die_at_any_step() {
    for topology in TOPOLOGIES {
        shrinking(5, topology).run(|rig| {
            let mut low = Layer::new(rig, full_problem(6, 5));
            let normal = normal::Layer::new(rig, full_problem(7, 5))?;
            // All come to each meeting, and one rank dies after each.
            let is_dead_after = |nth: usize| {
                rig.meet();
                let dies = rig.rank() == [3, 0, 4][nth];
                if dies {
                    rig.job.fail();
                    (nth..2).for_each(|_| rig.meet());
                }
                dies
            };
            low.run(0, &[])?;
            if is_dead_after(0) {
                return Ok(());
            }
            low.run(0, &[3])?;
            assert_eq!(masks(rig)?, [3]);
            low.run_experts(rig.buffer.next_combine_buffer(low.dispatch.shape)?, &[3]);
            if is_dead_after(1) {
                return Ok(());
            }
            low.queue_combine(false)?;
            assert_eq!(masks(rig)?, [0, 3]);
            low.check_combine(&[0, 3]);
            let route = normal.plan(&[0, 3])?;
            if is_dead_after(2) {
                return Ok(());
            }
            normal.combine(&route, &normal.dispatch(&route, 4, &[0, 3], &[4])?, &[0, 3], &[4])?;
            normal.run(&[0, 3, 4])?;
            assert_eq!(masks(rig)?, [0, 3, 4]);
            Ok(())
        });
    }
}

#[test]
fn a_replayed_graph_goes_on_without_a_dead_rank() {
    shrinking(3, Topology::REAL).run(|rig| {
        let mut layer = Layer::new(rig, full_problem(8, 3));
        let (rows, dispatch, combine) = (layer.combine.rows, layer.dispatch, layer.combine);
        let replay = rig.capture(|| {
            // SAFETY: the arrays have these shapes, and the test waits after each replay.
            unsafe {
                rig.buffer.low_latency_dispatch(&dispatch, rig.stream())?;
                let pending = rig.buffer.send_combine(&combine, rig.stream())?;
                Ok(rig.buffer.receive(pending, rig.stream())?)
            }
        })?;
        for masked in [&[][..], &[], &[], &[2], &[2], &[2]] {
            rig.meet();
            if masked.contains(&rig.rank()) {
                rig.job.fail();
                continue;
            }
            layer.run_experts(rows, masked);
            replay()?;
            assert_eq!(masks(rig)?, masked);
            layer.check_dispatch(masked);
            layer.check_combine(masked);
        }
        Ok(())
    });
}

// With a short deadline, a loaded machine could make any rank seem silent. So in these two tests, no
// rank that is meant to answer is ever waited for.

#[test]
fn without_shrinking_a_silent_rank_is_named_at_the_deadline() {
    for topology in TOPOLOGIES {
        let mut setup = Setup::new(2, topology, 1);
        setup.options.timeout = Some(Duration::from_millis(30));
        setup.run(|rig| {
            if rig.rank() == 0 {
                let error = barrier(rig).unwrap_err();
                assert!(
                    matches!(error, Error::Timeout { .. }) && error.to_string().contains("PE 1")
                );
            }
            Ok(())
        });
    }
}

#[test]
fn a_silent_rank_is_masked_and_learns_of_it() {
    let mut setup = shrinking(2, Topology::REAL);
    setup.options.multiprocessors = Some(1);
    setup.options.timeout = Some(Duration::from_millis(30));
    setup.run(|rig| {
        let mut layer = Layer::new(rig, full_problem(9, 2));
        for turn in 0..2 {
            // Rank 1 comes late, and must not take rank 0's old flags for those of its own call.
            for way in (0..3).filter(|_| turn == rig.rank()) {
                layer.run(way, &[1 - turn])?;
                assert_eq!(masks(rig)?, [1 - turn]);
            }
            rig.meet();
        }
        Ok(())
    });
}

#[test]
fn ranks_that_have_skipped_calls_join_again() {
    for topology in TOPOLOGIES {
        shrinking(3, topology).run(|rig| {
            let mut layer = Layer::new(rig, full_problem(10, 3));
            let set_masks = |is_masked| {
                let others = (0..3).filter(|&rank| (rank == 2) != (rig.rank() == 2));
                // SAFETY: the stream is this GPU's.
                let set = |rank| unsafe { rig.buffer.set_mask(rank, is_masked, rig.stream()) };
                others.into_iter().try_for_each(set).and_then(|()| rig.finish())
            };
            layer.run(0, &[])?;
            rig.meet();
            set_masks(true)?;
            let others: &[usize] = if rig.rank() == 2 { &[0, 1] } else { &[2] };
            layer.run(0, others)?;
            if rig.rank() != 2 {
                layer.run(4, &[2])?;
                layer.queue_combine(false)?;
                rig.finish()?;
            }
            rig.meet();
            set_masks(false)?;
            // The last dispatch went without the others, so a combine with its handle does too.
            layer.run_experts(layer.combine.rows, others);
            layer.queue_combine(false)?;
            rig.finish()?;
            layer.check_combine(others);

            layer.run(4, &[])?;
            // One rank now abandons a call that the others never make.
            if rig.rank() == 1 {
                // SAFETY: the arrays have these shapes.
                drop(unsafe { rig.buffer.send_dispatch(&layer.dispatch, rig.stream()) }?);
                rig.finish()?;
            }
            clear_masks(rig)?;
            Layer::new(rig, full_problem(11, 3)).run(3, &[])?;
            assert_eq!(masks(rig)?, []);
            Ok(())
        });
    }
}
