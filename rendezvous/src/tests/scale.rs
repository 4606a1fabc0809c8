//! Jobs of many groups. PEs that claim to be of different users form groups as machines would.

use std::cell::Cell;
use std::sync::Arc;

use farput_core::{Awaited, Error, PeerState, Wait};

use super::{LONG, assert_all_to_all_works, at_once, await_that, config};
use crate::call::{Answer, Directory, FOR_NEWS};
use crate::card::Listeners;
use crate::connect::{Met, connect};
use crate::deadline::Deadline;
use crate::liveness::News;
use crate::roster::Roster;
use crate::wire::Key;
use crate::wire::frame::{Frame, Guest, Record};
use crate::{Config, Membership, Result};

/// What each of `size` PEs knows after the meeting, if PE `n` is in group `n % groups`.
fn met(size: usize, groups: usize) -> Vec<Met> {
    farput_os::descriptor::make_room(size * 40).unwrap();
    let all: Vec<_> = (0..size).map(|_| Listeners::open().unwrap()).collect();
    let guest = |pe: usize| Guest { user: (pe % groups) as u32, ..all[pe].card.as_guest(pe, size) };
    let guests: Vec<_> = (0..size).map(guest).collect();
    let one = |(rank, listeners)| {
        let (roster, key) = (Roster::new(&guests, [0; 32]).unwrap(), Key::new(b"", true));
        Met { rank, roster, key, listeners, host: rank, overseen: None }
    };
    all.into_iter().enumerate().map(one).collect()
}

fn join(met: Met, config: &Config) -> Result<Membership> {
    connect(met, config, &Deadline::of_start(config))
}

#[test]
fn an_all_gather_crosses_a_tree_of_three_levels_and_names_a_late_leaf() {
    thread_local!(static GIVES_UP: Cell<bool> = const { Cell::new(false) });
    let config = Config { give_up: Some(Arc::new(|| GIVES_UP.get())), ..config(LONG) };
    let (size, late) = (22, 21);
    at_once(met(size, 18), |met| {
        let (rank, mut member) = (met.rank, join(met, &config).unwrap());
        let mut all = vec![0; 2 * size];
        member.bootstrap.all_gather(&[rank as u8, 9], &mut all).unwrap();
        assert!(all.into_iter().eq((0..size).flat_map(|pe| [pe as u8, 9])));
        assert_all_to_all_works(&mut member);
        if rank == late {
            await_that(|| member.liveness.departures().all == size - 1);
        } else {
            // Only the late PE's own leader gives up, and the others learn whom it waited for.
            GIVES_UP.set(rank == late % 18);
            let timeout = Error::Timeout { awaited: Awaited::Collective { pe: late }, after: LONG };
            assert_eq!(member.bootstrap.all_gather(&[], &mut []), Err(timeout));
        }
        member.liveness.leave(PeerState::Finished);
    });
}

#[test]
fn a_leader_that_dies_before_it_connects_is_named_by_all() {
    for (size, groups, victim) in [(24, 12, 0), (24, 12, 5), (3, 3, 2)] {
        let mut all = met(size, groups);
        all.remove(victim);
        at_once(all, |met| {
            let mut member = join(met, &config(LONG)).unwrap();
            let outcome = member.bootstrap.all_gather(&[], &mut []);
            member.liveness.leave(PeerState::Failed);
            assert_eq!(outcome, Err(Error::PeerFailed { pe: victim }));
        });
    }
}

#[test]
fn a_pe_that_counts_as_dead_cannot_report_others_dead() {
    let size = 20;
    let mut all = met(size, size);
    // PE 7 seems to have died, and then calls PE 0 with what it would have noted while cut off.
    let Met { rank, roster, key, .. } = all.remove(7);
    let cut_off = Directory { roster, rank, key, interfaces: None };
    let members = at_once(all, |met| join(met, &config(LONG)).unwrap());
    await_that(|| members[0].liveness.peer(7) == PeerState::Failed);
    let mut call = cut_off.call(0, FOR_NEWS);
    let mut link = loop {
        if let Answer::Connected(link) = call.advance().unwrap() {
            break link;
        }
    };
    let (died, deadline) =
        (|pe| Frame::News(Record { pe, number: 0, news: News::Died }), &Deadline::after(LONG));
    let _ = link.send(&died(3), deadline);
    assert_eq!(link.await_frame(deadline).unwrap(), died(7));
    assert_ne!(link.await_frame(deadline).unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    assert_eq!(members[0].liveness.peer(3), PeerState::Running);
    at_once(members, |member| member.liveness.leave(PeerState::Finished));
}

#[test]
fn every_pe_learns_when_a_note_finds_no_room() {
    at_once(met(3, 2), |met| {
        let (rank, member) = (met.rank, join(met, &config(LONG)).unwrap());
        if rank == 2 {
            (0..200).for_each(|_| member.liveness.publish(&[1; 8 << 10]));
        }
        await_that(|| member.liveness.has_lost_notes());
        member.liveness.leave(PeerState::Finished);
    });
}

#[test]
fn the_last_two_pes_hear_every_goodbye_and_then_each_other() {
    for (size, groups) in [(24, 24), (32, 8)] {
        at_once(met(size, groups), |met| {
            let (rank, mut member) = (met.rank, join(met, &config(LONG)).unwrap());
            member.bootstrap.all_gather(&[], &mut []).unwrap();
            let liveness = &member.liveness;
            if rank == 3 || rank == 14 {
                await_that(|| liveness.departures().all >= size - 2);
                liveness.publish(b"ready");
                await_that(|| liveness.note(17 - rank).is_some());
                assert_eq!(liveness.first_failure(), None);
            }
            liveness.leave(PeerState::Finished);
        });
    }
}
