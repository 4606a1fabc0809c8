//! Order, space and laps.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use farput_core::queue::{Encode, Format, Native, native};
use farput_core::{Action, Command, Error, Signal, SignalOp, Start};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::commands::any_command;
use crate::{seeded, store, with_ring};

/// An index just short of a boundary that a counter must cross unharmed.
fn any_start() -> impl Strategy<Value = u64> {
    let boundaries = [64, 1 << 31, 1 << 32, 1 << 40, 1 << 63, 0];
    (prop::sample::select(boundaries.to_vec()), 0..=64_u64)
        .prop_map(|(boundary, short): (u64, _)| boundary.wrapping_sub(short))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..seeded() })]

    #[test]
    fn a_ring_behaves_as_a_bounded_queue_over_many_laps(
        moves in vec(prop::option::weighted(0.6, any_command()), 200),
        log_units in 2..6,
        first in any_start(),
    ) {
        let units = 1_u64 << log_units;
        with_ring(units as usize, first, |queues| {
            let mut producer = queues.producer(0).unwrap();
            let mut consumer = queues.consumer(0, Native).unwrap();
            let descriptor = queues.ring(0).unwrap().descriptor;
            let (mut model, mut written) = (VecDeque::new(), first);
            for push in moves {
                let Some(command) = push else {
                    assert_eq!(consumer.pop(), Ok(model.pop_front()));
                    continue;
                };
                let end = written.wrapping_add(Native::units(&command).unwrap());
                let fits = end.wrapping_sub(descriptor.read_index()) <= units;
                assert_eq!(producer.push(&command).unwrap() == Start::Started, fits);
                if fits {
                    model.push_back(command);
                    written = end;
                }
            }
            assert!(std::iter::from_fn(|| consumer.pop().unwrap()).eq(model));
            assert_eq!((descriptor.read_index(), descriptor.write_index()), (written, written));
        });
    }

    #[test]
    fn a_command_is_taken_only_when_its_last_word_lands(
        command in any_command(),
        order in Just((0..6).collect::<Vec<u64>>()).prop_shuffle(),
        first in any_start(),
    ) {
        let units = Native::units(&command).unwrap();
        with_ring(8, first, |finished| with_ring(8, first, |queues| {
            finished.producer(0).unwrap().push(&command).unwrap();
            let mut consumer = queues.consumer(0, Native).unwrap();
            assert_eq!(queues.producer(0).unwrap().reserve(units), Some(first));
            // A stalled producer does not keep others from writing behind it.
            assert_eq!(queues.producer(0).unwrap().push(&store(7)), Ok(Start::Started));
            for nth in order.into_iter().filter(|&nth| nth < 2 * units) {
                assert_eq!(consumer.pop(), Ok(None));
                let [from, to] = [finished, queues].map(|queues| {
                    &queues.ring(0).unwrap().unit::<2>(first.wrapping_add(nth / 2))[nth as usize % 2]
                });
                to.store(from.load(Relaxed), Relaxed);
            }
            assert_eq!(consumer.pop(), Ok(Some(command)));
            assert_eq!(consumer.pop(), Ok(Some(store(7))));
        }));
    }

    #[test]
    fn a_reply_reaches_only_the_use_of_the_slot_that_asked(values in vec(any::<u64>(), 1..5)) {
        with_ring(4, 0, |queues| {
            let ring = queues.ring(0).unwrap();
            // The slot's generation is about to wrap.
            Native.reply(&ring, (native::LAST_GENERATION - 2) << native::GENERATION_SHIFT | 63, Ok(0));
            let failure = Err(Error::PeerFailed { pe: 65_535 });
            for outcome in values.into_iter().map(Ok).chain([failure, Ok(0), Ok(0)]) {
                let token = Native::expect(&ring, 63);
                assert_eq!(Native::answer(&ring, token), None);
                Native.reply(&ring, token, outcome);
                assert_eq!(Native::answer(&ring, token), Some(outcome));
            }
        });
    }
}

#[test]
fn a_full_ring_is_busy_until_the_consumer_gives_space_back() {
    with_ring(16, u64::from(u32::MAX) - 5, |queues| {
        let mut producer = queues.producer(0).unwrap();
        let mut consumer = queues.consumer(0, Native).unwrap();
        (0..16).for_each(|nth| assert_eq!(producer.push(&store(nth)), Ok(Start::Started)));
        assert_eq!(producer.push(&store(99)), Ok(Start::Busy));
        (0..2).for_each(|nth| assert_eq!(consumer.pop(), Ok(Some(store(nth)))));
        (16..18).for_each(|nth| assert_eq!(producer.push(&store(nth)), Ok(Start::Started)));
        assert_eq!(producer.push(&store(99)), Ok(Start::Busy));
        assert!(std::iter::from_fn(|| consumer.pop().unwrap()).eq((2..18).map(store)));
    });
}

/// Producer `pe`'s `nth` command: one to three cells, each of which depends on both.
fn numbered(pe: usize, nth: u64) -> Command {
    let mixed = (nth << 8 | pe as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let signal = Signal { offset: mixed >> 24, op: SignalOp::Add, value: mixed.rotate_left(7) };
    let put = |signal| Action::Put { pe, offset: nth, source: mixed, len: !mixed, signal };
    [Action::Store { pe, offset: nth, value: mixed, len: 8 }, put(None), put(Some(signal))]
        [nth as usize % 3]
        .into()
}

#[test]
fn many_threads_lose_repeat_and_tear_nothing() {
    const PRODUCERS: usize = 6;
    const EACH: u64 = 10_000;
    with_ring(512, (1 << 32) - 1000, |queues| {
        let mut consumer = queues.consumer(0, Native).unwrap();
        let mut taken = Vec::new();
        thread::scope(|scope| {
            for pe in 0..PRODUCERS {
                let mut producer = queues.producer(0).unwrap();
                scope.spawn(move || {
                    for nth in 0..EACH {
                        while producer.push(&numbered(pe, nth)) == Ok(Start::Busy) {
                            thread::yield_now();
                        }
                    }
                });
            }
            while taken.len() < PRODUCERS * EACH as usize {
                consumer.pop().unwrap().map_or_else(thread::yield_now, |next| taken.push(next));
            }
        });
        assert_eq!(consumer.pop(), Ok(None));
        let mut next = [0; PRODUCERS];
        for command in taken {
            let (Action::Store { pe, .. } | Action::Put { pe, .. }) = command.action else {
                panic!("nobody pushed {command:?}");
            };
            assert_eq!(command, numbered(pe, next[pe]));
            next[pe] += 1;
        }
        assert_eq!(next, [EACH; PRODUCERS]);
    });
}

#[test]
fn a_ring_has_one_consumer_and_rings_that_do_not_exist_have_none() {
    with_ring(4, 0, |queues| {
        assert!(queues.consumer(0, Native).is_ok());
        assert!(matches!(queues.consumer(0, Native), Err(Error::Invalid { .. })));
        for index in [1, usize::MAX] {
            assert!(matches!(queues.consumer(index, Native), Err(Error::OutOfBounds { .. })));
            assert!(matches!(queues.producer(index), Err(Error::OutOfBounds { .. })));
        }
    });
}

#[test]
fn a_sole_producer_has_no_rival_and_laps_the_ring_like_any() {
    with_ring(8, u64::MAX - 20, |queues| {
        let mut producer = queues.sole_producer(0).unwrap();
        assert!(queues.producer(0).is_err() && queues.sole_producer(0).is_err());
        let mut consumer = queues.consumer(0, Native).unwrap();
        for first in (0..80).step_by(8) {
            let commands = || (first..first + 8).map(store);
            assert!(commands().all(|command| producer.push(&command) == Ok(Start::Started)));
            assert_eq!(producer.push(&store(0)), Ok(Start::Busy));
            assert!(commands().all(|command| consumer.pop() == Ok(Some(command))));
        }
    });
    with_ring(8, 0, |queues| {
        assert!(queues.producer(0).is_ok() && queues.sole_producer(0).is_err())
    });
}
