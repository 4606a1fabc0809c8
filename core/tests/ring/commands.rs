//! What the native format carries, and what it refuses.

use std::sync::atomic::Ordering::Relaxed;

use farput_core::queue::{Format, Native, Word};
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, MAX_PES, OFFSET_BITS, Peers, Signal, SignalOp, Start,
    Width,
};
use proptest::prelude::*;
use proptest::{option, sample::select};

use crate::{seeded, with_ring};

/// A number of at most `bits` bits, often at an edge.
fn field(bits: u32) -> impl Strategy<Value = u64> {
    let most = u64::MAX >> (64 - bits);
    prop_oneof![Just(0), Just(1), Just(most), Just(most - 1), 0..=most]
}

fn any_action() -> impl Strategy<Value = Action> {
    let target = (field(16), field(OFFSET_BITS), field(64), field(64), select(&[1, 2, 4, 8][..]));
    let signal = (field(OFFSET_BITS), select(&[SignalOp::Set, SignalOp::Add][..]), field(64))
        .prop_map(|(offset, op, value)| Signal { offset, op, value });
    let atomic = (select(AtomicOp::ALL), select(&[Width::Bits32, Width::Bits64][..]));
    (0..7, target, option::of(signal), atomic, option::of(field(64))).prop_map(
        |(kind, (pe, offset, a, b, len), signal, (op, width), result)| {
            let pe = pe as usize;
            let peers = if a == 0 { Peers::All } else { Peers::One(pe) };
            let atomic = Atomic::new(op, width, a).expecting(b);
            match kind {
                0 => Action::Store { pe, offset, value: a, len },
                1 => Action::Load { pe, offset, len },
                2 => Action::Put { pe, offset, source: a, len: b, signal },
                3 => Action::Get { pe, offset, destination: a, len: b },
                4 => Action::Atomic { pe, offset, atomic, result },
                5 => Action::Fence(peers),
                _ => Action::Quiet(peers),
            }
        },
    )
}

/// Any command that a native ring of 64 reply slots carries.
pub fn any_command() -> impl Strategy<Value = Command> {
    let token = (field(24), field(6)).prop_map(|(generation, slot)| generation.max(1) << 16 | slot);
    (any_action(), option::of(token)).prop_map(|(action, reply)| {
        Command::new(action, reply.filter(|_| !matches!(action, Action::Store { .. })))
    })
}

fn round_trip(command: &Command, first_index: u64) -> Result<Option<Command>, Error> {
    with_ring(4, first_index, |queues| {
        let mut consumer = queues.consumer(0, Native)?;
        let pushed = queues.producer(0)?.push(command);
        let reserved = queues.ring(0)?.descriptor.write_index() != first_index;
        assert_eq!(reserved, pushed == Ok(Start::Started), "a refusal takes no space");
        pushed?;
        let popped = consumer.pop();
        assert_eq!(consumer.pop(), Ok(None));
        popped
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    #[test]
    fn every_command_round_trips_from_every_cell(command in any_command(), first in 0..8_u64) {
        prop_assert_eq!(round_trip(&command, first), Ok(Some(command)));
    }

    #[test]
    fn the_shortcut_takes_just_the_stores_to_its_window(
        (pe, window, word, value) in (field(16), field(5), field(32), field(64)),
        lap in 0..2_u64,
    ) {
        let (start, pe) = (window << 35, pe as usize);
        let store = Action::Store { pe, offset: start + 8 * word, value, len: 8 };
        let cell = with_ring(4, 4 * (1 - lap), |queues| {
            assert_eq!(queues.producer(0).unwrap().push(&store.into()), Ok(Start::Started));
            queues.ring(0).unwrap().unit::<2>(0).each_ref().map(|word| word.load(Relaxed))
        });
        let peek = |cell: [u64; 2]| {
            let unit = cell.map(Word::new);
            let long_way = Native.peek_store(&unit, lap).filter(|store| {
                store.pe == pe && store.offset >> 35 == window && store.offset % 8 == 0
            });
            let taken = Native.peek_word(&unit, lap, pe, start).filter(|&(word, _)| word < 1 << 32);
            assert_eq!(taken, long_way.map(|store| ((store.offset - start) / 8, store.value)));
            taken
        };
        prop_assert_eq!(peek(cell), Some((word, value)));
        for bit in 0..128 {
            let mut flipped = cell;
            flipped[bit / 64] ^= 1 << (bit % 64);
            peek(flipped);
        }
    }
}

#[test]
fn all_zero_commands_are_not_mistaken_for_empty_cells_on_either_lap() {
    let (pe, offset) = (0, 0);
    let signal = Some(Signal { offset, op: SignalOp::Set, value: 0 });
    let atomic = Atomic::new(AtomicOp::Fetch, Width::Bits32, 0);
    for action in [
        Action::Store { pe, offset, value: 0, len: 1 },
        Action::Load { pe, offset, len: 1 },
        Action::Put { pe, offset, source: 0, len: 0, signal },
        Action::Get { pe, offset, destination: 0, len: 0 },
        Action::Atomic { pe, offset, atomic, result: None },
        Action::Atomic { pe, offset, atomic, result: Some(0) },
        Action::Fence(Peers::All),
        Action::Quiet(Peers::One(pe)),
    ] {
        for first in 0..8 {
            assert_eq!(round_trip(&action.into(), first), Ok(Some(action.into())));
        }
    }
}

#[test]
fn a_pe_too_wide_is_refused() {
    for pe in [MAX_PES, usize::MAX] {
        for action in [
            Action::Store { pe, offset: 0, value: 0, len: 8 },
            Action::Get { pe, offset: 0, destination: 0, len: 8 },
            Action::Quiet(Peers::One(pe)),
        ] {
            assert_eq!(round_trip(&action.into(), 0), Err(Error::BadPe { pe, size: MAX_PES }));
        }
    }
}

#[test]
fn other_fields_that_do_not_fit_are_refused() {
    let (pe, wide) = (0, 1 << OFFSET_BITS);
    let put = |offset, signal| Action::Put { pe, offset, source: 0, len: 0, signal };
    let store = |offset, len| Action::Store { pe, offset, value: 0, len };
    let load = |len| Action::Load { pe, offset: 0, len };
    for (action, reply, cause) in [
        (store(wide, 8), None, "40 bits"),
        (put(u64::MAX, None), None, "40 bits"),
        (put(0, Some(Signal { offset: wide, op: SignalOp::Add, value: 0 })), None, "40 bits"),
        (put(0, None), Some(wide), "40 bits"),
        (Action::Fence(Peers::All), Some(wide), "40 bits"),
        (Action::Quiet(Peers::All), Some(0), "cannot be 0"),
        (store(0, 0), None, "1, 2, 4 or 8"),
        (store(0, 3), None, "1, 2, 4 or 8"),
        (load(16), None, "1, 2, 4 or 8"),
        (load(usize::MAX), None, "1, 2, 4 or 8"),
        (store(0, 8), Some(1 << 16), "no reply"),
    ] {
        let outcome = round_trip(&Command::new(action, reply), 0);
        let refused = matches!(outcome, Err(Error::Invalid { rule }) if rule.contains(cause));
        assert!(refused, "{action:?} with {reply:?} gave {outcome:?}");
    }
}
