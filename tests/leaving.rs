//! What peers see when a PE drops its job, finishes early, gives up or is suspended.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use farput::{
    Builder, Compare, Context, CoreError, Job, Loss, PeerState, Reduction, ThreadSeat, Var,
};
use farput_test_support::pes::*;
use rustix::process::Signal;

const MOMENT: Duration = Duration::from_millis(30);

/// Runs `pe` on `count` threads, each of which owns its job.
fn in_seats(count: usize, pe: impl Fn(Job) + Sync) {
    let run = |seat| pe(Builder::new().heap_size(1 << 20).start_in_seat(seat).unwrap());
    thread::scope(|scope| {
        ThreadSeat::group(count).into_iter().for_each(|seat| _ = scope.spawn(|| run(seat)));
    });
}

fn wait(pe: Context<'_>, word: Var<'_, u64>, value: u64) -> Result<(), CoreError> {
    pe.wait_until(word, Compare::Eq, value).map(drop)
}

fn await_end(pe: Context<'_>, peer: usize) {
    while pe.peer_state(peer) == Ok(PeerState::Running) {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_drop_delivers_its_puts_and_ends_other_waits_until_it_is_acknowledged() {
    if !is_pe() {
        return finish_all(start_all(by_hand(3)));
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let words = pe.alloc_zeroed::<u64>(3).unwrap();
    if pe.pe() == 0 {
        return (1..3).for_each(|peer| pe.p(words.at(0), 1, peer).unwrap());
    }
    assert_eq!(wait(pe, words.at(0), 1), Ok(()));
    let left = Err(CoreError::PeerFinished { pe: 0 });
    assert_eq!(wait(pe, words.at(1), 1), left);
    // A single test just gives `false`, but a loop of tests is a wait, and must end with an error.
    assert_eq!(pe.test(words.at(1), Compare::Eq, 1), Ok(false));
    let test = |()| pe.test(words.at(1), Compare::Eq, 1).map(drop);
    assert_eq!(std::iter::repeat(()).try_for_each(test), left);

    pe.acknowledge_failure(0).unwrap();
    pe.p(words.at(2), 1, 3 - pe.pe()).unwrap();
    assert_eq!(wait(pe, words.at(2), 1), Ok(()));
    assert_eq!(job.finish().unwrap_err().loss(), Loss::Peer(0));
}

#[test]
fn a_drop_after_the_last_barrier_harms_nobody_even_after_a_timeout() {
    for _ in 0..10 {
        in_seats(5, |job| {
            let pe = job.context();
            let word = pe.alloc_zeroed::<u64>(1).unwrap();
            pe.barrier_all().unwrap();
            if pe.pe() == 0 {
                wait(pe.within(Duration::ZERO), word.at(0), 1).unwrap_err();
            }
            assert_eq!(pe.test(word.at(0), Compare::Eq, 1), Ok(false));
            assert_eq!(pe.g(word.at(0), 0), Ok(0));
        });
    }
}

#[test]
fn finish_names_a_peer_that_dropped_its_job() {
    in_seats(2, |job| {
        if job.context().pe() == 0 {
            assert_eq!(job.finish().unwrap_err().loss(), Loss::Peer(1));
        }
    });
}

#[test]
fn an_error_names_the_pe_that_left_first_and_not_those_that_followed() {
    in_seats(4, |job| {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        if pe.pe() == 3 {
            return;
        }
        // Each PE waits until the one before it has given up.
        (0..pe.pe()).for_each(|earlier| await_end(pe, earlier));
        let first = Err(CoreError::PeerFinished { pe: 3 });
        assert_eq!(wait(pe, word.at(0), 1), first);
        match pe.pe() {
            1 => job.fail(),
            2 => assert_eq!([pe.p(word.at(0), 1, 1), pe.barrier_all()], [first; 2]),
            _ => {}
        }
    });
}

#[test]
fn a_survivor_that_exits_without_a_word_is_not_taken_for_the_cause() {
    if !is_pe() {
        let mut pes = start_until_ready(by_hand(3));
        // When PE 0 runs again both peers have gone, and it cannot tell from the sockets which went
        // first.
        pes[0].signal(Signal::STOP);
        pes.remove(2).signal(Signal::KILL);
        assert_eq!(pes[1].status().code(), Some(9));
        pes[0].signal(Signal::CONT);
        return pes.remove(0).finish();
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    say("ready");
    let first = Err(CoreError::PeerFailed { pe: 2 });
    assert_eq!(wait(pe, word.at(0), 1), first);
    if pe.pe() == 1 {
        std::process::exit(9);
    }
    assert_eq!(std::iter::repeat(()).try_for_each(|()| pe.p(word.at(0), 0, 1)), first);
}

#[test]
fn fail_ends_the_waits_of_peers_and_of_its_own_threads() {
    in_seats(2, |job| {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        thread::scope(|scope| {
            if pe.pe() == 1 {
                scope.spawn(|| job.fail());
            }
            assert_eq!(wait(pe, word.at(0), 1), Err(CoreError::PeerFailed { pe: 1 }));
        });
        job.finish().unwrap_err();
    });
}

#[test]
fn a_pe_that_leaves_after_a_timeout_has_failed_unless_it_got_over_that() {
    for recovers in [false, true] {
        in_seats(2, |job| {
            let pe = job.context();
            let word = pe.alloc_zeroed::<u64>(1).unwrap();
            if pe.pe() == 1 {
                wait(pe.within(MOMENT), word.at(0), 1).unwrap_err();
            }
            if recovers {
                pe.barrier_all().unwrap();
            }
            if pe.pe() == 0 {
                let expected = match recovers {
                    true => (CoreError::PeerFinished { pe: 1 }, PeerState::Finished),
                    false => (CoreError::PeerFailed { pe: 1 }, PeerState::Failed),
                };
                assert_eq!((pe.barrier_all().unwrap_err(), pe.peer_state(1).unwrap()), expected);
            }
        });
    }
}

#[test]
fn finish_resumes_a_barrier_and_works_without_the_world_team() {
    for loses_team in [false, true] {
        let has_timed_out = std::sync::Barrier::new(4);
        in_seats(4, |job| {
            let pe = job.context();
            if pe.pe() == 0 {
                let hasty = pe.within(MOMENT);
                let late =
                    if loses_team { hasty.alloc::<u8>(1).map(drop) } else { hasty.sync_all() };
                let loss = if loses_team { Loss::Team } else { Loss::Call };
                assert_eq!(late.unwrap_err().loss(), loss);
            }
            has_timed_out.wait();
            if pe.pe() != 0 && !loses_team {
                pe.sync_all().unwrap();
            }
            job.finish().unwrap();
        });
    }
}

#[test]
fn a_lock_or_a_variable_that_needs_a_finishing_pe_is_an_error() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let words = pe.alloc_zeroed::<u64>(3).unwrap();
    std::mem::forget(pe.lock(words.at(pe.pe())).unwrap());
    pe.barrier_all().unwrap();
    if pe.pe() == 0 {
        let finishing = Err(CoreError::PeerFinished { pe: 1 });
        assert_eq!(pe.lock(words.at(1)).map(drop), finishing);
        thread::scope(|scope| {
            // A thread that can still set the variable keeps the wait going.
            scope.spawn(|| {
                thread::sleep(Duration::from_secs(2));
                pe.p(words.at(2), 1, 0).unwrap();
            });
            assert_eq!(wait(pe, words.at(2), 1), Ok(()));
            // Threads that wait for their own lock, or for another thread, cannot set the variable.
            let relock = scope.spawn(|| pe.lock(words.at(0)).map(drop));
            let waiter = scope.spawn(|| wait(pe, words.at(2), 2));
            assert_eq!(waiter.join().unwrap(), finishing);
            assert!(relock.join().unwrap().unwrap_err().to_string().contains("holds the lock"));
        });
    }
    job.finish().unwrap();
}

#[test]
fn one_try_of_a_finishing_pes_lock_fails_but_a_loop_of_them_is_an_error() {
    in_seats(2, |job| {
        let pe = job.context();
        let word = pe.alloc_zeroed::<u64>(1).unwrap();
        if pe.pe() == 1 {
            std::mem::forget(pe.try_lock(word.at(0)).unwrap().unwrap());
        }
        pe.barrier_all().unwrap();
        if pe.pe() == 0 {
            let finishing = CoreError::PeerFinished { pe: 1 };
            assert_eq!(pe.lock(word.at(0)).map(drop), Err(finishing));
            let try_once = || pe.try_lock(word.at(0)).map(|guard| guard.is_some());
            assert_eq!(try_once(), Ok(false));
            let mut tries = (0..3000).inspect(|_| thread::sleep(MOMENT)).map(|_| try_once());
            assert_eq!(tries.find(|outcome| *outcome != Ok(false)), Some(Err(finishing)));
        }
        job.finish().unwrap();
    });
}

/// Longer than a wait takes to find that nothing can end it.
const PAST_VERDICT: Duration = Duration::from_millis(2200);

#[test]
fn a_wait_goes_on_for_a_worker_that_is_older_than_the_job() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let (sender, orders) = mpsc::channel::<(Arc<Job>, u64, Duration)>();
    let worker = thread::spawn(move || {
        let (job, offset, delay) = orders.recv().unwrap();
        orders.recv_timeout(delay).unwrap_err();
        let pe = job.context();
        // SAFETY: the word is on the heap, which lasts as long as the job.
        pe.p(unsafe { pe.slice_at::<u64>(offset, 1) }.unwrap().at(0), 1, pe.pe()).unwrap();
    });
    let job = Arc::new(Job::start().unwrap());
    let pe = job.context();
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    let delay = if pe.pe() == 0 { PAST_VERDICT } else { Duration::ZERO };
    sender.send((job.clone(), word.offset(), delay)).unwrap();
    assert_eq!(wait(pe, word.at(0), 1), Ok(()));
    worker.join().unwrap();
    Arc::into_inner(job).unwrap().finish().unwrap();
}

#[test]
fn a_wait_goes_on_for_a_main_thread_that_sleeps_with_a_timeout() {
    if !is_pe() {
        // The harness's main thread sleeps like this when it may run several tests at once.
        let mut commands = by_hand(2);
        commands[0].env("RUST_TEST_THREADS", "2");
        return finish_all(start_all(commands));
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    if pe.pe() == 0 {
        let outcome = wait(pe.within(PAST_VERDICT), word.at(0), 1);
        assert!(matches!(outcome, Err(CoreError::Timeout { .. })), "{outcome:?}");
    }
    job.finish().unwrap();
}

#[test]
fn a_wait_goes_on_for_a_thread_whose_own_wait_has_a_deadline() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let job = Job::start().unwrap();
    let pe = job.context();
    let words = pe.alloc_zeroed::<u64>(2).unwrap();
    if pe.pe() == 0 {
        thread::scope(|scope| {
            scope.spawn(|| {
                // Nobody sets this one.
                wait(pe.within(10 * PAST_VERDICT), words.at(0), 1).unwrap_err();
                pe.p(words.at(1), 1, 0).unwrap();
            });
            assert_eq!(wait(pe, words.at(1), 1), Ok(()));
        });
    }
    job.finish().unwrap();
}

#[test]
fn a_hopeless_wait_ends_after_the_starting_thread_has_but_not_beside_a_gpu() {
    if !is_pe() {
        return finish_all(start_all(by_hand(2)));
    }
    let start = || Builder::new().platform(Arc::new(farput::gpu::Cpu)).start();
    let job = thread::spawn(start).join().unwrap().unwrap();
    let pe = job.context();
    let word = pe.alloc_zeroed::<u64>(1).unwrap();
    if pe.pe() == 0 {
        let wait_for = |limit| wait(pe.within(limit), word.at(0), 1);
        assert_eq!(wait_for(10 * PAST_VERDICT), Err(CoreError::PeerFinished { pe: 1 }));
        job.gpu().unwrap();
        assert!(matches!(wait_for(PAST_VERDICT), Err(CoreError::Timeout { .. })));
    }
    job.finish().unwrap();
}

#[test]
fn the_time_for_which_the_job_was_suspended_does_not_count() {
    const DEADLINE: Duration = Duration::from_secs(3);
    if !is_pe() {
        let mut pes = start_all(by_hand(2));
        // PE 0 waits for PE 1, first to start and then in a barrier.
        for _ in 0..2 {
            pes.iter_mut().for_each(|pe| assert_eq!(pe.hear(), "ready"));
            thread::sleep(10 * MOMENT);
            pes.iter().for_each(|pe| pe.signal(Signal::STOP));
            thread::sleep(DEADLINE);
            pes.iter().for_each(|pe| pe.signal(Signal::CONT));
            thread::sleep(MOMENT);
            pes[1].tell("go");
        }
        return finish_all(pes);
    }
    let linger = || {
        say("ready");
        (rank() == 1).then(listen)
    };
    linger();
    let job = Builder::new().start_timeout(DEADLINE).start().unwrap();
    linger();
    job.context().within(DEADLINE).barrier_all().unwrap();
}

#[test]
fn a_team_that_was_lost_gives_its_slot_back_once_all_members_have_dropped_it() {
    in_seats(2, |job| {
        let pe = job.context();
        let number = pe.alloc::<u64>(1).unwrap();
        for round in 0..100 {
            let team = pe.split_strided(&pe.team_world(), 0, 1, 2).unwrap().unwrap();
            let sum = |pe: Context<'_>| pe.reduce(&team, &number, &number, Reduction::Sum);
            pe.write(&number, &[round]).unwrap();
            sum(pe).unwrap();
            assert_eq!(pe.g(number.at(0), pe.pe()), Ok(2 * round));
            if pe.pe() == 0 {
                assert_eq!(sum(pe.within(Duration::ZERO)).unwrap_err().loss(), Loss::Team);
            }
        }
        // Without this, the last sum could see that PE 1 is finishing, and not time out.
        pe.barrier_all().unwrap();
        job.finish().unwrap();
    });
}
