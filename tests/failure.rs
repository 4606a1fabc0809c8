//! What survivors see when a peer dies, stalls or finishes.

use std::time::Duration;

use farput::{Awaited, Builder, Compare, ContextOptions, CoreError, Job, PeerState, UniqueId};
use farput_test_support::pes::*;
use rustix::process::Signal;

#[test]
fn every_kind_of_wait_names_a_killed_peer() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(6));
        pes.remove(0).signal(Signal::KILL);
        return finish_all(pes);
    }
    let job = Job::start().unwrap();
    let ring = job.new_ring_context(ContextOptions::default()).unwrap();
    let pe = job.context();
    let words = pe.alloc_zeroed::<u64>(4).unwrap();
    let held = (pe.pe() == 0).then(|| pe.lock(words.at(1)).unwrap());
    pe.barrier_all().unwrap();
    say("ready");
    let outcome = match pe.pe() {
        0 => return drop((listen(), held)),
        1 => pe.wait_until(words.at(0), Compare::Eq, 1).map(drop),
        2 => pe.lock(words.at(1)).map(drop),
        3 => pe.barrier_all(),
        4 => std::iter::repeat(()).try_for_each(|()| pe.add(words.at(2), 1, 0).and(pe.quiet())),
        _ => std::iter::repeat(()).try_for_each(|()| ring.context().g(words.at(2), 0).map(drop)),
    };
    assert_eq!(outcome, Err(CoreError::PeerFailed { pe: 0 }));
}

#[test]
fn an_error_names_the_first_failure_and_not_one_that_it_caused() {
    let seats = farput::ThreadSeat::group(3);
    let pe = |seat| {
        let job = Builder::new().start_in_seat(seat).unwrap();
        let (pe, blamed) = (job.context(), Err(CoreError::PeerFailed { pe: 2 }));
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        let wait = || pe.wait_until(word.at(0), Compare::Eq, 1).map(drop);
        // Every PE has returned from the allocation before any PE fails.
        pe.inc(word.at(0), 2).unwrap();
        match pe.pe() {
            2 => _ = pe.wait_until(word.at(0), Compare::Eq, 3).unwrap(),
            0 => assert_eq!(wait(), blamed),
            _ => {
                while pe.failed_pes().count() < 2 {
                    std::thread::yield_now();
                }
                assert_eq!([wait(), pe.barrier_all()], [blamed; 2]);
            }
        }
        job.fail();
    };
    std::thread::scope(|scope| seats.into_iter().for_each(|seat| _ = scope.spawn(|| pe(seat))));
}

#[test]
fn survivors_learn_who_died_go_on_and_start_afresh() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        pes.remove(0).signal(Signal::KILL);
        return finish_all(pes);
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let (id, arrived) =
        (pe.alloc::<u8>(UniqueId::LEN).unwrap(), pe.alloc_zeroed::<u64>(1).unwrap());
    pe.barrier_all().unwrap();
    say("ready");
    if pe.pe() == 0 {
        return drop(listen());
    }
    assert_eq!(pe.barrier_all(), Err(CoreError::PeerFailed { pe: 0 }));
    assert_eq!(pe.failed_pes().collect::<Vec<_>>(), [0]);
    pe.acknowledge_failure(0).unwrap();

    let (rank, mut bytes) = (pe.pe() - 1, UniqueId::local().unwrap().to_bytes());
    if rank == 0 {
        pe.put(&id, &bytes, 2).unwrap();
        pe.fence().unwrap();
        assert_eq!(pe.fetch_add(arrived.at(0), 1, 2), Ok(0));
    } else {
        pe.wait_until(arrived.at(0), Compare::Eq, 1).unwrap();
        pe.get(&mut bytes, &id, 2).unwrap();
    }
    assert_eq!(job.finish().unwrap_err().loss(), farput::Loss::Peer(0));
    let fresh = Builder::new().start_with_id(UniqueId::from_bytes(&bytes).unwrap(), rank, 2);
    pass_round(fresh.unwrap().context()).unwrap();
}

#[test]
fn a_finishing_peer_harms_only_collectives_and_blinds_no_one() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        assert_eq!(pes[1].hear(), "unharmed");
        pes.remove(2).signal(Signal::KILL);
        return finish_all(pes);
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    say("ready");
    if pe.pe() == 0 {
        return assert_eq!(job.finish().unwrap_err().loss(), farput::Loss::Peer(2));
    }
    for _ in 0..5 {
        assert_eq!(pe.barrier_all(), Err(CoreError::PeerFinished { pe: 0 }));
    }
    if pe.pe() == 2 {
        pe.p(word.at(0), 1, 1).unwrap();
        return drop(listen());
    }
    pe.wait_until(word.at(0), Compare::Eq, 1).unwrap();
    say("unharmed");
    assert_eq!(pe.wait_until(word.at(0), Compare::Eq, 2), Err(CoreError::PeerFailed { pe: 2 }));
}

#[test]
fn a_stopped_peer_is_not_dead_and_holds_up_no_other_traffic() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        pes[2].signal(Signal::STOP);
        pes[0].tell("go");
        assert_eq!(pes[0].hear(), "done");
        pes[2].signal(Signal::CONT);
        pes[2].tell("go");
        return finish_all(pes);
    }
    let job = Job::start().unwrap();
    let ring = job.new_ring_context(ContextOptions::default()).unwrap();
    let pe = job.context();
    let count = pe.alloc_zeroed::<u64>(1).unwrap();
    say("ready");
    if pe.pe() == 1 {
        pe.wait_until(count.at(0), Compare::Eq, 500).unwrap();
    } else {
        listen();
    }
    if pe.pe() == 0 {
        (0..1000).try_for_each(|nth| ring.context().add(count.at(0), 1, 1 + nth % 2)).unwrap();
        ring.context().quiet_pe(1).unwrap();
        assert_eq!((pe.g(count.at(0), 1), pe.peer_state(2)), (Ok(500), Ok(PeerState::Running)));
        say("done");
    }
    pe.barrier_all().unwrap();
}

#[test]
fn a_timeout_says_what_was_awaited_and_from_whom() {
    let after = Duration::from_millis(30);
    let gate = std::sync::Barrier::new(2);
    farput::spawn(2, |job| {
        let pe = job.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        let held = (pe.pe() == 1).then(|| pe.lock(words.at(1))).transpose()?;
        pe.barrier_all()?;
        let hasty = pe.within(after);
        let outcomes = (pe.pe() == 0).then(|| {
            let wait = hasty.wait_until(words.at(0), Compare::Eq, 1).map(drop);
            [wait, hasty.lock(words.at(1)).map(drop), hasty.barrier_all()]
        });
        gate.wait();
        if let Some([wait, lock, barrier]) = outcomes {
            assert!(matches!(
                wait,
                Err(CoreError::Timeout { awaited: Awaited::Variable { .. }, .. })
            ));
            let timeout = |awaited| Err(CoreError::Timeout { awaited, after });
            assert_eq!(lock, timeout(Awaited::Lock { holder: Some(1) }));
            assert_eq!(barrier, timeout(Awaited::Barrier { pe: 1 }));
        }
        drop(held);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_panic_in_one_thread_fails_the_job() {
    let seen = std::sync::Mutex::new(Vec::new());
    let panic = std::panic::catch_unwind(|| {
        farput::spawn(3, |job| {
            assert_ne!(job.context().pe(), 1, "on purpose");
            let outcome = job.context().barrier_all();
            seen.lock().unwrap().push(outcome);
            Ok(())
        })
    });
    assert!(panic.unwrap_err().downcast_ref::<String>().unwrap().contains("on purpose"));
    assert_eq!(seen.into_inner().unwrap(), [Err(CoreError::PeerFailed { pe: 1 }); 2]);
}

/// Runs `child` in a forked copy of this process, and gives its id.
fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the test's other threads hold no lock that the child takes, and it ends in `_exit`.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            child();
            libc::_exit(0);
        }
        pid
    }
}

#[test]
fn a_forked_worker_neither_harms_the_job_nor_hides_its_parents_death() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(2));
        pes[1].signal(Signal::KILL);
        // The worker lives until PE 1's input is closed, which is after this.
        return pes.remove(0).finish();
    }
    let mut job = Some(Job::start().unwrap());
    let word = job.as_ref().unwrap().context().alloc_zeroed::<u64>(1).unwrap().offset();
    let misuse = |job: Job| {
        let pe = job.context();
        // SAFETY: the word is on the heap, and is never freed.
        let word = unsafe { pe.slice_at::<u64>(word, 1) }.map(|word| word.at(0));
        let put = word.and_then(|word| pe.p(word, 1, 0));
        let refused =
            Err(CoreError::Invalid { rule: "a forked child cannot use its parent's job" });
        if [put, pe.barrier_all()] != [refused; 2] {
            std::process::abort();
        }
    };
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(fork(|| misuse(job.take().unwrap())), &mut status, 0) };
    assert_eq!(status, 0);
    assert!(std::process::Command::new("true").status().unwrap().success());
    let job = job.unwrap();
    pass_round(job.context()).unwrap();

    if rank() == 1 {
        fork(|| _ = rustix::io::read(std::io::stdin(), &mut [0; 1]));
        say("ready");
        return drop(listen());
    }
    say("ready");
    assert_eq!(job.context().barrier_all(), Err(CoreError::PeerFailed { pe: 1 }));
}

#[test]
fn a_pe_that_becomes_another_program_has_failed() {
    if !is_pe() {
        let mut pes = start_all(by_hand(2));
        return pes.remove(0).finish();
    }
    let job = Job::start().unwrap();
    let word = job.context().alloc_zeroed::<u64>(1).unwrap();
    if rank() == 1 {
        job.context().wait_until(word.at(0), Compare::Eq, 1).unwrap();
        panic!(
            "{}",
            std::os::unix::process::CommandExt::exec(&mut std::process::Command::new("cat"))
        );
    }
    job.context().p(word.at(0), 1, 1).unwrap();
    assert_eq!(job.context().barrier_all(), Err(CoreError::PeerFailed { pe: 1 }));
}
