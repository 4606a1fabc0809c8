//! The consumer's half of the protocol, step by step.

use std::sync::atomic::Ordering::Relaxed;

use farput_backend_nvshmem_compat::wire::{Amo, Code, Pair, Position, Remote, Request};
use farput_backend_nvshmem_compat::{Counters, Nvshmem, Version};
use farput_core::queue::{Consumer, Encode, Format, Queues, Ring, Shape};
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, Peers, Result, Signal, SignalOp, StaticAllocator,
    Width,
};

const HEAP: u64 = 0x10_000;

type Rings<'a> = Queues<&'a StaticAllocator<'a>, Nvshmem>;

fn with_rings(first_index: u64, test: impl FnOnce(&Rings<'_>)) {
    let mut memory = [0xa5; 8192];
    let allocator = StaticAllocator::new(&mut memory);
    let mut shape = Shape::new(1, 64);
    shape.first_index = first_index;
    test(&Queues::new(&allocator, shape).unwrap());
}

/// A kernel's end of a ring on its first lap, and the proxy's.
struct Ends<'q> {
    ring: Ring<'q>,
    consumer: Consumer<'q, Nvshmem>,
    written: u64,
}

fn with_ends(test: impl FnOnce(Ends<'_>)) {
    with_rings(0, |rings| {
        let consumer =
            rings.consumer(0, Nvshmem::for_kernels(Version::V3_8_0, HEAP, 4096)).unwrap();
        test(Ends { ring: rings.ring(0).unwrap(), consumer, written: 0 });
    });
}

impl Ends<'_> {
    /// Returns where the request ends.
    fn send(&mut self, request: Request<'_>) -> u64 {
        let store = |word| {
            self.ring.unit::<1>(self.written)[0].store(word, Relaxed);
            self.written += 1;
        };
        request.emit(Version::V3_8_0, Position::new(0), store).unwrap();
        8 * self.written
    }

    fn take(&mut self) -> Command {
        self.consumer.pop().unwrap().unwrap()
    }

    fn end(&mut self, command: Command, outcome: Result<u64>) {
        let (format, ring) = self.consumer.format();
        format.reply(ring, command.reply.unwrap(), outcome);
    }

    fn ask(&self, counter: usize, position: u64) {
        Counters::of(&self.ring).word(counter).store(position, Relaxed);
    }

    fn told(&self, counter: usize) -> u64 {
        Counters::of(&self.ring).word(counter).load(Relaxed)
    }
}

fn store(offset: u64) -> Request<'static> {
    Request::P { to: Remote::new(1, offset), value: 7, len: 8 }
}

fn amo(code: Code, ticket: u64) -> Request<'static> {
    let target = Remote::new(1, 8);
    Request::Amo(Amo { target, code, float: false, len: 8, operand: 6, comparand: 3, ticket })
}

#[test]
fn a_quiet_waits_for_a_half_written_request_and_the_consumer_does_not() {
    with_ends(|mut ends| {
        let end = ends.send(store(0));
        let last = ends.ring.unit::<1>(2)[0].swap(0, Relaxed);
        ends.ask(Counters::QUIET_ISSUE, end);
        ends.ask(Counters::CONSISTENCY_ISSUE, end);
        assert_eq!(ends.consumer.pop(), Ok(None));
        assert_eq!(ends.told(Counters::CONSISTENCY_ACK), end);

        ends.ring.unit::<1>(2)[0].store(last, Relaxed);
        assert_eq!(ends.take().action, Action::Store { pe: 1, offset: HEAP, value: 7, len: 8 });
        let quiet = ends.take();
        assert_eq!((quiet.action, ends.told(Counters::QUIET_ACK)), (Action::Quiet(Peers::All), 0));
        ends.end(quiet, Ok(0));
        assert_eq!((ends.told(Counters::QUIET_ACK), ends.consumer.pop()), (end, Ok(None)));
    });
}

#[test]
fn a_ring_that_never_empties_does_not_starve_a_quiet() {
    with_ends(|mut ends| {
        let asked = ends.send(store(0));
        ends.ask(Counters::QUIET_ISSUE, asked);
        (0..10).for_each(|_| _ = ends.send(store(0)));
        let stores = (0..10).take_while(|_| ends.take().reply.is_none()).count();
        assert_eq!(stores, 3, "an eighth of the ring is one batch");
    });
}

#[test]
fn space_is_not_given_back_past_a_quiet_of_queue_pairs() {
    with_ends(|mut ends| {
        let quiet =
            |ends: &mut Ends<'_>, pe| ends.send(Request::QuietPairs(&[Pair { pe, queue_pair: 4 }]));
        let positions = [ends.send(store(0)), quiet(&mut ends, 1), quiet(&mut ends, 0x8000)];
        let [_, first, second] = [(); 3].map(|()| ends.take());
        assert_eq!([first.action, second.action], [Peers::One(1), Peers::All].map(Action::Quiet));
        assert_eq!((ends.consumer.pop(), ends.told(Counters::COMPLETE)), (Ok(None), positions[0]));
        ends.end(second, Ok(0));
        assert_eq!(ends.told(Counters::COMPLETE), positions[0]);
        ends.end(first, Ok(0));
        assert_eq!(ends.told(Counters::COMPLETE), positions[2]);
    });
}

#[test]
fn each_code_does_what_its_name_says() {
    use Code::*;
    // What a variable that held 3 holds after an operand of 6.
    let afterwards = |code| match code {
        Inc | FetchInc => 4,
        Set | Signal | SignalSet | Swap | CompareSwap => 6,
        Add | SignalAdd | FetchAdd => 9,
        And | FetchAnd => 2,
        Or | FetchOr => 7,
        Xor | FetchXor => 5,
        _ => 3,
    };
    for &code in Code::ALL {
        with_ends(|mut ends| {
            ends.send(amo(code, 0));
            let Ok(Some(command)) = ends.consumer.pop() else { return assert_eq!(code, Ack) };
            let (offset, held) = match command.action {
                Action::Atomic { offset, atomic, .. } => (offset, atomic.apply(3)),
                Action::Store { offset, value, .. } => (offset, value),
                Action::Put { len: 0, signal: Some(signal), .. } => (signal.offset, signal.value),
                other => panic!("{other:?}"),
            };
            let expected = (HEAP + 8, afterwards(code), code as u8 > 11);
            assert_eq!((offset, held, command.reply.is_some()), expected, "{code:?}");
        });
    }
}

#[test]
fn a_fetched_value_goes_to_its_tickets_slot_with_its_laps_flag() {
    with_ends(|mut ends| {
        ends.send(amo(Code::Swap, 2 * 64 + 1));
        let fetch = ends.take();
        ends.end(fetch, Ok(99));
        assert_eq!([2, 3].map(|word| ends.ring.replies[word].load(Relaxed)), [99, 5]);
    });
}

#[test]
fn a_kernel_gets_no_answer_from_a_dead_peer_and_sends_no_more() {
    with_ends(|mut ends| {
        ends.send(amo(Code::Fetch, 0));
        ends.send(store(0));
        let (fetch, failure) = (ends.take(), Error::PeerFailed { pe: 1 });
        ends.end(fetch, Err(failure));
        assert_eq!((ends.ring.replies[1].load(Relaxed), ends.consumer.pop()), (0, Err(failure)));
    });
}

#[test]
fn an_offset_past_the_heap_is_refused() {
    with_ends(|mut ends| {
        ends.send(store(4088));
        ends.send(store(4096));
        ends.take();
        assert_eq!(
            ends.consumer.pop(),
            Err(Error::NotSymmetric { pe: 1, offset: HEAP + 4096, len: 8 })
        );
    });
}

#[test]
fn a_cpus_commands_arrive_unchanged_from_every_place_in_the_ring() {
    let (pe, offset, signal) = (9, 0x80, Signal { offset: 16, op: SignalOp::Add, value: u64::MAX });
    let mut actions = vec![
        Action::Store { pe, offset, value: 1 << 63, len: 8 },
        Action::Store { pe, offset, value: 0xff, len: 1 },
        Action::Put { pe, offset, source: 0x1234, len: 5, signal: None },
        Action::Put { pe, offset, source: 0x1234, len: 0, signal: Some(signal) },
        Action::Get { pe, offset, destination: 0x1234, len: 5 },
        Action::Fence(Peers::All),
        Action::Fence(Peers::One(pe)),
    ];
    for (&op, width) in
        AtomicOp::ALL.iter().flat_map(|op| [(op, Width::Bits32), (op, Width::Bits64)])
    {
        let atomic = Atomic::new(op, width, u64::MAX).expecting(5);
        actions.extend([None, Some(0x1238)].map(|result| Action::Atomic {
            pe,
            offset,
            atomic,
            result,
        }));
    }
    for first_index in 0..128 {
        with_rings(first_index, |rings| {
            let (mut producer, mut consumer) =
                (rings.producer(0).unwrap(), rings.consumer(0, Nvshmem::default()).unwrap());
            for &action in &actions {
                assert_eq!(consumer.pop(), Ok(None));
                producer.push(&action.into()).unwrap();
                assert_eq!(consumer.pop(), Ok(Some(action.into())));
            }
        });
    }
}

#[test]
fn a_cpu_is_answered_only_after_the_reply() {
    let atomic = Atomic::new(AtomicOp::Add, Width::Bits64, 1);
    let fetch = Action::Atomic { pe: 1, offset: 0, atomic, result: None };
    for (action, outcome) in [
        (fetch, Ok(41)),
        (fetch, Err(Error::PeerFailed { pe: 1 })),
        (Action::Quiet(Peers::All), Ok(0)),
        (Action::Quiet(Peers::One(1)), Ok(0)),
    ] {
        with_rings(60, |rings| {
            let (ring, mut producer) = (rings.ring(0).unwrap(), rings.producer(0).unwrap());
            let consumer = rings.consumer(0, Nvshmem::default()).unwrap();
            let (mut ends, token) =
                (Ends { ring, consumer, written: 0 }, Nvshmem::expect(&ring, 5));
            producer.push(&Action::Fence(Peers::All).into()).unwrap();
            producer.push(&Command::new(action, Some(token))).unwrap();
            let [_, command] = [(); 2].map(|()| ends.take());
            assert_eq!((command.action, ends.consumer.pop()), (action, Ok(None)));
            assert_eq!(Nvshmem::answer(&ring, token), None);
            ends.end(command, outcome);
            assert_eq!(Nvshmem::answer(&ring, token), Some(outcome));
        });
    }
}
