//! AQL's bytes, its doorbell, and queues of HSA's own. `tests/proxy/aql.rs` has it behind a proxy.
#![cfg(not(loom))]

mod attached;
mod header;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use farput_core::queue::aql::{AgentDispatch, Aql, Header, Packet, PacketType, Scope};
use farput_core::queue::{Queues, Shape};
use farput_core::{Action, Start, StaticAllocator};

fn with_ring(test: impl FnOnce(&Queues<&StaticAllocator<'_>, Aql<'_>>)) {
    let mut memory = vec![0; 4096];
    let allocator = StaticAllocator::new(&mut memory);
    test(&Queues::new(&allocator, Shape::new(1, 8)).unwrap());
}

fn store(pe: usize, nth: u64) -> Action {
    Action::Store { pe, offset: 8 * nth, value: !nth, len: 8 }
}

#[test]
fn headers_have_the_known_values() {
    let header = |kind| Header::new(kind, Scope::System, Scope::System);
    assert_eq!(header(PacketType::AgentDispatch).0, 0x1404);
    assert_eq!(header(PacketType::BarrierAnd).with_barrier().0, 0x1503);
}

#[test]
fn a_full_ring_refuses_and_a_taken_slot_is_invalid_again() {
    with_ring(|rings| {
        let (ring, mut producer) = (rings.ring(0).unwrap(), rings.producer(0).unwrap());
        let mut consumer = rings.consumer(0, Aql::new()).unwrap();
        let words = |id| ring.unit::<8>(id).each_ref().map(|word| word.load(Relaxed));
        assert!((0..8).all(|id| words(id)[0] == 1));
        for id in 0..8 {
            assert_eq!(producer.push(&store(3, id).into()), Ok(Start::Started));
            assert_eq!(ring.status.doorbell.load(Relaxed), id);
        }
        assert_eq!(producer.push(&store(3, 8).into()), Ok(Start::Busy));
        assert_eq!(words(2), [0x0001_0c04, 0, 3, 16, !2, 8, 0, 0]);
        assert_eq!((consumer.pop(), words(0)[0]), (Ok(Some(store(3, 0).into())), 1));
        assert!(producer.submit(Packet([0x0101; 8])).is_err());
        assert_eq!(producer.submit(AgentDispatch::of(&store(3, 8))), Ok(Start::Started));
    });
}

#[test]
fn an_invalid_slot_holds_back_those_behind_it() {
    with_ring(|rings| {
        let mut producer = rings.producer(0).unwrap();
        let held = producer.reserve(1).unwrap();
        rings.ring(0).unwrap().unit::<8>(held)[0].store(0x0101, Relaxed);
        producer.push(&store(0, 1).into()).unwrap();
        assert_eq!(rings.consumer(0, Aql::new()).unwrap().pop(), Ok(None));
    });
}

struct Counted(AtomicUsize);

impl Wake for Counted {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn the_doorbell_wakes_only_a_sleeper_and_only_once() {
    with_ring(|rings| {
        let wakes = Arc::new(Counted(AtomicUsize::new(0)));
        let mut producer = rings.producer(0).unwrap().waking(wakes.clone().into());
        for (sleeps, expected) in [(false, 0), (true, 1), (false, 1), (true, 2)] {
            if sleeps {
                rings.ring(0).unwrap().status.await_doorbell();
            }
            producer.push(&store(0, 0).into()).unwrap();
            assert_eq!(wakes.0.load(Relaxed), expected);
        }
    });
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[test]
fn many_producers_lose_no_packet_and_no_wake_up() {
    const EACH: u64 = 500;
    with_ring(|rings| {
        let (mut consumer, mut seen) = (rings.consumer(0, Aql::new()).unwrap(), Vec::new());
        let waker = Arc::new(Unpark(std::thread::current()));
        let producer = rings.producer(0).unwrap().waking(waker.into());
        std::thread::scope(|scope| {
            for (pe, mut producer) in vec![producer; 4].into_iter().enumerate() {
                scope.spawn(move || {
                    for nth in 0..EACH {
                        while producer.push(&store(pe, nth).into()).unwrap() == Start::Busy {
                            std::thread::yield_now();
                        }
                    }
                });
            }
            while seen.len() < 4 * EACH as usize {
                rings.ring(0).unwrap().status.await_doorbell();
                consumer.pop().unwrap().map_or_else(std::thread::park, |c| seen.push(c.action));
            }
        });
        seen.sort_by_key(|action| if let Action::Store { pe, .. } = action { *pe } else { 9 });
        assert!(
            seen.into_iter().eq((0..4).flat_map(|pe| (0..EACH).map(move |nth| store(pe, nth))))
        );
    });
}
