//! Order and completion over a network that is busy, slow, reorders and loses peers.

use farput_core::{Action, Capabilities, Error, Peers, Proxy, Signal, SignalOp, Step, Transfer};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::rig::*;
use crate::seeded;

/// A command of a random program. The `nth` has words `4 * nth..` of its PE's heap to itself, and
/// is done when they hold 1: so memory shows what has arrived, and whether anything came twice.
#[derive(Clone, Copy, Debug)]
enum Deed {
    Store(usize),
    Add(usize),
    FetchAdd(usize),
    /// Three words, and a signal in the fourth.
    Put(usize, SignalOp),
    Fence(Peers),
    Quiet(Peers),
}

impl Deed {
    /// Its PE, and how many words it writes.
    fn writes(self) -> Option<(usize, u64)> {
        match self {
            Self::Store(pe) | Self::Add(pe) | Self::FetchAdd(pe) => Some((pe, 1)),
            Self::Put(pe, _) => Some((pe, 4)),
            Self::Fence(_) | Self::Quiet(_) => None,
        }
    }

    /// Returns the token of its reply, if it has one.
    fn issue(self, rig: &mut Rig<'_>, nth: usize) -> Option<u64> {
        let word = 4 * nth as u64;
        match self {
            Self::Store(pe) => rig.push(store(pe, word, 1)),
            Self::Add(pe) => rig.push(add(pe, word, 1)),
            Self::Put(pe, op) => {
                let signal = Some(Signal { offset: at(word + 3), op, value: 1 });
                rig.push(Action::Put { pe, offset: at(word), source: BUFFER, len: 24, signal });
            }
            Self::Fence(peers) => rig.push(Action::Fence(peers)),
            Self::FetchAdd(pe) => return Some(rig.ask(nth, add(pe, word, 1))),
            Self::Quiet(peers) => return Some(rig.ask(nth, Action::Quiet(peers))),
        }
        None
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Issue,
    Step,
    Deliver(usize),
    Busy(u64),
}

fn any_deed() -> impl Strategy<Value = Deed> {
    let pe = || prop_oneof![0..4_usize, Just(FAR)];
    let peers = || prop_oneof![Just(Peers::All), pe().prop_map(Peers::One)];
    prop_oneof![
        3 => pe().prop_map(Deed::Store),
        1 => pe().prop_map(Deed::Add),
        1 => pe().prop_map(Deed::FetchAdd),
        1 => pe().prop_map(|pe| Deed::Put(pe, SignalOp::Set)),
        1 => pe().prop_map(|pe| Deed::Put(pe, SignalOp::Add)),
        2 => peers().prop_map(Deed::Fence),
        1 => peers().prop_map(Deed::Quiet),
    ]
}

fn any_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => Just(Event::Issue),
        2 => Just(Event::Step),
        2 => any::<usize>().prop_map(Event::Deliver),
        1 => (0..16_u64).prop_map(Event::Busy),
    ]
}

/// Checks every promise against memory, and returns whether all is done and answered.
fn check_promises(rig: &Rig<'_>, issued: &[(Deed, Option<u64>, u64)]) -> bool {
    // Bit `pe` is set if a write to `pe` is missing so far, and if a fence has come since.
    let (mut missing, mut held, mut answered) = (0_u64, 0_u64, true);
    let mask = |peers| if let Peers::One(pe) = peers { 1 << pe } else { u64::MAX };
    for (nth, &(deed, token, end)) in issued.iter().enumerate() {
        let answer = token.and_then(|token| rig.answer(token));
        answered &= answer.is_some() == token.is_some();
        assert!(matches!(answer, None | Some(Ok(0))), "command {nth} got {answer:?}");
        if let Some((pe, len)) = deed.writes() {
            let words: Vec<u64> = (0..len).map(|i| rig.word(pe, 4 * nth as u64 + i)).collect();
            let done = !words.contains(&0);
            assert!(words.iter().all(|&word| word <= 1), "command {nth} was repeated");
            assert!(held >> pe & 1 == 0 || !words.contains(&1), "command {nth} passed a fence");
            assert!(done || words.last() == Some(&0), "the signal of {nth} passed its data");
            assert!(done || answer.is_none(), "command {nth} was answered early");
            missing |= u64::from(!done) << pe;
        }
        match deed {
            Deed::Fence(peers) => held |= missing & mask(peers),
            Deed::Quiet(peers) if answer.is_some() => {
                assert_eq!(missing & mask(peers), 0, "quiet {nth} ended early");
            }
            _ => {}
        }
        assert!(missing == 0 || rig.completed().0 < end, "command {nth} is called complete early");
    }
    missing == 0 && answered
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, ..seeded() })]

    #[test]
    fn fences_signals_and_quiets_hold_whatever_the_network_does(
        program in vec(any_deed(), 40),
        events in vec(any_event(), 150),
        (fences, backlog, max_transfer) in (any::<bool>(), 1..20_usize, 8..32_usize),
    ) {
        let mut capabilities = Capabilities::SHARED_MEMORY;
        (capabilities.fences, capabilities.max_transfer) = (fences, max_transfer / 8 * 8);
        Setup { capabilities, backlog, ..Setup::default() }.run(|rig| {
            rig.buffer().fill(1);
            let (mut program, mut issued) = (program.into_iter(), Vec::new());
            for event in events {
                match event {
                    Event::Issue => issued.extend(program.next().map(|deed| {
                        (deed, deed.issue(rig, issued.len()), rig.ring.descriptor.write_index())
                    })),
                    Event::Step => _ = rig.proxy.step().unwrap(),
                    Event::Deliver(choice) => _ = rig.network.deliver(choice),
                    Event::Busy(pes) => rig.network.traffic().busy = pes,
                }
                check_promises(rig, &issued);
            }
            rig.network.traffic().busy = 0;
            assert_eq!(rig.settle(), Ok(Step::Idle));
            assert!(check_promises(rig, &issued));
            for pe in [FAR, FARTHER] {
                let started = &rig.network.traffic().started;
                assert!(started.iter().filter(|op| op.pe == pe).is_sorted_by_key(|op| op.offset));
            }
        });
    }
}

#[test]
fn a_busy_peer_holds_up_nobody_else_until_the_backlog_is_full() {
    Setup { backlog: 8, ..Setup::default() }.run(|rig| {
        rig.network.traffic().busy = 1 << FAR;
        (0..6).for_each(|nth| rig.push(store(FAR, 0, nth)));
        rig.push(Action::Fence(Peers::All));
        let all = rig.ask(0, Action::Quiet(Peers::All));
        [MAPPED, FARTHER].into_iter().for_each(|pe| rig.push(store(pe, 0, 7)));
        let other = rig.ask(1, Action::Quiet(Peers::One(FARTHER)));
        assert_eq!(rig.settle(), Ok(Step::Waiting));
        assert_eq!([MAPPED, FAR, FARTHER].map(|pe| rig.word(pe, 0)), [7, 0, 7]);
        assert_eq!([all, other].map(|token| rig.answer(token)), [None, Some(Ok(0))]);

        [FAR, MAPPED].into_iter().for_each(|pe| rig.push(store(pe, 0, 8)));
        assert_eq!(rig.settle(), Ok(Step::Waiting));
        assert_eq!((rig.unread(), rig.word(MAPPED, 0)), (1, 7));

        rig.network.traffic().busy = 0;
        assert_eq!(rig.settle(), Ok(Step::Idle));
        assert_eq!((rig.answer(all), rig.word(MAPPED, 0)), (Some(Ok(0)), 8));
        let traffic = rig.network.traffic();
        let sent = traffic.started.iter().filter(|op| op.pe == FAR).map(|op| op.transfer);
        assert!(sent.eq([0, 1, 2, 3, 4, 5, 8].map(|value| Transfer::Store { value, len: 8 })));
    });
}

#[test]
fn every_peer_may_be_busy_at_once() {
    Setup::default().run(|rig| {
        rig.network.traffic().busy = u64::MAX;
        (0..2 * PES).for_each(|nth| rig.push(add(nth % PES, 0, 1)));
        assert_eq!(rig.settle(), Ok(Step::Waiting));
        rig.network.traffic().busy = 0;
        assert_eq!(rig.settle(), Ok(Step::Idle));
        assert!((0..PES).all(|pe| rig.word(pe, 0) == 2));
    });
}

#[test]
fn values_fetched_out_of_order_reach_their_own_replies() {
    Setup { backlog: 5, ..Setup::default() }.run(|rig| {
        let pe = |nth: u64| FAR + nth as usize % 7;
        (0..60).for_each(|nth| rig.push(store(pe(nth), nth, !nth)));
        rig.settle().unwrap();
        let load = |nth| Action::Load { pe: pe(nth), offset: at(nth), len: 1 << (nth % 4) };
        let tokens: Vec<u64> = (0..60).map(|nth| rig.ask(nth as usize, load(nth))).collect();
        for choice in 0..200 {
            rig.proxy.step().unwrap();
            rig.network.deliver(choice * choice + 3);
        }
        for (nth, token) in (0_u64..).zip(tokens) {
            assert_eq!(rig.answer(token), Some(Ok(!nth & u64::MAX >> (64 - (8 << (nth % 4))))));
        }
    });
}

#[test]
fn a_failed_peer_costs_only_the_commands_aimed_at_it() {
    for busy in [0, 1 << FAR] {
        Setup::default().run(|rig| {
            rig.network.traffic().busy = busy;
            rig.push(store(FAR, 0, 1));
            let fetch = rig.ask(0, add(FAR, 1, 1));
            let quiet = rig.ask(1, Action::Quiet(Peers::All));
            rig.proxy.step().unwrap();
            rig.network.traffic().failed = 1 << FAR;
            let late = rig.ask(2, Action::Load { pe: FAR, offset: HEAP, len: 8 });
            rig.push(store(FARTHER, 0, 1));
            assert_eq!(rig.settle(), Ok(Step::Idle));

            let failed = Some(Err(Error::PeerFailed { pe: FAR }));
            assert_eq!([fetch, late, quiet].map(|t| rig.answer(t)), [failed, failed, Some(Ok(0))]);
            let (losses, lost) = rig.losses();
            assert!(losses > 0 && lost == FAR as u64 && rig.completed().1);
            assert_eq!(rig.word(FARTHER, 0), 1);
            rig.push(store(FAR, 0, 1));
            assert_eq!((rig.settle(), rig.losses().0), (Ok(Step::Idle), losses + 1));
        });
    }
}
