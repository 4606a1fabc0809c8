//! What is left after a call has timed out, and waits that can never end.

use std::sync::Mutex;
use std::time::Duration;

use farput_conformance::{Node, Simulator};
use farput_core::{Awaited, Compare, Error, Loss, Reduction, Result, Team};

use crate::everywhere;

const SECOND: Duration = Duration::from_secs(1);

/// Serves peers until the simulated time is `seconds`.
fn idle_until(node: &Node<'_>, seconds: u32) -> Result<()> {
    while node.now() < seconds * SECOND {
        node.context().progress()?;
        node.sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn is_timeout<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(Error::Timeout { .. }))
}

#[test]
fn a_get_from_a_peer_that_pauses_costs_only_that_call() {
    everywhere(3, 2, |node| {
        let pe = node.context();
        let array = pe.alloc::<u8>(100)?;
        pe.write(&array, &[9; 100])?;
        pe.barrier_all()?;
        pe.quiet()?;
        node.concurrently(2 * usize::from(pe.pe() == 0), |thread| {
            node.stall(1, true);
            if thread == 1 {
                node.sleep(3 * SECOND);
                return node.stall(1, false);
            }
            let got = pe.within(SECOND).get(&mut [0; 100], &array, 1);
            assert!(is_timeout(&got) && got.unwrap_err().loss() == Loss::Call, "{got:?}");
            assert_eq!([1, 2].map(|peer| pe.g(array.at(0), peer)), [Ok(9); 2]);
        });
        pe.barrier_all()
    });
}

#[test]
fn a_get_from_a_peer_that_never_answers_costs_that_peer_and_leaves_its_buffer_alone() {
    everywhere(3, 2, |node| {
        let (pe, mut buffer) = (node.context(), [0; 100]);
        let array = pe.alloc::<u8>(100)?;
        let others = pe.split_strided(&pe.team_world(), 0, 2, 2)?;
        pe.write(&array, &[9; 100])?;
        pe.barrier_all()?;
        pe.quiet()?;
        if pe.pe() == 0 {
            node.stall(1, true);
            let got = pe.within(SECOND).get(&mut buffer, &array, 1);
            assert!(is_timeout(&got) && got.unwrap_err().loss() == Loss::Peer(1), "{got:?}");
            node.stall(1, false);
            node.sleep(SECOND);
            assert_eq!((buffer, pe.g(array.at(0), 2)), ([0; 100], Ok(9)));
            assert_eq!(pe.quiet(), Err(Error::PeerFailed { pe: 1 }));
            pe.acknowledge_failure(1)?;
        }
        others.map_or(Ok(()), |others| pe.barrier(&others))
    });
}

#[test]
fn an_emulated_atomic_times_out_at_once_and_may_still_happen() {
    let explored = Simulator::new(2).capabilities(Simulator::EFA).explore(0..3, |node| {
        let pe = node.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        if pe.pe() == 0 {
            node.stall(1, true);
            let since = node.now();
            let added = pe.within(SECOND).fetch_add(word.at(0), 5, 1);
            assert_eq!(added.map_err(|error| error.loss()), Err(Loss::Call));
            assert!(node.now() - since < 2 * SECOND);
            node.stall(1, false);
        }
        pe.barrier_all()?;
        assert_eq!(pe.fetch(word.at(0), 1), Ok(5));
        pe.barrier_all()
    });
    explored.unwrap();
}

#[test]
fn the_next_barrier_resumes_one_that_timed_out() {
    everywhere(5, 3, |node| {
        let pe = node.context();
        let (count, hasty) = (pe.alloc_zeroed::<u64>(1)?, pe.within(SECOND / 10));
        for round in 0..5 {
            if pe.pe() == round {
                idle_until(node, node.now().as_secs() as u32 + 3)?;
            }
            pe.inc(count.at(0), 0)?;
            let mut timeouts = 0;
            while let Err(error) = hasty.barrier_all() {
                assert_eq!(error.loss(), Loss::Call, "{error}");
                timeouts += 1;
                if let Error::Timeout { awaited: Awaited::Barrier { .. }, .. } = error {
                    let refusal = pe.alloc::<u8>(1).unwrap_err().to_string();
                    assert!(refusal.contains("call that barrier again"), "{refusal}");
                }
            }
            assert!(timeouts > 0 || pe.pe() == round);
            assert_eq!(pe.fetch(count.at(0), 0), Ok(5 * (round as u64 + 1)));
            pe.barrier_all()?;
        }
        Ok(())
    });
}

#[test]
fn a_collective_that_times_out_loses_its_team_on_every_member_and_a_new_one_works() {
    everywhere(3, 2, |node| {
        let pe = node.context();
        let number = pe.alloc::<u64>(1)?;
        let split = || pe.split_strided(&pe.team_world(), 0, 1, 3).map(Option::unwrap);
        let team = split()?;
        if pe.pe() == 0 {
            let summed = pe.within(SECOND).reduce(&team, &number, &number, Reduction::Sum);
            assert!(is_timeout(&summed) && summed.unwrap_err().loss() == Loss::Team);
            assert_eq!(pe.sync(&team), Err(Error::TeamLost));
        } else {
            idle_until(node, 10)?;
            let summed = pe.within(None).reduce(&team, &number, &number, Reduction::Sum);
            // PE 1 has all that it needs from PE 0, and finds out in its next collective.
            assert_eq!(summed.and_then(|()| pe.sync(&team)), Err(Error::TeamAbandoned { pe: 0 }));
        }
        let team = split()?;
        pe.write(&number, &[1])?;
        pe.reduce(&team, &number, &number, Reduction::Sum)?;
        assert_eq!(pe.g(number.at(0), pe.pe()), Ok(3));
        pe.barrier_all()
    });
}

#[test]
fn a_destroyed_team_is_named_to_every_member_but_its_last_message_still_counts() {
    everywhere(4, 2, |node| {
        let pe = node.context().within(None);
        let team = pe.split_strided(&pe.team_world(), 0, 1, 4)?.unwrap();
        if pe.pe() == 2 {
            pe.sync(&team)?;
            drop(team);
        } else {
            pe.sync(&team)?;
            for _ in 0..5 {
                assert_eq!(pe.sync(&team), Err(Error::TeamAbandoned { pe: 2 }));
            }
        }
        let Some(pair) = pe.split_strided(&pe.team_world(), 0, 1, 2)? else { return Ok(()) };
        pe.quiet()?;
        if pe.pe() == 0 {
            return pe.sync(&pair);
        }
        // PE 1's message is held back until long after it has destroyed the team.
        node.sleep(SECOND);
        node.stall(0, true);
        pe.sync(&pair)?;
        drop(pair);
        idle_until(node, node.now().as_secs() as u32 + 5)?;
        node.stall(0, false);
        Ok(())
    });
}

#[test]
fn a_collective_on_a_team_that_a_member_has_destroyed_leaves_its_next_team_alone() {
    for words in [4, 32] {
        everywhere(3, 1, |node| {
            let pe = node.context().within(None);
            let (mine, all) = (pe.alloc::<usize>(words)?, pe.alloc::<usize>(2 * words)?);
            pe.write(&mine, &vec![pe.pe(); words])?;
            let even = pe.split_strided(&pe.team_world(), 0, 2, 2)?;
            let old = pe.split_strided(&pe.team_world(), 0, 1, 2)?;
            if let Some(even) = even {
                drop(old);
                let new = pe.split_strided(&even, 0, 1, 2)?.unwrap();
                // PE 1's block reaches PE 0 after PE 2's, and before PE 0 reads that.
                idle_until(node, if pe.pe() == 0 { 2 } else { 0 })?;
                pe.fcollect(&new, &all, &mine)?;
                let mut found = vec![9; 2 * words];
                pe.read(&mut found, &all)?;
                assert_eq!(found, [vec![0; words], vec![2; words]].concat());
            } else {
                idle_until(node, 1)?;
                let gathered = pe.fcollect(&old.unwrap(), &all, &mine);
                assert_eq!(gathered, Err(Error::TeamAbandoned { pe: 0 }));
            }
            pe.barrier_all()
        });
    }
}

#[test]
fn a_member_sends_nothing_on_a_team_whose_place_another_member_has_reused() {
    everywhere(2, 1, |node| {
        let (pe, world) = (node.context().within(None), node.context().team_world());
        let split = |size| pe.split_strided(&world, 0, 1, size);
        let mut teams: Vec<_> = std::iter::from_fn(|| split(2).ok().flatten()).collect();
        let old = teams.pop().filter(|_| pe.pe() == 1);
        let new = split(1)?;
        pe.quiet()?;
        node.take_traffic();
        old.inspect(|old| assert_eq!(pe.sync(old), Err(Error::TeamAbandoned { pe: 0 })));
        assert!(pe.pe() == 0 || node.take_traffic() == Default::default());
        new.map_or(Ok(()), |new| pe.sync(&new))?;
        pe.barrier_all()
    });
}

#[test]
fn a_destroyed_team_stops_counting_once_members_outside_the_next_split_have_destroyed_it_too() {
    everywhere(3, 1, |node| {
        let pe = node.context().within(None);
        let pair = pe.split_strided(&pe.team_world(), 0, 1, 2)?;
        let fill = |parent: &Team<'_>| -> Vec<_> {
            let split = || pe.split_strided(parent, 0, 1, parent.size()).ok().flatten();
            std::iter::from_fn(split).collect()
        };
        let mut teams = fill(&pe.team_world());
        let room = teams.len();
        teams.truncate(usize::from(pe.pe() == 2));
        pe.barrier_all()?;
        pair.iter().for_each(|pair| assert_eq!(fill(pair).len(), room - 1));
        pe.barrier_all()?;
        drop(teams);
        pe.barrier_all()?;
        pair.iter().for_each(|pair| assert_eq!(fill(pair).len(), room));
        pe.barrier_all()
    });
}

#[test]
fn callers_with_deadlines_get_a_lock_in_order_and_one_that_gave_up_delays_nobody() {
    let order = Mutex::new(Vec::new());
    everywhere(5, 2, |node| {
        let pe = node.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        idle_until(node, 5 + 2 * (pe.pe() as u32 * 3 % 5))?;
        // They arrive in the order 0, 2, 4, 1, 3.
        match pe.within(if pe.pe() == 4 { SECOND } else { 50 * SECOND }).lock(word.at(0)) {
            Ok(guard) => {
                idle_until(node, 20)?;
                order.lock().unwrap().push((pe.pe(), node.now()));
                guard.unlock()?;
            }
            refused => assert!(pe.pe() == 4 && is_timeout(&refused)),
        }
        pe.barrier_all()?;
        if pe.pe() == 0 {
            let order = std::mem::take(&mut *order.lock().unwrap());
            assert_eq!(order.iter().map(|turn| turn.0).collect::<Vec<_>>(), [0, 2, 1, 3]);
            assert!(order[2].1 - order[1].1 < 2 * SECOND, "{order:?}");
        }
        Ok(())
    });
}

#[test]
fn callers_that_keep_timing_out_still_exclude_each_other_and_all_get_through() {
    everywhere(4, 3, |node| {
        let pe = node.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        for _ in 0..3 {
            let guard = loop {
                match pe.within(SECOND / 2).lock(words.at(0)) {
                    Err(Error::Timeout { .. }) => continue,
                    locked => break locked?,
                }
            };
            let count = pe.g(words.at(1), 0)?;
            idle_until(node, node.now().as_secs() as u32 + 2)?;
            pe.p(words.at(1), count + 1, 0)?;
            guard.unlock()?;
        }
        pe.barrier_all()?;
        assert_eq!(pe.g(words.at(1), 0), Ok(12));
        pe.barrier_all()
    });
}

#[test]
fn a_waiter_that_dies_in_line_is_passed_over() {
    everywhere(4, 1, |node| {
        let pe = node.context();
        let word = pe.alloc_zeroed::<u64>(1)?;
        let home = home_of(node, word.at(0))?;
        let survivor = (home + 2) % 4;
        idle_until(node, 10)?;
        if pe.pe() == home {
            let guard = pe.lock(word.at(0))?;
            idle_until(node, 14)?;
            node.fail((home + 1) % 4);
            idle_until(node, 15)?;
            guard.unlock()?;
        } else if pe.pe() == (home + 1) % 4 {
            idle_until(node, 12)?;
            assert!(pe.lock(word.at(0)).is_err());
        } else if pe.pe() == survivor {
            idle_until(node, 16)?;
            pe.acknowledge_failure((home + 1) % 4)?;
            pe.lock(word.at(0))?.unlock()?;
        }
        Ok(())
    });
}

/// The PE whose copy of `word` is the lock. All PEs call it together.
fn home_of(node: &Node<'_>, word: farput_core::Var<'_, u64>) -> Result<usize> {
    let pe = node.context();
    pe.lock(word)?.unlock()?;
    pe.barrier_all()?;
    let home = (0..pe.size()).find(|&peer| pe.fetch(word, peer) != Ok(0)).unwrap();
    pe.barrier_all().and(pe.quiet()).map(|()| home)
}

#[test]
fn after_an_unlock_times_out_takers_get_an_error_until_its_writes_are_complete() {
    everywhere(4, 2, |node| {
        let pe = node.context();
        let words = pe.alloc_zeroed::<u64>(2)?;
        let home = home_of(node, words.at(0))?;
        let [holder, taker, slow] = [1, 2, 3].map(|step| (home + step) % 4);
        idle_until(node, 10)?;
        if pe.pe() == holder {
            let guard = pe.within(SECOND).lock(words.at(0))?;
            node.stall(slow, true);
            pe.p(words.at(1), 7, slow)?;
            assert!(is_timeout(&guard.unlock()));
            pe.wait_until(words.at(1), Compare::Eq, 1)?;
        } else if pe.pe() == taker {
            idle_until(node, 12)?;
            let refused = pe.within(None).lock(words.at(0)).map(drop);
            assert_eq!(refused, Err(Error::UnlockTimedOut { pe: holder }));
            node.stall(slow, false);
            let _guard = pe.lock(words.at(0))?;
            assert_eq!(pe.g(words.at(1), slow), Ok(7));
            pe.p(words.at(1), 1, holder)?;
        }
        Ok(())
    });
}
