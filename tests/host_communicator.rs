//! Collectives and messages on ordinary host memory, over shared memory and over TCP.

use std::time::Duration;

use farput::{Builder, Error, HostCommunicator, Job, Reduction, Result, bf16};

/// Lengths in words: none, less than a cache line, both sides of each change of algorithm, and more
/// than a ring.
const LENGTHS: [usize; 6] = [0, 3, 3_001, 9_001, 40_001, 600_001];

fn on_each_backend(size: usize, test: impl Fn(&Job, &HostCommunicator) -> Result<()> + Sync) {
    let shared = Builder::new().heap_size(1 << 20).timeout(Duration::from_secs(120));
    let tcp = shared.clone().backend(farput::Backend::Tcp).shared_memory(false);
    for builder in std::iter::once(shared).chain(cfg!(feature = "tcp").then_some(tcp)) {
        let run = |job: &Job| {
            test(job, &HostCommunicator::new(job.own_team(job.context().team_world())?)?)
        };
        builder.spawn(size, run).unwrap();
    }
}

fn words(seed: usize, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index ^ (seed as u32) << 20).collect()
}

fn bytes(seed: usize, len: usize) -> Vec<u8> {
    bytemuck::cast_slice(&words(seed, len.div_ceil(4)))[..len].to_vec()
}

#[test]
fn reductions_and_broadcasts_of_every_length() {
    for size in [1, 2, 5] {
        let sum_of = |len| {
            (0..len as u32).map(|i| (0..size as u32).map(|rank| i ^ rank << 20).sum()).collect()
        };
        let sums: [Vec<u32>; 6] = LENGTHS.map(sum_of);
        on_each_backend(size, |_, all| {
            for sum in &sums {
                let (len, root, own) = (sum.len(), sum.len() % size, words(all.rank(), sum.len()));
                let mut data = own.clone();
                all.reduce(&mut data, Reduction::Sum, root)?;
                assert!(data == *if all.rank() == root { sum } else { &own });
                all.broadcast(bytemuck::cast_slice_mut(&mut data), root)?;
                assert!(data == *sum);
                data.copy_from_slice(&own);
                all.all_reduce(&mut data, Reduction::Sum)?;
                assert!(data == *sum);

                let block = |rank: usize| rank * len / size..(rank + 1) * len / size;
                let mut from: Vec<_> = (0..size).map(|rank| &own[block(rank)]).collect();
                let mut to = vec![0; block(all.rank()).len()];
                all.reduce_scatter(&mut to, &from, Reduction::Sum)?;
                assert!(to == sum[block(all.rank())]);
                to.copy_from_slice(std::mem::take(&mut from[all.rank()]));
                all.reduce_scatter(&mut to, &from, Reduction::Sum)?;
                assert!(to == sum[block(all.rank())]);
            }
            Ok(())
        });
    }
}

#[test]
fn sums_go_in_rank_order_and_short_floats_are_rounded_once() {
    on_each_backend(3, |_, all| {
        let mut ordered = [[1e8_f32, -1e8, 1.0][all.rank()]];
        all.all_reduce(&mut ordered, Reduction::Sum)?;
        let mut short = [bf16::from_f32([256.0, 1.0, 1.0][all.rank()]); 5_000];
        all.all_reduce(&mut short, Reduction::Sum)?;
        assert!(ordered == [1.0] && short == [bf16::from_f32(258.0); 5_000]);
        Ok(())
    });
}

#[test]
fn an_all_to_all_takes_any_blocks() {
    on_each_backend(3, |_, all| {
        let block = |from: usize, to: usize| {
            bytes(3 * from + to, [0, 1, 65, 2_500_003][(from + 2 * to) % 4])
        };
        let from: Vec<_> = (0..3).map(|rank| block(all.rank(), rank)).collect();
        let expected: Vec<_> = (0..3).map(|rank| block(rank, all.rank())).collect();
        let mut to: Vec<_> = expected.iter().map(|block| vec![0; block.len()]).collect();
        let mut places: Vec<_> = to.iter_mut().map(Vec::as_mut_slice).collect();
        all.all_to_all(&mut places, &from.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
        assert!(to == expected);
        Ok(())
    });
}

#[test]
fn members_that_differ_all_fail_and_stay_failed() {
    on_each_backend(3, |job, all| {
        let outcome = all.broadcast(&mut [0; 8], all.rank() / 2);
        assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
        assert_eq!(all.barrier(), outcome);
        job.context().barrier_all()
    });
}

#[test]
fn a_member_that_gives_up_ends_the_waits_of_the_others() {
    on_each_backend(3, |job, all| {
        // Only rank 1 can see that its block from rank 0 has the wrong length.
        let mut to = [0; 2];
        let first = &mut to[..1 + usize::from(all.rank() == 1)];
        let from: &[u8] = if all.rank() == 0 { &[7] } else { &[] };
        let outcome =
            all.all_to_all(&mut [first, &mut [], &mut []], &[from; 3]).and_then(|()| all.barrier());
        assert_eq!(outcome, Err(Error::CallMismatch { pe: 0 }));
        job.context().barrier_all()
    });
}

#[test]
fn a_failed_member_is_named_by_collectives_and_receives() {
    on_each_backend(3, |job, all| {
        if all.rank() == 2 {
            (0..2).try_for_each(|rank| all.receive([], Some(rank), 0)?.wait(None).map(drop))?;
            job.fail();
            return Ok(());
        }
        all.send([], 2, 0)?;
        let failed = Some(Error::PeerFailed { pe: 2 });
        assert_eq!(all.all_reduce(&mut [1_u8], Reduction::Max).err(), failed);
        assert_eq!(all.receive([0], Some(2), 0)?.wait(None).err(), failed);
        assert_eq!(all.receive([0], None, 0)?.wait(None).err(), failed);
        Ok(())
    });
}

#[test]
fn messages_match_by_tag_in_order_and_move_while_nobody_waits() {
    const LONG: usize = 5_000_001;
    on_each_backend(2, |_, all| {
        if all.rank() == 0 {
            for (seed, len, tag) in [(1, LONG, 1), (2, 9, 1), (3, 0, 2), (4, 9, 3), (5, 9, 3)] {
                all.send(bytes(seed, len), 1, tag)?;
            }
            return all.barrier();
        }
        let receive = |len, rank, tag| {
            let request = all.receive(vec![0; len], rank, tag)?;
            assert_eq!(request.wait(None)?, 0);
            Ok::<_, Error>(request.buffer().clone())
        };
        receive(0, None, 2)?;
        assert!(receive(LONG, Some(0), 1)? == bytes(1, LONG));
        assert_eq!(receive(9, Some(0), 1)?, bytes(2, 9));
        assert!(matches!(receive(8, Some(0), 3), Err(Error::Mismatch { one: 9, other: 8, .. })));
        assert_eq!(receive(9, Some(0), 3)?, bytes(5, 9));

        let late = all.receive([0], Some(1), 4)?;
        assert!(matches!(late.wait(Some(Duration::from_millis(1))), Err(Error::Timeout { .. })));
        all.send([6], 1, 4)?;
        assert_eq!((late.wait(None)?, *late.buffer()), (1, [6]));
        all.barrier()
    });
}

#[test]
fn a_request_moves_on_while_another_thread_waits() {
    const LONG: usize = 5_000_001;
    on_each_backend(2, |_, all| {
        if all.rank() == 1 {
            all.receive(vec![0; LONG], Some(0), 1)?.wait(None)?;
            all.send([7], 0, 2)?.wait(None)?;
            return all.barrier();
        }
        let reply = all.receive([0], Some(1), 2)?;
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| reply.wait(None));
            // This gives the waiter time to fall asleep. The outcome is the same if it has not.
            std::thread::sleep(Duration::from_millis(100));
            all.send(vec![1; LONG], 1, 1)?;
            waiter.join().unwrap()
        })?;
        assert_eq!(*reply.buffer(), [7]);
        all.barrier()
    });
}

#[test]
fn other_messages_do_not_put_off_a_timeout() {
    on_each_backend(2, |_, all| {
        if all.rank() == 1 {
            let stop = all.receive([], Some(0), 2)?;
            while stop.outcome().is_none() {
                all.send([], 0, 1)?;
                std::thread::sleep(Duration::from_millis(1));
            }
            return all.barrier();
        }
        let timeout = Duration::from_millis(200);
        let outcome = all.receive([], Some(1), 3)?.wait(Some(timeout));
        assert!(matches!(outcome, Err(Error::Timeout { after, .. }) if after == timeout));
        all.send([], 1, 2)?;
        all.barrier()
    });
}
