//! The reverse-offload format, with the test in the place of the proxy.

mod hidden;

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use farput_backend_ro_mpi::format::{Datatype, Element, Kind, Operator, ReverseOffload};
use farput_core::queue::{Consumer, Encode, Format, Queues, Ring, Shape, Word};
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, Peers, Result, Signal, SignalOp, Start,
    StaticAllocator, Width,
};

type Rings<'a> = Queues<&'a StaticAllocator<'a>, ReverseOffload<'static>>;

/// Where a device has the heap and the reply slots, and the heap's offset.
const HEAP: u64 = 0x7f00_0000_0000;
const REPLIES: u64 = 0x5000;
const OFFSET: u64 = 1 << 35;

fn with_ring(test: impl FnOnce(&Rings<'_>)) {
    let mut memory = vec![0; 4096];
    let allocator = StaticAllocator::new(&mut memory);
    test(&Queues::new(&allocator, Shape::new(1, 8)).unwrap());
}

fn bytes(words: &[Word]) -> Vec<u8> {
    words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
}

fn reply(consumer: &mut Consumer<'_, ReverseOffload<'_>>, to: Command, outcome: Result<u64>) {
    let (format, ring) = consumer.format();
    format.reply(ring, to.reply.unwrap(), outcome);
}

/// Writes an element as another producer would: by offsets, over stale bytes.
fn write_raw(ring: &Ring<'_>, index: u64, ints: &[(usize, i32)], longs: &[(usize, u64)]) {
    let mut raw = [0xa5; 192];
    raw[0] = 1;
    ints.iter().for_each(|&(at, int)| raw[at..at + 4].copy_from_slice(&int.to_le_bytes()));
    longs.iter().for_each(|&(at, long)| raw[at..at + 8].copy_from_slice(&long.to_le_bytes()));
    for (word, chunk) in ring.unit::<24>(index).iter().zip(raw.as_chunks().0) {
        word.store(u64::from_ne_bytes(*chunk), Relaxed);
    }
}

#[test]
fn offsets_and_codes_are_rocshmems() {
    macro_rules! offsets {
        ($($field:ident),*) => { [$(64 + offset_of!(Element, $field)),*] };
    }
    assert_eq!(
        offsets!(kind, pe, src, dst, window, log_stride, pe_count),
        [64, 68, 72, 80, 88, 92, 96]
    );
    assert_eq!(offsets!(p_sync, op, datatype, root, status), [104, 112, 116, 120, 128]);
    assert_eq!(offsets!(communicator, size, compare), [136, 144, 152]);
    assert_eq!(8 * ReverseOffload::UNIT_WORDS, 192);
    use Kind::*;
    let moving = [Put, P, Get, PutNbi, GetNbi, AmoFop, AmoFcas, Fence, Quiet, Finalize];
    let collectives = [TeamReduce, Sync, Barrier, TeamBroadcast, Alltoall, Fcollect];
    assert!(moving.into_iter().chain(collectives).map(|kind| kind as i32).eq(0..16));
    use Operator::*;
    assert!([Sum, Max, Min, Prod, And, Or, Xor, Replace].map(|op| op as i32).into_iter().eq(0..8));
    use Datatype::*;
    let types =
        [Float, Char, SignedChar, UnsignedChar, Double, Int, Long, UnsignedLong, LongLong, Short];
    assert!(types.into_iter().chain([LongDouble]).map(|datatype| datatype as i32).eq(0..11));
}

#[test]
fn a_pushed_command_has_these_bytes_and_only_its_flag_is_cleared() {
    with_ring(|rings| {
        let atomic = Atomic::new(AtomicOp::CompareSwap, Width::Bits32, 0x11).expecting(0x22);
        let action = Action::Atomic { pe: 3, offset: 0x40, atomic, result: Some(0x1200) };
        rings.producer(0).unwrap().push(&action.into()).unwrap();
        let mut expected = [0; 192];
        for (at, byte) in
            [(0, 1), (64, 6), (68, 3), (73, 0x12), (80, 0x40), (116, 5), (144, 0x11), (152, 0x22)]
        {
            expected[at] = byte;
        }
        let unit = rings.ring(0).unwrap().unit::<24>(0);
        assert_eq!((bytes(unit), unit.as_ptr().addr() % 64), (expected.to_vec(), 0));
        assert_eq!(
            rings.consumer(0, ReverseOffload::new()).unwrap().pop(),
            Ok(Some(action.into()))
        );
        expected[0] = 0;
        assert_eq!(bytes(unit), expected);
    });
}

#[test]
fn another_producers_elements_are_read_over_stale_fields_and_set_one_status_byte_each() {
    with_ring(|rings| {
        let (ring, format) =
            (rings.ring(0).unwrap(), ReverseOffload::for_device(HEAP, OFFSET, REPLIES));
        let mut consumer = rings.consumer(0, format).unwrap();
        let (pe, offset, remote, len) = (2, OFFSET + 16, HEAP + 16, 4);
        let put = Action::Put { pe, offset, source: 0x99, len: 4, signal: None };
        let get = Action::Get { pe, offset, destination: 0x99, len: 4 };
        let atomic = |op| Action::Atomic {
            pe,
            offset,
            atomic: Atomic::new(op, Width::Bits64, 4).expecting(if op == AtomicOp::Swap {
                0
            } else {
                5
            }),
            result: None,
        };
        let result = REPLIES + 64;
        let cases = [
            (0, 0x99, remote, put),
            (1, 0xffff_ffff_0000_0007, remote, Action::Store { pe, offset, value: 7, len }),
            (2, remote, 0x99, get),
            (2, remote, result, Action::Load { pe, offset, len }),
            (3, 0x99, remote, put),
            (4, remote, 0x99, get),
            (5, result, remote, atomic(AtomicOp::Swap)),
            (6, result, remote, atomic(AtomicOp::CompareSwap)),
            (7, 1, 1, Action::Quiet(Peers::All)),
            (8, 1, 1, Action::Quiet(Peers::All)),
            (9, 1, 1, Action::Quiet(Peers::All)),
        ];
        let mut expected = vec![0; 72];
        for (index, (kind, src, dst, action)) in (0..).zip(cases) {
            let longs = [(72, src), (80, dst), (128, REPLIES + index), (144, 4), (152, 5)];
            write_raw(&ring, index, &[(64, kind), (68, 2), (112, 7), (116, 8)], &longs);
            let command = consumer.pop().unwrap().unwrap();
            assert_eq!((command.action, command.reply.is_none()), (action, matches!(kind, 3 | 4)));
            if command.reply.is_some() {
                reply(&mut consumer, command, Ok(index));
                expected[index as usize] = 1;
                expected[64] =
                    if [src, dst].contains(&result) { index as u8 } else { expected[64] };
            }
            assert_eq!(bytes(&ring.replies[..9]), expected);
        }
    });
}

#[test]
fn bad_elements_are_refused() {
    let refusal = |element: Element| {
        let mut error = None;
        with_ring(|rings| {
            element.push(&mut rings.producer(0).unwrap());
            error = rings.consumer(0, ReverseOffload::new()).unwrap().pop().err();
        });
        error.unwrap()
    };
    assert_eq!(
        refusal(Element { kind: 16, ..Element::default() }),
        Error::BadOpcode { opcode: 16 }
    );
    let stray = Element { status: 8, ..Element::new(Kind::Quiet) };
    assert_eq!(refusal(stray), Error::BadBuffer { address: 8, len: 1 });
    let (max, short) = (Operator::Max as i32, Datatype::Short as i32);
    for element in [
        Element { op: max, ..Element::new(Kind::AmoFop) },
        Element { datatype: short, ..Element::new(Kind::AmoFop) },
        Element::new(Kind::Barrier),
    ] {
        assert!(matches!(refusal(element), Error::Unsupported { .. }), "{element:?}");
    }
}

#[test]
fn a_signal_follows_its_put_behind_a_fence_and_an_error_names_its_pe() {
    with_ring(|rings| {
        let (ring, mut producer) = (rings.ring(0).unwrap(), rings.producer(0).unwrap());
        let mut consumer = rings.consumer(0, ReverseOffload::new()).unwrap();
        let put = |signal| Action::Put { pe: 5, offset: 64, source: 0x99, len: 3, signal };
        let signal = Signal { offset: 8, op: SignalOp::Add, value: 2 };
        let token = ReverseOffload::expect(&ring, 3);
        producer.push(&Command::new(put(Some(signal)), Some(token))).unwrap();
        let commands = [(); 3].map(|()| consumer.pop().unwrap().unwrap());
        let atomic = Atomic::new(AtomicOp::Add, Width::Bits64, 2);
        let update = Action::Atomic { pe: 5, offset: 8, atomic, result: None };
        assert_eq!(commands.map(|c| c.action), [put(None), Action::Fence(Peers::All), update]);
        assert_eq!(ReverseOffload::answer(&ring, token), None);
        reply(&mut consumer, commands[0], Err(Error::PeerFailed { pe: 5 }));
        assert_eq!(ReverseOffload::answer(&ring, token), Some(Err(Error::PeerFailed { pe: 5 })));
    });
}

#[test]
fn many_producers_tear_and_lose_nothing() {
    const EACH: u64 = 3000;
    let store = |pe: usize, nth: u64| Action::Store { pe, offset: nth, value: !nth, len: 8 };
    with_ring(|rings| {
        let mut consumer = rings.consumer(0, ReverseOffload::new()).unwrap();
        let mut seen = Vec::new();
        std::thread::scope(|scope| {
            for pe in 0..4 {
                let mut producer = rings.producer(0).unwrap();
                scope.spawn(move || {
                    for nth in 0..EACH / 4 {
                        while producer.push(&store(pe, nth).into()).unwrap() == Start::Busy {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            while seen.len() < EACH as usize {
                consumer
                    .pop()
                    .unwrap()
                    .map_or_else(std::thread::yield_now, |c| seen.push(c.action));
            }
        });
        for pe in 0..4 {
            let own =
                seen.iter().filter(|a| matches!(a, Action::Store { pe: to, .. } if *to == pe));
            assert!(own.copied().eq((0..EACH / 4).map(|nth| store(pe, nth))));
        }
    });
}
