//! Jobs whose PEs are threads that meet over real sockets.

mod meeting;
mod scale;

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use farput_core::{Awaited, Error as Core, PeerState, Wait};

use crate::{Config, Joiner, Membership, Result, ThreadSeat, UniqueId};

type Rendezvous = Box<dyn FnOnce(&Config) -> Result<Membership> + Send>;

pub(crate) fn config(start_timeout: Duration) -> Config {
    Config { start_timeout, interface: Some("127.0.0.1".into()), ..Config::default() }
}

pub(crate) const LONG: Duration = Duration::from_secs(60);

/// Runs `body` as each PE of `group`, and gives what each returned.
fn run<T: Send>(group: Vec<Rendezvous>, body: impl Fn(&mut Membership) -> T + Sync) -> Vec<T> {
    run_with(&config(LONG), group, body)
}

fn run_with<T: Send>(
    config: &Config,
    group: Vec<Rendezvous>,
    body: impl Fn(&mut Membership) -> T + Sync,
) -> Vec<T> {
    at_once(group, |join| {
        let mut member = join(config).unwrap();
        let result = body(&mut member);
        member.liveness.leave(PeerState::Finished);
        result
    })
}

fn in_seat(seat: ThreadSeat) -> Rendezvous {
    Box::new(|config| seat.take(config))
}

pub(crate) fn at_once<T: Send, R: Send>(each: Vec<T>, body: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = each.into_iter().map(|one| scope.spawn(|| body(one))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A job of `size` PEs by each kind of rendezvous.
fn groups(size: usize) -> Vec<Vec<Rendezvous>> {
    let id = UniqueId::local().unwrap();
    let with_id = |rank| -> Rendezvous {
        Box::new(move |config| Joiner::new(rank, size, config)?.with_id(&id))
    };
    let through = |seat: ThreadSeat| -> Rendezvous {
        Box::new(move |config| {
            Joiner::new(seat.rank(), size, config)?.through(&mut *seat.take(config)?.bootstrap)
        })
    };
    vec![
        ThreadSeat::group(size).into_iter().map(in_seat).collect(),
        (0..size).map(with_id).collect(),
        ThreadSeat::group(size).into_iter().map(through).collect(),
    ]
}

fn barrier(member: &mut Membership) -> Result<(), Core> {
    member.bootstrap.all_gather(&[], &mut [])
}

#[test]
fn all_gathers_of_any_length_arrive_in_rank_order() {
    for group in groups(5) {
        run(group, |member| {
            assert_eq!((member.local_pes, member.local_rank), (5, member.bootstrap.rank()));
            for len in [0, 1, crate::wire::frame::LONGEST_PART, 300_001] {
                let of = |pe: usize| (0..len).map(move |at| (at % 251 + pe) as u8);
                let mine: Vec<u8> = of(member.bootstrap.rank()).collect();
                let mut all = vec![0; 5 * len];
                member.bootstrap.all_gather(&mine, &mut all).unwrap();
                assert!(all.into_iter().eq((0..5).flat_map(of)));
            }
        });
    }
}

#[test]
fn a_peer_that_has_gone_is_named() {
    for (state, error) in [
        (PeerState::Failed, Core::PeerFailed { pe: 0 }),
        (PeerState::Finished, Core::PeerFinished { pe: 0 }),
    ] {
        for group in groups(3) {
            run(group, |member| {
                if member.bootstrap.rank() == 0 {
                    return member.liveness.leave(state);
                }
                let (changed, changes) = mpsc::channel();
                member.liveness.on_change(Box::new(move || changed.send(()).unwrap()));
                assert_eq!(barrier(member), Err(error));
                changes.recv().unwrap();
                assert_eq!(member.liveness.peer(0), state);
                assert_eq!(member.liveness.failures(), usize::from(state == PeerState::Failed));
                member.liveness.leave(PeerState::Finished);
            });
        }
    }
}

#[test]
fn a_timeout_names_the_peer_that_is_late() {
    thread_local!(static GIVES_UP: Cell<bool> = const { Cell::new(false) });
    for group in groups(2) {
        let config = Config { give_up: Some(Arc::new(|| GIVES_UP.get())), ..config(LONG) };
        run_with(&config, group, |member| {
            barrier(member).unwrap();
            if member.bootstrap.rank() == 1 {
                while member.liveness.peer(0) == PeerState::Running {
                    std::thread::yield_now();
                }
                return;
            }
            GIVES_UP.set(true);
            let awaited = Awaited::Collective { pe: 1 };
            assert_eq!(barrier(member), Err(Core::Timeout { awaited, after: LONG }));
        });
    }
}

#[test]
fn an_unused_seat_is_a_failed_pe() {
    let mut seats = ThreadSeat::group(2);
    seats.pop();
    let results = run(vec![in_seat(seats.remove(0))], barrier);
    assert_eq!(results, [Err(Core::PeerFailed { pe: 1 })]);
}

#[test]
fn an_error_that_names_a_survivor_is_traced_to_the_first_failure() {
    for group in groups(3) {
        run(group, |member| match barrier(member).map(|()| member.bootstrap.rank()).unwrap() {
            2 => member.liveness.leave(PeerState::Failed),
            // Each has heard from its transport, before any news, that the next is gone.
            rank => {
                let first = member.liveness.trace(rank + 1);
                member.liveness.leave(PeerState::Failed);
                assert_eq!(first, Some(2));
            }
        });
    }
}

#[test]
fn pes_that_give_different_lengths_all_fail() {
    for group in groups(3) {
        run(group, |member| {
            let len = 1 + member.bootstrap.rank() / 2;
            let outcome = member.bootstrap.all_gather(&vec![0; len], &mut vec![0; 3 * len]);
            assert!(matches!(outcome, Err(Core::CallMismatch { .. })), "{outcome:?}");
        });
    }
}

#[test]
fn a_note_replaces_the_one_before_and_arrives_before_its_writer_has_gone() {
    for group in groups(3) {
        run(group, |member| {
            let liveness = &member.liveness;
            if member.bootstrap.rank() == 1 {
                return [&b"first"[..], &[7; 256]]
                    .into_iter()
                    .for_each(|note| liveness.publish(note));
            }
            await_that(|| liveness.peer(1) == PeerState::Finished);
            assert_eq!(
                (liveness.note(1).as_deref(), liveness.note(2)),
                (Some(&[7; 256][..]), None)
            );
        });
    }
}

fn await_that(is_so: impl Fn() -> bool) {
    let since = std::time::Instant::now();
    while !is_so() {
        assert!(since.elapsed() < LONG, "it never came to be");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn assert_all_to_all_works(member: &mut Membership) {
    let (rank, size) = (member.bootstrap.rank() as u8, member.bootstrap.size() as u8);
    let mut blocks: Vec<u8> = (0..size).flat_map(|to| [rank, to]).collect();
    member.bootstrap.all_to_all(&mut blocks, &mut vec![0; 2 * usize::from(size)]).unwrap();
    assert!(blocks.into_iter().eq((0..size).flat_map(|from| [from, rank])));
}

#[test]
fn an_all_to_all_gives_each_pe_its_own_blocks() {
    groups(5).into_iter().for_each(|group| _ = run(group, assert_all_to_all_works));
}

#[test]
fn a_request_is_answered_by_any_pe_until_it_has_left() {
    run(groups(3).remove(1), |member| {
        let (rank, requests) = (member.bootstrap.rank(), member.network.requests.clone().unwrap());
        requests.serve(move |from, request| [&[from as u8, rank as u8], request].concat());
        barrier(member).unwrap();
        let ask = |pe| {
            let mut request = requests.send(pe, &[9; 512]);
            std::iter::repeat_with(|| request.poll()).find_map(Result::transpose).unwrap()
        };
        (0..3).for_each(|pe| {
            assert_eq!(ask(pe), Ok([&[rank as u8, pe as u8][..], &[9; 512]].concat()))
        });
        barrier(member).unwrap();
        if rank == 0 {
            // A PE listens for a moment after its goodbye.
            await_that(|| ask(2) == Err(Core::PeerFailed { pe: 2 }));
        }
    });
}
