//! The verbs backend on clusters that no machine here has.

use std::net::Ipv6Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use farput::gpu::Cpu;
use farput::{Backend, Builder, Compare, CoreError, HeapKind, Job, SignalOp, ThreadSeat};
use farput_backend_ibverbs::{DeviceMemory, Options, Verbs};
use farput_core::Region;
use farput_test_support::fixture::{self, Route};

use super::{MACHINE, Nic, run_on, with_cluster};
use crate::cases::CASES;
use crate::mlx5::queue::Behaviour;
use crate::suite::together;
use crate::{Outcome, Suite, ensure, faults};

type Case = fn(&Builder) -> Outcome;

const HOST_CASES: &[(&str, Case)] = &[
    ("conformance", conformance),
    ("a signal that sets", signal),
    ("management ports", management_ports),
    ("separate rails", separate_rails),
    ("no common network", no_common_network),
    ("routed subnets", routed_subnets),
    ("partitions", partitions),
    ("too many queue pairs", too_many_queue_pairs),
    ("a NIC of another kind", another_kind),
    ("a cut link", cut_link),
    ("dma-buf", dma_buf),
    ("a fork", fork),
];

pub fn add(suite: &mut Suite, base: &Builder) {
    let verbs = base.clone().backend(Backend::Ibverbs).shared_memory(false);
    for &(name, case) in HOST_CASES {
        suite.with_builder(&format!("{name} [rdma-core]"), &verbs, move |verbs, _| case(verbs));
    }
    // A GPU's driver would not take the model's doorbells for a device's registers.
    if suite.is_on_gpu() {
        return;
    }
    let on_host = verbs.mlx5(1);
    suite.with_builder("dead peer [rdma-core]", &on_host, |on_host, form| {
        run_on(one_nic(), Behaviour::default(), |_| faults::dead_peer(on_host, form))
    });
    let on_device = on_host.clone().heap(HeapKind::Device).platform(Arc::new(Cpu));
    // A device heap refuses the other cases' 32-bit atomics.
    let runs: [(_, _, &[_]); 2] = [
        ("rdma-core", on_host, &["scalars", "atomics", "bulk", "signals"]),
        ("rdma-core, device heap", on_device, &["bulk", "signals"]),
    ];
    for (configuration, builder, names) in runs {
        for (name, case) in CASES.iter().filter(|(name, _)| names.contains(name)) {
            suite.with_builder(
                &format!("{name} [{configuration}]"),
                &builder,
                move |builder, form| {
                    run_on(one_nic(), Behaviour::default(), |_| {
                        builder.spawn(2, |job| together(job, form, case)).map(drop)
                    })
                },
            );
        }
    }
}

fn one_nic() -> Vec<Nic> {
    vec![Nic::new(0, "mlx5_0", 1)]
}

/// Starts `each` PEs on each of two machines, and has every PE add to a word of every other.
/// Returns the PEs' errors.
fn meet(builder: &Builder, each: usize) -> Vec<String> {
    let add_to_all = |job: Job| -> Outcome {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        (0..pe.size()).try_for_each(|to| pe.add(word.at(0), 1, to))?;
        pe.wait_until(word.at(0), Compare::Eq, pe.size() as u64)?;
        Ok(pe.barrier_all()?)
    };
    std::thread::scope(|scope| {
        let start = |seat: ThreadSeat| {
            scope.spawn(move || {
                MACHINE.set(seat.rank() / each);
                add_to_all(builder.start_in_seat(seat)?)
            })
        };
        let pes: Vec<_> = ThreadSeat::group(2 * each).into_iter().map(start).collect();
        let errors = pes.into_iter().filter_map(|pe| pe.join().expect("no PE panics").err());
        errors.map(|error| error.to_string()).collect()
    })
}

fn starts(builder: &Builder, nics: Vec<Nic>, each: usize) -> Outcome {
    run_on(nics, Behaviour::default(), |_| {
        meet(builder, each).pop().map_or(Ok(()), |e| Err(e.into()))
    })
}

/// Every PE of two fails, and at least one says `text`.
fn is_refused(builder: &Builder, nics: Vec<Nic>, text: &str) -> Outcome {
    run_on(nics, Behaviour::default(), |_| {
        let errors = meet(builder, 1);
        let holds = errors.len() == 2 && errors.iter().any(|error| error.contains(text));
        ensure(holds, &format!("both fail, and {errors:?} has {text:?}"))
    })
}

fn on_both(nics: impl Fn(usize) -> Vec<Nic>) -> Vec<Nic> {
    (0..2).flat_map(nics).collect()
}

fn roce(machine: usize, name: &'static str, network: usize) -> Nic {
    let address = std::net::Ipv4Addr::new(192, 0, 2, (10 * network + machine) as u8);
    Nic {
        ethernet: true,
        network,
        gids: vec![address.to_ipv6_mapped()],
        ..Nic::new(machine, name, 0)
    }
}

fn conformance(builder: &Builder) -> Outcome {
    let suite = farput_conformance::Suite::new().quick(true);
    let check = |job: &Job| -> Outcome {
        for route in [Route::Host, Route::Ring] {
            let report = fixture::check(job, route, &suite, |_| ())?;
            ensure(report.failed() == 0 && report.passed() > 0, &report.summary())?;
        }
        Ok(job.context().barrier_all()?)
    };
    run_on(one_nic(), Behaviour::default(), |_| builder.spawn(2, check).map(drop))
}

/// The setting claims an ordering that this fabric lacks, so with it the signal overtakes its data.
fn signal(builder: &Builder) -> Outcome {
    let is_in_order = |ordered_writes: bool, expected: bool| {
        let behaviour = Behaviour { delay: Duration::from_millis(2), ..Behaviour::default() };
        run_on(one_nic(), behaviour, |model| {
            let gate = Barrier::new(2);
            let case = |job: &Job| -> Outcome {
                let (pe, data) = (job.context(), [7_u64; 20]);
                let words = pe.alloc_zeroed::<u64>(21)?;
                let send = || -> Outcome {
                    model.state().tally.writes = Some(Vec::new());
                    pe.put_signal(words.slice(1..)?, &data, words.at(0), SignalOp::Set, 1, 1)?;
                    pe.quiet()?;
                    let lengths = model.state().tally.writes.take();
                    ensure(
                        (lengths == Some(vec![160, 8])) == expected,
                        "the signal is in its place",
                    )
                };
                // Nothing else is sent between the gates.
                gate.wait();
                let outcome = if pe.pe() == 0 { send() } else { Ok(()) };
                gate.wait();
                outcome
            };
            builder.clone().ordered_writes(ordered_writes).spawn(2, case).map(drop)
        })
    };
    is_in_order(false, true).and(is_in_order(true, false))
}

/// As on an HGX B200 with RoCE: each machine's InfiniBand ports lead only to its own switches.
fn management_ports(builder: &Builder) -> Outcome {
    // Each machine's subnet manager most likely gives out the same LIDs, which shows at once.
    for lids_differ in [false, true] {
        let nics = on_both(|machine| {
            let lid = |nth| if lids_differ { 10 * machine as u16 + nth } else { nth };
            let own =
                |name, nth| Nic { network: 10 + machine, ..Nic::new(machine, name, lid(nth)) };
            vec![own("mlx5_0", 1), own("mlx5_1", 2), roce(machine, "mlx5_2", 1)]
        });
        // Nothing tells the PEs that a packet is lost, so each unanswered attempt lasts until its
        // time limit.
        let behaviour = Behaviour { retries: Duration::MAX, ..Behaviour::default() };
        let timeout = Duration::from_millis(if lids_differ { 150 } else { 90_000 });
        let start = Instant::now();
        run_on(nics, behaviour, |_| {
            let errors = meet(&builder.clone().link_timeout(timeout), 2);
            ensure(errors.is_empty(), &format!("the job starts: {errors:?}"))
        })?;
        ensure(lids_differ || start.elapsed() < timeout / 3, "a clash of LIDs needs no wait")?;
    }
    Ok(())
}

/// A machine's two PEs first take one rail each.
fn separate_rails(builder: &Builder) -> Outcome {
    let infiniband = on_both(|machine| {
        let rail = |name, network| Nic {
            network,
            ..Nic::new(machine, name, (2 * network + machine) as u16)
        };
        vec![rail("mlx5_0", 1), rail("mlx5_1", 2)]
    });
    starts(builder, infiniband, 2)?;
    starts(
        builder,
        on_both(|machine| vec![roce(machine, "mlx5_0", 1), roce(machine, "mlx5_1", 2)]),
        2,
    )
}

fn no_common_network(builder: &Builder) -> Outcome {
    let infiniband =
        |machine| Nic { network: machine, ..Nic::new(machine, "mlx5_0", 1 + machine as u16) };
    let both = on_both(|machine| vec![infiniband(machine), roce(machine, "mlx5_1", 2 + machine)]);
    is_refused(builder, both, "PE 1 does not answer from mlx5_0:1, InfiniBand")?;
    is_refused(
        builder,
        on_both(|machine| vec![roce(machine, "mlx5_0", machine)]),
        "finding a route",
    )?;
    let mixed = vec![roce(0, "mlx5_0", 0), infiniband(1)];
    is_refused(builder, mixed, "PE 1 has an InfiniBand port and PE 0 a RoCE one")?;
    // Only one machine has InfiniBand, and both have RoCE.
    starts(builder, vec![infiniband(0), roce(0, "mlx5_1", 2), roce(1, "mlx5_0", 2)], 1)
}

/// Ports of one subnet may be behind different routers' LIDs, and still reach each other directly.
fn routed_subnets(builder: &Builder) -> Outcome {
    for subnets in [[1, 2], [1, 1]] {
        let nics = on_both(|machine| {
            let (subnet, id) = (subnets[machine], 1 + machine as u16);
            let gid = |router_lid| Ipv6Addr::new(0xfec0, 0, router_lid, subnet, 0xc42, 0, 0, id);
            vec![Nic { gids: vec![gid(0), gid(0x900 + id)], ..Nic::new(machine, "mlx5_0", id) }]
        });
        starts(builder, nics, 1)?;
    }
    Ok(())
}

/// As in clouds, where a tenant is only a limited member of the default partition.
fn partitions(builder: &Builder) -> Outcome {
    let with_keys = |keys: [&[u16]; 2]| {
        on_both(|machine| {
            let partition_keys = keys[machine].into();
            vec![Nic { partition_keys, ..Nic::new(machine, "mlx5_0", 1 + machine as u16) }]
        })
    };
    starts(builder, with_keys([&[0x7fff, 0, 0x8005], &[0x7fff, 0x8005]]), 1)?;
    let crossed = || with_keys([&[0x8005, 0x8006], &[0x8006, 0x8005]]);
    is_refused(builder, crossed(), "partition key 0x8005")?;
    starts(&builder.clone().partition_key(6), crossed(), 1)?;
    is_refused(&builder.clone().partition_key(7), crossed(), "not in partition 0x0007")
}

fn too_many_queue_pairs(builder: &Builder) -> Outcome {
    let nics = |max_qp| {
        on_both(|machine| vec![Nic { max_qp, ..Nic::new(machine, "mlx5_0", 1 + machine as u16) }])
    };
    let builder = builder.clone().queue_pairs(3);
    starts(&builder, nics(2 * 3 * 4), 2)?;
    run_on(nics(2 * 3 * 4 - 1), Behaviour::default(), |_| {
        let errors = meet(&builder, 2);
        let names_both = |error: &String| error.contains("24 needed") && error.contains("is 23");
        ensure(
            errors.len() == 4 && errors.iter().all(names_both),
            &format!("{errors:?} give the limit"),
        )
    })?;
    is_refused(&builder.mlx5(2), nics(9), "queue pairs on one NIC: 10 needed")
}

fn another_kind(builder: &Builder) -> Outcome {
    let nics = vec![Nic::new(0, "mlx5_0", 1), Nic { is_mlx5: false, ..Nic::new(1, "qib0", 2) }];
    is_refused(&builder.clone().mlx5(1), nics, "driver is not mlx5")?;
    let old = vec![
        Nic::new(0, "mlx5_0", 1),
        Nic { has_thread_domains: false, ..Nic::new(1, "mlx5_0", 2) },
    ];
    is_refused(&builder.clone().mlx5(1), old, "ibv_alloc_td failed")?;
    let small = vec![Nic::new(0, "mlx5_0", 1), Nic { max_cqe: 255, ..Nic::new(1, "mlx5_0", 2) }];
    is_refused(builder, small, "PEs on this NIC: 2 needed")
}

/// Nothing but the NIC tells PE 0 that its peer has gone.
fn cut_link(builder: &Builder) -> Outcome {
    let gate = Barrier::new(2);
    let case = |job: &Job| -> Outcome {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        gate.wait();
        let outcome = (pe.pe() == 0).then(|| {
            with_cluster(|cluster| {
                cluster.model.state().queues.values_mut().for_each(|queue| queue.is_cut = true)
            });
            pe.g(word.at(0), 1)
        });
        gate.wait();
        ensure(
            outcome.is_none_or(|got| got == Err(CoreError::PeerFailed { pe: 1 })),
            "a get names the peer",
        )
    };
    run_on(one_nic(), Behaviour::default(), |_| builder.spawn(2, case).map(drop))
}

#[derive(Debug)]
struct DmaBuf;

impl DeviceMemory for DmaBuf {
    fn export(&self, _: &Region) -> Option<(OwnedFd, u64)> {
        Some((std::fs::File::open("/dev/null").ok()?.into(), 0))
    }
}

fn dma_buf(builder: &Builder) -> Outcome {
    let builder = builder.clone().heap(HeapKind::Device).platform(Arc::new(Cpu)).transport(|pes| {
        let mut options = Options::default();
        options.device_memory = Some(Arc::new(DmaBuf));
        Ok(Verbs::connect(options, pes).expect("the stand-in connects"))
    });
    let case = |job: &Job| -> Outcome {
        let (pe, mut seen) = (job.context(), [0]);
        let word = pe.alloc_zeroed::<u64>(1)?;
        pe.p(word.at(0), 7, 1 - pe.pe())?;
        pe.barrier_all()?;
        pe.read(&mut seen, &word)?;
        pe.barrier_all()?;
        ensure(
            seen == [7] && with_cluster(|cluster| cluster.dma_bufs) == 2,
            "each heap is a dma-buf",
        )
    };
    run_on(one_nic(), Behaviour::default(), |_| builder.spawn(2, case).map(drop))
}

fn fork(builder: &Builder) -> Outcome {
    run_on(one_nic(), Behaviour::default(), |_| {
        builder.spawn(1, |job| {
            let pe = job.context();
            let word = pe.alloc_zeroed::<u8>(1)?;
            let address = pe.address(&word, 0)?.ok_or("a host heap is mapped")?;
            let mut status = -1;
            // SAFETY: the child only reads the heap, and leaves.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit(address.read_volatile().into()),
                    child => libc::waitpid(child, &mut status, 0),
                }
            };
            ensure(status == 0, "a child keeps the heap")
        })?;
        ensure(with_cluster(|cluster| cluster.is_fork_safe), "the provider's queues are protected")
    })?;
    // The program has registered memory of its own, so `ibv_fork_init` says EINVAL.
    run_on(one_nic(), Behaviour::default(), |_| {
        with_cluster(|cluster| cluster.has_registered = true);
        builder.spawn(1, |_| Ok(())).map(drop)
    })
}
