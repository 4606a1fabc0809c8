//! Sets, findings and sums, on accounts that are made up.

use farput_core::{Awaited, NumberKind};

use crate::recorder::{other_wait, show_number};
use crate::wait::Account;
use crate::{FindingKind, Pes, State, Status, Team, Wait, Waiter};

fn waiting(wait: Wait) -> Account {
    Account { waits: vec![wait], ..Account::of_absent(State::Waiting, None) }
}

fn in_barrier(members: impl IntoIterator<Item = usize>, id: u64) -> Account {
    let team = Team { kind: "split".into(), members: members.into_iter().collect(), id, key: None };
    waiting(Wait { team: Some(team), ..Wait::new(Waiter::Thread, "barrier") })
}

fn in_quiet(pe: usize) -> Account {
    waiting(other_wait(Waiter::Thread, Some("quiet"), Awaited::Completion { pe }))
}

fn findings(accounts: Vec<Account>) -> Vec<(FindingKind, String)> {
    let findings = Status::new("test".into(), accounts).findings.into_iter();
    findings.map(|finding| (finding.kind, finding.pes.to_string())).collect()
}

#[test]
fn every_set_keeps_its_members_and_a_team_is_one_run() {
    for bits in 0..1 << 10 {
        let members: Vec<usize> = (0..10).filter(|pe| bits >> pe & 1 == 1).collect();
        let pes: Pes = members.iter().rev().copied().collect();
        assert_eq!((pes.iter().collect::<Vec<_>>(), pes.len()), (members.clone(), members.len()));
    }
    let shown = |pes: &[usize]| Pes::from_iter(pes.iter().copied()).to_string();
    assert_eq!(shown(&[0, 1, 2, 5, 7, 8]), "0-2, 5, 7-8");
    assert_eq!(shown(&[1, 3, 5, 7, 9, 20]), "1, 3 ... 9, 20");
    let odd: Pes = (1..65536).step_by(2).collect();
    assert!(postcard::to_allocvec(&odd).unwrap().len() < 8);
    assert_eq!(serde_json::to_string(&Pes::from_iter([4, 2])).unwrap(), "[2,4]");
}

#[test]
fn numbers_are_shown_as_their_types() {
    assert_eq!(show_number(0xfffe, 2, NumberKind::Signed), "-2");
    assert_eq!(show_number(0xfffe, 2, NumberKind::Unsigned), "65534");
    assert_eq!(show_number(1.5_f32.to_bits().into(), 4, NumberKind::Float), "1.5");
    assert_eq!(show_number(2_f64.to_bits(), 8, NumberKind::Float), "2.0");
}

#[test]
fn a_cycle_leaves_out_those_who_only_wait_for_it() {
    let found = findings(vec![in_quiet(1), in_quiet(2), in_quiet(3), in_quiet(1)]);
    assert_eq!(found, [(FindingKind::Cycle, "1-3".into())]);
}

#[test]
fn two_teams_with_the_same_members_are_told_apart() {
    let found = findings(vec![in_barrier(0..3, 1), in_barrier(0..3, 2), in_barrier(0..3, 1)]);
    assert_eq!(found, [(FindingKind::Cycle, "0-2".into())]);
    assert_eq!(findings(vec![in_barrier(0..2, 1), in_barrier(0..2, 1)]), []);
}

#[test]
fn a_chain_of_waits_is_followed_to_its_end() {
    let running = || Account::of_absent(State::Running, None);
    let accounts = vec![in_barrier(0..2, 1), in_quiet(3), running(), running(), in_quiet(4)];
    assert_eq!(findings(accounts), [(FindingKind::Awaited, "3".into())]);
    assert_eq!(findings(vec![running(), running()]), []);
}

#[test]
fn the_largest_job_is_two_rows() {
    let all: Pes = (0..65536).collect();
    let team = Team { kind: "world".into(), members: all, id: 0, key: None };
    let arrived = waiting(Wait { team: Some(team), ..Wait::new(Waiter::Thread, "barrier") });
    let mut accounts = vec![arrived; 65536];
    accounts[40000] = Account::of_absent(State::Stopped, Some(77));
    assert_eq!(
        Status::new("tcp".into(), accounts).to_string(),
        "A job of 65536 PEs, over tcp\n\n\
         PEs                     For  Doing\n\
         0-39999, 40001-65535  0.0 s  barrier of the world team: PE 40000 has not arrived\n\
         40000                        stopped by a signal or a debugger\n\n\
         All other PEs wait for PE 40000, which is stopped by a signal or a debugger.\n\
         PE 40000 is process 77."
    );
}
