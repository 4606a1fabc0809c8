use std::sync::mpsc;
use std::time::Duration;

use farput_core::{Awaited, Error as Core, PeerState, Wait};

use super::*;

/// Runs `body` as each PE of `group`, and gives what each returned.
fn run<T: Send>(group: Vec<Rendezvous>, body: impl Fn(&mut Membership) -> T + Sync) -> Vec<T> {
    let pe = |how| {
        let mut member = join(how, &Settings::defaults()).unwrap();
        let result = body(&mut member);
        member.liveness.leave(PeerState::Finished);
        result
    };
    at_once(group, pe)
}

pub(super) fn at_once<T: Send, R: Send>(each: Vec<T>, body: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = each.into_iter().map(|one| scope.spawn(|| body(one))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A job of `size` PEs by each kind of rendezvous.
fn groups(size: usize) -> Vec<Vec<Rendezvous>> {
    let id = UniqueId::local().unwrap();
    let own = |seat: ThreadSeat| Rendezvous::Custom(seat.take(&Settings::defaults()).bootstrap);
    vec![
        ThreadSeat::group(size).into_iter().map(Rendezvous::Threads).collect(),
        (0..size).map(|rank| Rendezvous::UniqueId { id, rank, size }).collect(),
        ThreadSeat::group(size).into_iter().map(own).collect(),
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
            for len in [0, 1, gather::LONGEST_PART, 300_001] {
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
    for group in groups(2) {
        run(group, |member| {
            if member.bootstrap.rank() == 1 {
                while member.liveness.peer(0) == PeerState::Running {
                    std::thread::yield_now();
                }
                return;
            }
            let after = Duration::from_millis(20);
            member.patience.set(Some(after));
            let awaited = Awaited::Collective { pe: 1 };
            assert_eq!(barrier(member), Err(Core::Timeout { awaited, after }));
        });
    }
}

#[test]
fn an_unused_seat_is_a_failed_pe() {
    let mut seats = ThreadSeat::group(2);
    seats.pop();
    let results = run(vec![Rendezvous::Threads(seats.remove(0))], barrier);
    assert_eq!(results, [Err(Core::PeerFailed { pe: 1 })]);
}

#[test]
fn an_error_that_names_a_survivor_is_traced_to_the_first_failure() {
    for group in groups(3) {
        run(group, |member| match barrier(member).map(|()| member.bootstrap.rank()).unwrap() {
            2 => member.liveness.leave(PeerState::Failed),
            // Each has heard from its transport, before any news, that the next is gone.
            rank => {
                let error = member.liveness.trace(Core::PeerFailed { pe: rank + 1 }.into());
                member.liveness.leave(PeerState::Failed);
                assert_eq!(error.loss(), farput_core::Loss::Peer(2));
            }
        });
    }
}
