//! Collectives of large teams and of teams that span machines: their results, and their traffic.

use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farput::{Builder, Context, Error, Reduction, Result, Team};
use farput_backend_ipc::Ipc;
use farput_conformance::{Copying, Suite};
use farput_core::{Bootstrap, Capabilities, Endpoint, Scan, Segment, Transfer, Transport};
use farput_test_support::fixture::{self, Route};
use farput_test_support::suite::builder;

/// Maps the PEs of one machine, and reaches the others through a network.
struct Placed {
    network: Copying,
    memory: Ipc,
    is_neighbour: Vec<bool>,
}

// SAFETY: the two transports do all the work.
unsafe impl Transport for Placed {
    fn capabilities(&self) -> Capabilities {
        self.network.capabilities()
    }

    fn open(&self) -> Result<impl Endpoint + '_> {
        self.network.open()
    }

    unsafe fn attach(&self, segment: &Segment, members: &mut dyn Bootstrap) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.network.attach(segment, members).and(self.memory.attach(segment, members)) }
    }

    fn detach(&self, segment: &Segment) {
        self.network.detach(segment);
        self.memory.detach(segment);
    }

    fn mapped(&self, segment: &Segment, pe: usize) -> Option<NonNull<u8>> {
        self.is_neighbour[pe].then(|| self.memory.mapped(segment, pe)).flatten()
    }
}

/// What a PE has sent over the network, or read from it.
#[derive(Default)]
struct Traffic {
    messages: AtomicUsize,
    bytes: AtomicUsize,
}

/// A job whose PE `i` is on the machine `machines[i]`, and each PE's traffic.
fn cluster(machines: &[usize]) -> (Builder, Arc<Vec<Traffic>>) {
    let traffic = Arc::new(machines.iter().map(|_| Traffic::default()).collect::<Vec<_>>());
    let (machines, counts) = (machines.to_vec(), traffic.clone());
    let builder = builder().heap_size(4 << 20).shared_memory(false).transport(move |bootstrap| {
        let (me, counts, mut network) = (bootstrap.rank(), counts.clone(), Copying::default());
        network.inspect = Box::new(move |operation| {
            counts[me].messages.fetch_add(1, Relaxed);
            if let Transfer::Put { len, .. } | Transfer::Get { len, .. } = operation.transfer {
                counts[me].bytes.fetch_add(len, Relaxed);
            }
            Ok(())
        });
        let is_neighbour = machines.iter().map(|&machine| machine == machines[me]).collect();
        Ok(Placed { network, memory: Ipc::new(), is_neighbour })
    });
    (builder, traffic)
}

const PLACEMENTS: [&[usize]; 5] = [
    &[0, 0, 1, 1],
    &[0, 0, 0, 0, 0, 1, 2, 2, 2],
    &[0, 1, 2, 0, 1, 2, 0, 1, 2, 0],
    &[0, 1, 1, 2, 0, 2, 1, 0, 3, 3, 1],
    &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
];

fn value(rank: usize, index: usize) -> u64 {
    (rank as u64 + 1) * 1_000_003 + index as u64
}

/// Checks every collective on blocks of `len` elements.
fn check_all(pe: Context<'_>, team: Option<&Team<'_>>, is_set: bool, len: usize) -> Result<()> {
    let room = (pe.size() * len).max(1);
    let (to, from) = (pe.alloc::<u64>(room)?, pe.alloc::<u64>(room)?);
    if let Some(team) = team {
        let (me, size) = (team.rank(), team.size());
        let block = from.slice(..len)?;
        let all = from.slice(..size * len)?;
        let check = |name: &str, wanted: Vec<u64>, call: &dyn Fn() -> Result<()>| {
            pe.write(&from, &(0..room).map(|index| value(me, index)).collect::<Vec<_>>())?;
            pe.write(&to, &vec![0; room])?;
            call()?;
            let mut seen = vec![0; room];
            pe.read(&mut seen, &to)?;
            let is_right =
                seen.starts_with(&wanted) && seen[wanted.len()..].iter().all(|&v| v == 0);
            assert!(is_right, "{name} of {len} on rank {me} of {size}");
            Ok::<(), Error>(())
        };
        let of = |rank, start, len| (start..start + len).map(move |index| value(rank, index));
        let sums = |ranks: usize, start: usize| {
            (start..start + len).map(|at| (0..ranks).map(|rank| value(rank, at)).sum()).collect()
        };

        for root in [0, size / 2, size - 1] {
            // An active set leaves the root's destination alone.
            let is_left = me == root && is_set;
            let wanted = of(root, 0, if is_left { 0 } else { len }).collect();
            check("broadcast", wanted, &|| pe.broadcast(team, &to, block, root))?;
        }
        check("sum", sums(size, 0), &|| pe.reduce(team, &to, block, Reduction::Sum))?;
        check("sum in place", sums(size, 0), &|| {
            pe.reduce(team, block, block, Reduction::Sum)?;
            let mut result = vec![0; len];
            pe.read(&mut result, block).and_then(|()| pe.write(to.slice(..len)?, &result))
        })?;
        // Each keeps one end of the ranks, so together they show the order.
        let ends = |low: u64, high: u64| (low & !0xff) | (high & 0xff);
        let wanted = (0..len).map(|at| ends(value(0, at), value(size - 1, at))).collect();
        check("a function", wanted, &|| pe.reduce(team, &to, block, ends))?;
        check("scan", sums(me + 1, 0), &|| {
            pe.scan(team, &to, block, Reduction::Sum, Scan::Inclusive)
        })?;
        check("exclusive scan", sums(me, 0), &|| {
            pe.scan(team, &to, block, Reduction::Sum, Scan::Exclusive)
        })?;
        let wanted = (0..len).map(|at| ends(value(0, at), value(me, at))).collect();
        check("scan in place, by a function", wanted, &|| {
            pe.scan(team, block, block, ends, Scan::Inclusive)?;
            let mut result = vec![0; len];
            pe.read(&mut result, block).and_then(|()| pe.write(to.slice(..len)?, &result))
        })?;
        check("reduce-scatter", sums(size, me * len), &|| {
            pe.reduce_scatter(team, &to, all, Reduction::Sum)
        })?;
        let wanted = (0..size).flat_map(|rank| of(rank, 0, len)).collect();
        check("fcollect", wanted, &|| pe.fcollect(team, &to, block))?;
        let len_of = |rank: usize| len * (rank * 5 % 4) / 3;
        let wanted = (0..size).flat_map(|rank| of(rank, 0, len_of(rank))).collect();
        check("collect", wanted, &|| pe.collect(team, &to, from.slice(..len_of(me))?).map(drop))?;
        let wanted = (0..size).flat_map(|rank| of(rank, me * len, len)).collect();
        check("all-to-all", wanted, &|| pe.alltoall(team, &to, all))?;
    }
    pe.barrier_all()?;
    pe.free(to).and_then(|()| pe.free(from))
}

#[test]
fn every_collective_is_right_for_every_placement_size_and_kind_of_team() {
    for machines in PLACEMENTS {
        let run = cluster(machines).0.spawn(machines.len(), |job| {
            let (pe, key) = (job.context(), NonZeroU64::MIN);
            let (world, size) = (pe.team_world(), pe.size());
            let backwards = pe.split_strided(&world, size - 1, -1, size - 1)?;
            for len in [0, 1, 7, 32, 300, 5000] {
                check_all(pe, Some(&world), false, len)?;
                check_all(pe, backwards.as_ref(), false, len)?;
                check_all(pe, Some(&world.keyed_active_set(0, 0, size, key)?), true, len)?;
                check_all(pe, world.active_set(1, 0, size - 1).ok().as_ref(), true, len)?;
            }
            pe.barrier_all()
        });
        run.unwrap();
    }
}

#[test]
fn the_conformance_suite_passes_across_machines() {
    let run = cluster(&[0, 1, 0, 0, 1]).0.heap_size(16 << 20).spawn(5, |job| {
        for route in [Route::Host, Route::Ring] {
            fixture::check(job, route, &Suite::new().quick(true), |_| ())?.assert_passed();
        }
        job.context().barrier_all()
    });
    run.unwrap();
}

/// Whatever algorithm each member's own call would take, they must stay in step.
#[test]
fn members_in_different_calls_all_fail_and_go_on() {
    for machines in PLACEMENTS {
        let run = cluster(machines).0.spawn(machines.len(), |job| {
            let (pe, size) = (job.context(), machines.len());
            let world = pe.team_world();
            let (to, from) = (pe.alloc::<u64>(9000)?, pe.alloc::<u64>(9000)?);
            for team in [&world, &world.keyed_active_set(0, 0, size, NonZeroU64::MIN)?] {
                let call = |nth: usize| match nth % 7 {
                    0 => pe.sync(team),
                    1 => pe.broadcast(team, &to, from.slice(..1)?, 1),
                    2 => pe.reduce(team, &to, from.slice(..1)?, Reduction::Sum),
                    3 => pe.reduce(team, &to, &from, Reduction::Sum),
                    4 => pe.collect(team, &to, from.slice(..1)?).map(drop),
                    5 => pe.alltoall(team, &to, from.slice(..size)?),
                    _ => pe.reduce_scatter(team, &to, from.slice(..size)?, Reduction::Sum),
                };
                for nth in 0..7 * 6 {
                    let other = if pe.pe() == nth % size { 1 + nth / 7 } else { 0 };
                    let outcome = call(nth + other);
                    assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
                    call(nth)?;
                }
            }
            pe.barrier_all()
        });
        run.unwrap();
    }
}

#[test]
fn a_team_still_works_after_one_member_mistook_it_for_an_active_set() {
    let run = builder().spawn(2, |job| {
        let (pe, world) = (job.context(), job.context().team_world());
        let set = world.active_set(0, 0, 2)?;
        let outcome = pe.sync(if pe.pe() == 0 { &world } else { &set });
        assert!(matches!(outcome, Err(Error::CallMismatch { .. })), "{outcome:?}");
        check_all(pe, Some(&world), false, 100)
    });
    run.unwrap();
}

type Call =
    fn(Context<'_>, &Team<'_>, farput::Slice<'_, u64>, farput::Slice<'_, u64>) -> Result<()>;

/// The messages and bytes that each PE's call has sent over the network, for each of `calls`.
fn traffic_of(machines: &[usize], on_set: bool, calls: &[Call]) -> Vec<Vec<(usize, usize)>> {
    let (builder, traffic) = cluster(machines);
    let of_pes = builder.spawn(machines.len(), |job| {
        let pe = job.context();
        let (world, mine) = (pe.team_world(), &traffic[pe.pe()]);
        let set = world.keyed_active_set(0, 0, pe.size(), NonZeroU64::MIN)?;
        let (to, from) = (pe.alloc_zeroed::<u64>(1 << 16)?, pe.alloc_zeroed::<u64>(1 << 16)?);
        let take = || (mine.messages.swap(0, Relaxed), mine.bytes.swap(0, Relaxed));
        let cost = |call: &Call| {
            let make =
                || call(pe, if on_set { &set } else { &world }, (&to).into(), (&from).into());
            // The first call of a set binds its lanes.
            make()?;
            take();
            make().map(|()| take())
        };
        let costs = calls.iter().map(cost).collect::<Result<Vec<_>>>()?;
        pe.barrier_all().map(|()| costs)
    });
    let of_pes = of_pes.unwrap();
    (0..calls.len()).map(|nth| of_pes.iter().map(|costs| costs[nth]).collect()).collect()
}

#[test]
fn small_collectives_send_a_few_messages_in_each_round() {
    let calls: [Call; 6] = [
        |pe, team, to, from| pe.broadcast(team, to, from.slice(..1)?, 3),
        |pe, team, to, from| pe.reduce(team, to, from.slice(..1)?, Reduction::Sum),
        |pe, team, to, from| pe.fcollect(team, to, from.slice(..1)?),
        |pe, team, to, from| pe.collect(team, to, from.slice(..1)?).map(drop),
        |pe, team, to, from| pe.alltoall(team, to, from.slice(..pe.size())?),
        |pe, team, to, from| pe.reduce_scatter(team, to, from.slice(..pe.size())?, Reduction::Sum),
    ];
    // The dearest is a collect on a set: two exchanges to meet, and two with a put in each round.
    let (machines, rounds) = (Vec::from_iter(0..64), 6);
    for on_set in [false, true] {
        for (nth, costs) in traffic_of(&machines, on_set, &calls).into_iter().enumerate() {
            let most = costs.iter().map(|&(messages, _)| messages).max().unwrap();
            assert!((rounds..=6 * rounds).contains(&most), "call {nth}: {most} messages");
        }
    }
}

#[test]
fn data_crosses_the_network_once_for_each_machine() {
    const BYTES: usize = 8 << 16;
    let calls: [Call; 10] = [
        |pe, team, _, _| pe.sync(team),
        |pe, team, to, from| pe.reduce(team, to, from.slice(..1)?, Reduction::Sum),
        |pe, team, to, from| pe.fcollect(team, to, from.slice(..1)?),
        |pe, team, to, from| pe.scan(team, to, from.slice(..1)?, Reduction::Sum, Scan::Exclusive),
        |pe, team, to, from| pe.broadcast(team, to, from, 3),
        |pe, team, to, from| pe.reduce(team, to, from, Reduction::Sum),
        |pe, team, to, from| pe.fcollect(team, to, from.slice(..from.len() / 8)?),
        |pe, team, to, from| pe.reduce_scatter(team, to, from, Reduction::Sum),
        |pe, team, to, from| pe.collect(team, to, from.slice(..pe.pe() * 1024)?).map(drop),
        |pe, team, to, from| pe.scan(team, to, from, Reduction::Sum, Scan::Inclusive),
    ];
    for machines in [[0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1, 0, 1]] {
        let costs = traffic_of(&machines, false, &calls);
        for small in &costs[..4] {
            assert_eq!(small.iter().filter(|&&(messages, _)| messages > 0).count(), 2, "{small:?}");
        }
        let bytes = |nth: usize| costs[nth].iter().map(|&(_, bytes)| bytes).sum::<usize>();
        assert_eq!([4, 5, 6, 7].map(bytes), [BYTES, 2 * BYTES, BYTES, BYTES]);
        // The members of a collect also tell each other their lengths.
        assert_eq!(bytes(8) / 8192, (0..8).sum());
        // A scan can start within each machine only if their ranks are consecutive.
        assert!(bytes(9) <= 3 * BYTES || !machines.is_sorted(), "{}", bytes(9));
    }
}

#[test]
fn a_large_sum_over_a_network_takes_few_round_trips() {
    let costs = traffic_of(
        &[0, 1],
        false,
        &[|pe, team, to, from| pe.reduce(team, to, from, Reduction::Sum)],
    );
    // Each PE gets its half and puts the result, between two exchanges.
    assert_eq!(costs[0], [(4, 8 << 16); 2]);
}

#[test]
fn large_sums_and_scans_of_16_bit_floats_are_right_for_every_placement() {
    const LEN: usize = 150_001;
    let of = |ranks: std::ops::Range<usize>| {
        let sum = |at: usize| ranks.clone().map(|rank| (rank + at) % 7).sum::<usize>();
        Vec::from_iter((0..LEN).map(|at| farput::bf16::from_f32(sum(at) as f32)))
    };
    for machines in [&[0, 0, 0][..], &[0, 1, 2], &[0, 0, 1, 2, 2], &[0, 1, 0, 1]] {
        let run = cluster(machines).0.spawn(machines.len(), |job| {
            let (pe, world, me) = (job.context(), job.context().team_world(), job.context().pe());
            let (to, from, mut seen) = (pe.alloc(LEN)?, pe.alloc(LEN)?, of(0..0));
            pe.write(&from, &of(me..me + 1))?;
            for (scan, ranks) in
                [(None, pe.size()), (Some(Scan::Inclusive), me + 1), (Some(Scan::Exclusive), me)]
            {
                match scan {
                    Some(scan) => pe.scan(&world, &to, &from, Reduction::Sum, scan)?,
                    None => pe.reduce(&world, &to, &from, Reduction::Sum)?,
                }
                pe.read(&mut seen, &to)?;
                assert!(seen == of(0..ranks), "{scan:?} on PE {me} of {machines:?}");
            }
            pe.barrier_all()
        });
        run.unwrap();
    }
}
