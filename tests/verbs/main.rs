//! Jobs on a real verbs device. `scripts/test verbs` runs them on Soft-RoCE; on a machine with a
//! NIC, use `cargo test --features ibverbs --test verbs -- --ignored --test-threads 1 --skip guest`.

mod guest;

use std::alloc::Layout;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use farput::{Backend, Builder, Compare, ContextOptions, Result, SignalOp};
use farput_backend_ibverbs::{Options, Verbs};
use farput_backend_ipc::SharedMemory;
use farput_core::{
    Allocator, Completion, Endpoint, Operation, Peers, Segment, Solo, Transfer, Transport,
};

fn builder() -> Builder {
    let timeout = Duration::from_secs(60);
    Builder::new()
        .backend(Backend::Ibverbs)
        .shared_memory(false)
        .heap_size(8 << 20)
        .timeout(timeout)
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|nth| (nth % 251 + seed) as u8).collect()
}

#[test]
#[ignore = "needs a verbs device"]
fn data_arrives_at_each_size_from_inside_and_outside_the_heap() -> Result<()> {
    const MOST: usize = (2 << 20) + 4099;
    builder().mtu(1024).traffic_class(104).service_level(1).spawn(2, |job| {
        let (pe, peer) = (job.context(), 1 - job.context().pe());
        let (inbox, copy) = (pe.alloc::<u8>(MOST + 1)?, pe.alloc::<u8>(MOST)?);
        for len in [1, 8, 64, 65, 1024, 1025, 32768, 32769, MOST] {
            let (there, here) = (inbox.slice(1..=len)?, copy.slice(..len)?);
            let (sent, mut back) = (pattern(len + peer, len), vec![0; len]);
            pe.put(there, &sent, peer)?;
            pe.quiet()?;
            pe.get_into(here, there, peer)?;
            pe.read(&mut back, here)?;
            assert!(back == sent, "{len} bytes into the heap");
            let sent = pattern(len + 7, len);
            pe.write(here, &sent)?;
            pe.put_from(there, here, peer)?;
            pe.quiet()?;
            pe.get(&mut back, there, peer)?;
            assert!(back == sent, "{len} bytes out of the heap");
        }
        pe.barrier_all()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn narrow_atomics_leave_the_cpus_stores_to_their_neighbour_alone() -> Result<()> {
    const ROUNDS: u32 = 100;
    builder().spawn(2, |job| {
        let pe = job.context();
        let (halves, stop) = (pe.alloc_zeroed::<u32>(2)?, AtomicBool::new(false));
        let mine = pe.address(&halves, pe.pe())?.expect("a host heap is mapped");
        // SAFETY: the array outlives the thread, and only atomics touch it.
        let neighbour = unsafe { AtomicU32::from_ptr(mine.add(1).as_ptr()) };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for count in (0..).take_while(|_| !stop.load(SeqCst)) {
                    assert_eq!(neighbour.swap(count + 1, SeqCst), count, "a store was undone");
                    if count % 64 == 0 {
                        std::thread::yield_now();
                    }
                }
            });
            let add = |target| pe.add(halves.at(0), 1, target);
            let outcome = (0..ROUNDS).try_for_each(|_| (0..2).try_for_each(add));
            let outcome = outcome.and_then(|()| pe.barrier_all());
            stop.store(true, SeqCst);
            outcome
        })?;
        assert_eq!(pe.fetch(halves.at(0), pe.pe())?, 2 * ROUNDS);
        pe.barrier_all()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn a_quiet_covers_every_queue_pair_whether_its_lane_is_shared_or_not() -> Result<()> {
    const LEN: usize = 20_000;
    let gate = Barrier::new(3);
    builder().queue_pairs(3).spawn(3, |job| {
        let inbox = job.context().alloc_zeroed::<u8>(LEN)?;
        let options = ContextOptions::default();
        let contexts =
            [job.new_context(options)?, job.new_ring_context(options)?, job.new_context(options)?];
        for (round, owned) in contexts.iter().enumerate() {
            let (pe, mut seen) = (owned.context(), vec![0; LEN]);
            if pe.pe() == 0 {
                (1..3).try_for_each(|to| pe.put(&inbox, &pattern(round + to, LEN), to))?;
                pe.quiet()?;
            }
            // No call of farput's comes between the quiet and the read that checks it.
            gate.wait();
            pe.read(&mut seen, &inbox)?;
            gate.wait();
            assert!(pe.pe() == 0 || seen == pattern(round + pe.pe(), LEN));
        }
        job.context().barrier_all()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn a_write_after_a_fence_does_not_pass_an_atomic() -> Result<()> {
    builder().spawn(2, |job| {
        let (pe, peer) = (job.context(), 1 - job.context().pe());
        let words = pe.alloc_zeroed::<u64>(3)?;
        for round in 1..=100 {
            pe.add(words.at(0), 1, peer)?;
            pe.fence()?;
            pe.put_signal(words.slice(1..2)?, &[round], words.at(2), SignalOp::Set, round, peer)?;
            pe.wait_until(words.at(2), Compare::Ge, round)?;
            assert!(pe.g(words.at(0), pe.pe())? >= round && pe.g(words.at(1), pe.pe())? >= round);
        }
        pe.barrier_all()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn teardown_frees_every_descriptor_and_pinned_page() -> Result<()> {
    let held = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap();
        let pinned: usize = pinned.split_whitespace().nth(1).unwrap().parse().unwrap();
        (std::fs::read_dir("/proc/self/fd").unwrap().count(), pinned << 10)
    };
    let before = held();
    let verbs = Verbs::connect(Options::default(), &mut Solo).unwrap();
    drop(verbs.open()?);
    let (pinned, stated) = (held().1 - before.1, Verbs::staging_bytes(&Options::default(), 1));
    assert!((stated..stated + (1 << 20)).contains(&pinned), "{pinned} bytes are pinned");
    drop(verbs);
    builder().spawn(2, |job| job.context().barrier_all())?;
    assert_eq!(held(), before);
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn a_forked_child_that_drops_the_transport_leaves_its_parents_working() -> Result<()> {
    let memory = SharedMemory::new();
    let segment = Segment::new(0, memory.allocate(Layout::new::<u64>())?);
    let verbs = Verbs::connect(Options::default(), &mut Solo).unwrap();
    let mut endpoint = verbs.open()?;
    // SAFETY: the memory outlives the transport, the child only drops, and a store has no buffer.
    unsafe {
        verbs.attach(&segment, &mut Solo)?;
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            drop(endpoint);
            drop(verbs);
            libc::_exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        endpoint.start(&Operation::new(0, 0, Transfer::Store { value: 7, len: 8 }, 1))?;
        while !endpoint.test(Peers::All, 1, Completion::Remote)? {}
        assert_eq!(segment.region.host.unwrap().cast::<u64>().read_volatile(), 7);
    }
    Ok(())
}

#[test]
#[ignore = "needs a verbs device"]
fn kernels_get_queue_pairs_only_from_an_mlx5_nic() {
    let is_mlx5 =
        farput_backend_ibverbs::Port::all().iter().all(|port| port.device.starts_with("mlx5"));
    match builder().mlx5(1).spawn(2, |job| job.context().barrier_all()) {
        Ok(_) => assert!(is_mlx5),
        Err(error) => {
            assert!(!is_mlx5 && error.to_string().contains("driver is not mlx5"), "{error}")
        }
    }
}

#[test]
#[ignore = "needs a verbs device"]
fn a_larger_job_connects_its_queue_pairs_at_first_use() -> Result<()> {
    const PES: usize = 9;
    let id = farput::UniqueId::local()?;
    let run = |rank: usize| {
        let job = builder().heap_size(1 << 20).queue_pairs(2).start_with_id(id, rank, PES)?;
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        // Each PE and the one four on from it first write to each other at the same moment.
        pe.p(words.at(0), rank as u64, (rank + 4) % PES)?;
        pe.add(words.at(1), rank as u64, (rank + PES - 4) % PES)?;
        pe.barrier_all()?;
        let seen = [pe.g(words.at(0), rank)?, pe.fetch(words.at(1), rank)?];
        assert_eq!(seen, [(rank + PES - 4) % PES, (rank + 4) % PES].map(|pe| pe as u64));
        job.finish()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..PES).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
