//! A bad command stops its ring with a record, and touches no memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_core::queue::native::{self, OFFSET_SHIFT, OPCODE_SHIFT, PE_SHIFT};
use farput_core::queue::status;
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, Peers, Proxy, Signal, SignalOp, Step, Width,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::rig::*;
use crate::seeded;

const END: u64 = HEAP + HEAP_BYTES;
const TARGETS: [usize; 3] = [OWN, MAPPED, FAR];

/// Writes a cell as a kernel would, whatever it holds.
fn push_cell(rig: &mut Rig<'_>, [opcode, pe, offset, value]: [u64; 4]) {
    let index = rig.producer.reserve(1).unwrap();
    let ([head, tail], lap) = (rig.ring.unit::<2>(index), rig.ring.lap(index));
    let fields = offset << OFFSET_SHIFT | (pe & 0xffff) << PE_SHIFT | (opcode & 63) << OPCODE_SHIFT;
    head.store(fields | (value & 1) << 1 | lap, Release);
    tail.store(value & !1 | lap, Release);
}

/// The fault record as a kernel reads it.
fn record(rig: &Rig<'_>) -> Option<(u64, Error)> {
    let status = rig.ring.status;
    let (code, details) = (status.fault.load(Acquire), &status.fault_details);
    let error = status::decode(code, details.each_ref().map(|detail| detail.load(Relaxed)));
    (code != status::OK).then(|| (status.fault_index.load(Relaxed), error))
}

#[track_caller]
fn assert_faults_in(setup: Setup, error: Error, write: impl FnOnce(&mut Rig<'_>)) {
    setup.run(|rig| {
        // Gives a wrongly executed get or put something to copy.
        for pe in TARGETS {
            (0..HEAP_BYTES / 8).step_by(73).for_each(|nth| rig.push(store(pe, nth, !nth)));
        }
        rig.push(Action::Get { pe: OWN, offset: HEAP, destination: BUFFER + 1, len: 4095 });
        rig.settle().unwrap();
        let (before, index) = (rig.snapshot(), rig.ring.descriptor.write_index());
        rig.network.traffic().started.clear();
        write(rig);
        rig.push(store(MAPPED, 1, 1));
        assert_eq!(rig.settle(), Err(error));
        assert_eq!(rig.proxy.step(), Err(error), "a fault is final");
        assert_eq!(record(rig), Some((index, error)));
        assert!(rig.completed().1, "the alarm is raised");
        assert!(rig.snapshot() == before, "memory changed before {error:?}");
        assert_eq!(rig.network.traffic().started, []);
    });
}

#[track_caller]
fn assert_faults(action: Action, error: Error) {
    assert_faults_in(Setup::default(), error, |rig| rig.push(action));
    if !matches!(action, Action::Store { .. }) {
        assert_faults_in(Setup::default(), error, |rig| _ = rig.ask(0, action));
    }
}

fn swap(pe: usize, offset: u64, width: Width, result: Option<u64>) -> Action {
    Action::Atomic { pe, offset, atomic: Atomic::new(AtomicOp::Swap, width, 0x5555), result }
}

fn transfers(pe: usize, offset: u64, local: u64, len: u64) -> [Action; 2] {
    [
        Action::Put { pe, offset, source: local, len, signal: None },
        Action::Get { pe, offset, destination: local, len },
    ]
}

/// Each kind of command that needs an aligned word at `offset`.
fn word_commands(pe: usize, offset: u64) -> [Action; 6] {
    let signalled = |op| {
        let signal = Some(Signal { offset, op, value: 0x5555 });
        Action::Put { pe, offset: at(1), source: BUFFER, len: 64, signal }
    };
    [
        Action::Store { pe, offset, value: 0x5555, len: 8 },
        Action::Load { pe, offset, len: 8 },
        swap(pe, offset, Width::Bits64, None),
        swap(pe, offset, Width::Bits64, Some(BUFFER)),
        signalled(SignalOp::Set),
        signalled(SignalOp::Add),
    ]
}

#[test]
fn a_bad_opcode() {
    for opcode in [0, native::OP_MORE].into_iter().chain(48..64) {
        let error = Error::BadOpcode { opcode: opcode as u32 };
        assert_faults_in(Setup::default(), error, |rig| push_cell(rig, [opcode, 0, HEAP, 1]));
    }
}

#[test]
fn a_command_that_lacks_its_later_cells() {
    // The next command, an 8-byte store, is where the rest should be.
    let error = Error::BadOpcode { opcode: native::OP_STORE as u32 + 3 };
    for opcode in (native::OP_PUT..=native::OP_PUT_SIGNAL_ADD).chain([native::OP_LONG_ATOMIC]) {
        assert_faults_in(Setup::default(), error, |rig| push_cell(rig, [opcode, 0, HEAP, BUFFER]));
    }
}

#[test]
fn a_bad_pe() {
    for pe in [PES, 65_535] {
        let ordering = [Action::Fence(Peers::One(pe)), Action::Quiet(Peers::One(pe))];
        let copies = [0, 8].into_iter().flat_map(|len| transfers(pe, HEAP, BUFFER, len));
        for action in word_commands(pe, HEAP).into_iter().chain(copies).chain(ordering) {
            assert_faults(action, Error::BadPe { pe, size: PES });
        }
    }
}

#[test]
fn a_bad_offset() {
    // The first two are the library's own symmetric memory.
    for offset in [0, 512, HEAP - 8, END, 2 * HEAP, (1 << 40) - 8] {
        for pe in TARGETS {
            for action in
                word_commands(pe, offset).into_iter().chain(transfers(pe, offset, BUFFER, 8))
            {
                assert_faults(action, Error::NotSymmetric { pe, offset, len: 8 });
            }
        }
    }
}

#[test]
fn a_bad_length() {
    for pe in TARGETS {
        for (offset, len) in [(HEAP + 1, HEAP_BYTES), (END - 8, 9), (END, 1), (END + 1, 0)] {
            for action in transfers(pe, offset, BUFFER, len) {
                assert_faults(action, Error::NotSymmetric { pe, offset, len });
            }
        }
        for len in [BUFFER_BYTES + 1, 1 << 32, 1 << 63, HEAP.wrapping_neg(), u64::MAX] {
            for action in transfers(pe, HEAP, BUFFER, len) {
                assert_faults(action, Error::BadBuffer { address: BUFFER, len });
            }
        }
    }
}

#[test]
fn a_bad_alignment() {
    for pe in TARGETS {
        for action in word_commands(pe, HEAP + 4) {
            assert_faults(action, Error::Misaligned { offset: HEAP + 4, align: 8 });
        }
        let misaligned = |offset, align| Error::Misaligned { offset, align };
        for (offset, len) in [(HEAP + 1, 2), (HEAP + 2, 4)] {
            assert_faults(Action::Store { pe, offset, value: 1, len }, misaligned(offset, len));
            assert_faults(Action::Load { pe, offset, len }, misaligned(offset, len));
        }
        assert_faults(swap(pe, HEAP + 2, Width::Bits32, None), misaligned(HEAP + 2, 4));
        assert_faults(swap(pe, HEAP, Width::Bits64, Some(BUFFER + 4)), misaligned(BUFFER + 4, 8));
    }
}

#[test]
fn a_result_that_is_aligned_only_for_the_device() {
    let setup = Setup { buffer_skew: 4, ..Setup::default() };
    assert_faults_in(setup, Error::Misaligned { offset: BUFFER, align: 8 }, |rig| {
        rig.push(swap(OWN, HEAP, Width::Bits64, Some(BUFFER)));
    });
}

#[test]
fn a_bad_buffer() {
    for pe in TARGETS {
        for address in [0, BUFFER - 8, BUFFER + BUFFER_BYTES, u64::MAX - 7] {
            let fetch = swap(pe, HEAP, Width::Bits64, Some(address));
            for action in transfers(pe, HEAP, address, 8).into_iter().chain([fetch]) {
                assert_faults(action, Error::BadBuffer { address, len: 8 });
            }
        }
    }
}

#[test]
fn a_reply_slot_that_does_not_exist() {
    let token = 1 << native::GENERATION_SHIFT | 64;
    assert_faults_in(Setup::default(), Error::BadBuffer { address: token, len: 16 }, |rig| {
        rig.producer.push(&Command::new(add(OWN, 0, 1), Some(token))).unwrap();
    });
}

#[test]
fn commands_at_the_very_limits_are_good() {
    Setup::default().run(|rig| {
        for pe in [OWN, MAPPED, PES - 1] {
            let whole = transfers(pe, HEAP, BUFFER, HEAP_BYTES);
            let empty = transfers(pe, END, 0, 0);
            whole
                .into_iter()
                .chain(empty)
                .chain(word_commands(pe, END - 8))
                .for_each(|a| rig.push(a));
            assert_eq!(rig.settle(), Ok(Step::Idle));
            assert_eq!(rig.word(pe, HEAP_BYTES / 8 - 1), 2 * 0x5555);
        }
        assert_eq!(record(rig), None);
    });
}

#[test]
fn good_stores_before_a_bad_one_are_done() {
    Setup::default().run(|rig| {
        (0..100).for_each(|nth| rig.push(store(MAPPED, nth, 1)));
        rig.push(store(MAPPED, HEAP_BYTES / 8, 1));
        rig.push(store(MAPPED, 100, 1));
        assert!(rig.proxy.step().is_err());
        assert_eq!(record(rig).unwrap().0, Setup::default().first_index + 100);
        assert!((0..=100).all(|nth| rig.word(MAPPED, nth) == u64::from(nth < 100)));
    });
}

#[test]
fn a_stop_is_announced_only_when_the_buffers_are_free() {
    for halted in [false, true] {
        Setup::default().run(|rig| {
            rig.push(transfers(FAR, HEAP, BUFFER, 64)[1]);
            rig.proxy.step().unwrap();
            rig.network.traffic().clings = true;
            if halted {
                rig.ring.status.halt.store(1, Release);
            } else {
                push_cell(rig, [0; 4]);
            }
            (0..3).for_each(|_| assert_eq!(rig.proxy.step(), Ok(Step::Waiting)));
            assert_eq!(record(rig), None);
            rig.network.traffic().clings = false;
            let error = if halted { Error::Stopped } else { Error::BadOpcode { opcode: 0 } };
            assert_eq!(rig.proxy.step(), Err(error));
            assert_eq!(record(rig).unwrap().1, error);
            assert!(!rig.network.deliver(0));
        });
    }
}

/// Cells whose fields are mostly near a limit, since pure noise fails the first check.
fn any_cells() -> impl Strategy<Value = Vec<[u64; 4]>> {
    let near = |first: u64, len: u64| {
        let words = (0..len / 8).prop_map(move |nth| first + 8 * nth);
        let edges = prop_oneof![first - 9..first + 9, first + len - 9..first + len + 9];
        prop_oneof![12 => words, 3 => edges, 1 => any::<u64>()]
    };
    let pe = prop_oneof![20 => 0..4_u64, 1 => any::<u64>()];
    let token = prop_oneof![10 => Just(0), 10 => 65_536..65_602_u64, 1 => any::<u64>()];
    let len = prop_oneof![10 => 0..64_u64, 2 => 0..5000_u64, 1 => any::<u64>()];
    let place = (near(HEAP, HEAP_BYTES), near(HEAP, HEAP_BYTES), near(BUFFER, BUFFER_BYTES));
    let command = (0..50_u64, pe, place, token, len, any::<[u64; 4]>(), 0..40).prop_map(
        |(opcode, pe, (offset, signal, local), token, len, noise, luck)| {
            let cells = [
                [opcode, pe, offset, local],
                [native::OP_MORE, pe, token, len],
                [native::OP_MORE, 0, signal, local],
            ];
            match opcode {
                _ if luck == 0 => vec![noise],
                native::OP_LOAD..native::OP_PUT => vec![[opcode, pe, offset, token]],
                native::OP_PUT | native::OP_GET => cells[..2].to_vec(),
                native::OP_PUT_SIGNAL_SET | native::OP_PUT_SIGNAL_ADD => cells.to_vec(),
                native::OP_FENCE | native::OP_QUIET => vec![[opcode, pe, token, len % 2]],
                native::OP_LONG_ATOMIC.. => cells[..2 + usize::from(pe == 1)].to_vec(),
                _ => cells[..1].to_vec(),
            }
        },
    );
    vec(command, 1..20).prop_map(|commands| commands.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

    #[test]
    fn garbage_never_panics_or_writes_outside_heaps_and_buffers(cells in any_cells()) {
        Setup::default().run(|rig| {
            rig.buffer().fill(u64::MAX);
            let before = rig.snapshot();
            cells.into_iter().for_each(|cell| push_cell(rig, cell));
            assert_eq!(rig.settle().err(), record(rig).map(|(_, error)| error));
            let mut after = rig.snapshot();
            rig.writable().for_each(|range| after[range.clone()].copy_from_slice(&before[range]));
            assert!(after == before);
        });
    }
}
