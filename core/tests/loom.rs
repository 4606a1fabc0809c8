//! The real ring and doorbell code under every interleaving and every stale read that `loom` models.
//!
//! `scripts/checks/30-loom` runs this, and then shows that each weakened ordering fails it.
#![cfg(loom)]

use farput_core::modelled_doorbell as doorbell;
use farput_core::queue::{Encode, Format, Native, Producer, Queues, Shape, status};
use farput_core::{Action, Command, Signal, SignalOp, Start, StaticAllocator};
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::Acquire;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

type Rings = Queues<&'static StaticAllocator<'static>, Native>;

/// Plain memory, to which `loom` allows only accesses that the ring orders.
struct Plain(UnsafeCell<u64>);

// SAFETY: `loom` runs one thread at a time, and panics before an access that would race.
unsafe impl Sync for Plain {}

impl Plain {
    fn replace(&self, value: u64) -> u64 {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|word| unsafe { word.replace(value) })
    }
}

/// Explores `test` on a ring of four cells, whose second command crosses both a lap and 2^32.
fn model(preemptions: usize, test: fn(&'static Rings, &'static Plain)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let mut memory = vec![0; 1024];
        let allocator = StaticAllocator::new(&mut memory);
        let mut shape = Shape::new(1, 4);
        (shape.replies, shape.first_index) = (1, u32::MAX.into());
        let rings = Queues::<_, Native>::new(&allocator, shape).unwrap();
        let plain = Plain(UnsafeCell::new(0));
        // SAFETY: `loom` has no scoped threads, but each test joins those that it starts.
        unsafe { test(&*(&raw const rings).cast(), &*(&raw const plain)) }
    });
}

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

fn push(producer: &mut Producer<'_, Native>, command: Command) {
    poll(|| (producer.push(&command).unwrap() == Start::Started).then_some(()));
}

fn store(value: u64) -> Command {
    Action::Store { pe: value as usize, offset: value, value, len: 8 }.into()
}

/// A command of three cells.
fn put(value: u64) -> Command {
    let signal = Some(Signal { offset: value, op: SignalOp::Add, value });
    Action::Put { pe: value as usize, offset: value, source: value, len: value, signal }.into()
}

fn publishes(rings: &'static Rings, written: &'static Plain, command: Command) {
    let mut consumer = rings.consumer(0, Native).unwrap();
    let producer = thread::spawn(move || {
        written.replace(7);
        push(&mut rings.producer(0).unwrap(), command);
    });
    assert_eq!(poll(|| consumer.pop().unwrap()), command);
    assert_eq!(written.replace(0), 7);
    producer.join().unwrap();
}

#[test]
fn a_command_publishes_its_source() {
    model(4, |rings, source| publishes(rings, source, put(1)));
}

#[test]
fn the_shortcut_for_stores_publishes_earlier_writes() {
    model(4, |rings, earlier| publishes(rings, earlier, store(1)));
}

#[test]
fn two_producers_neither_lose_nor_tear_a_command() {
    model(2, |rings, _| {
        let mut consumer = rings.consumer(0, Native).unwrap();
        let producers = [store(1), put(2)].map(|command| {
            let mut producer = rings.producer(0).unwrap();
            thread::spawn(move || assert_eq!(producer.push(&command), Ok(Start::Started)))
        });
        let mut taken: Vec<Command> = (0..2).filter_map(|_| consumer.pop().unwrap()).collect();
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        taken.extend(std::iter::from_fn(|| consumer.pop().unwrap()));
        assert!(taken == [store(1), put(2)] || taken == [put(2), store(1)], "{taken:?}");
    });
}

#[test]
fn space_is_reused_only_after_the_consumer_has_left_it() {
    model(3, |rings, mark| {
        let mut consumer = rings.consumer(0, Native).unwrap();
        let mut producer = rings.producer(0).unwrap();
        push(&mut producer, put(1));
        // `loom` never lets a load see a later store, so `mark` stands for the consumer's reads.
        let producer = thread::spawn(move || {
            push(&mut producer, put(2));
            assert_eq!(mark.replace(0), 7);
        });
        mark.replace(7);
        assert_eq!([(); 2].map(|()| poll(|| consumer.pop().unwrap())), [put(1), put(2)]);
        producer.join().unwrap();
    });
}

#[test]
fn a_reply_is_whole_and_publishes_its_destination() {
    const VALUES: [u64; 2] = [0x1111_1111_2222_2222, 0x3333_3333_4444_4444];
    model(3, |rings, destination| {
        let mut consumer = rings.consumer(0, Native).unwrap();
        let ring = rings.ring(0).unwrap();
        let proxy = thread::spawn(move || {
            for value in VALUES {
                let token = poll(|| consumer.pop().unwrap()).reply.unwrap();
                destination.replace(value);
                Native.reply(&ring, token, Ok(value));
            }
        });
        for value in VALUES {
            let token = Native::expect(&ring, 0);
            let load = Command::new(Action::Load { pe: 0, offset: 0, len: 8 }, Some(token));
            push(&mut rings.producer(0).unwrap(), load);
            assert_eq!(poll(|| Native::answer(&ring, token)), Ok(value));
            assert_eq!(destination.replace(0), value);
        }
        proxy.join().unwrap();
    });
}

#[test]
fn whoever_sees_the_alarm_or_the_fault_sees_the_whole_record() {
    model(3, |rings, _| {
        let consumer = rings.consumer(0, Native).unwrap();
        push(&mut rings.producer(0).unwrap(), store(9));
        let proxy = thread::Builder::new().stack_size(1 << 17).spawn(move || {
            // SAFETY: there are no buffers.
            unsafe {
                farput_no_std::with_proxy(&mut vec![0; 16 << 10], consumer, &[], |_, p| p.step())
            }
        });
        let alarmed = rings.ring(0).unwrap().status.completed.load(Acquire) & 1 == 1;
        match rings.fault(0).unwrap() {
            Some(fault) => assert_eq!(
                (fault.index, status::encode(&fault.error)),
                (u32::MAX.into(), (status::BAD_PE, [9, 1, 0]))
            ),
            None => assert!(!alarmed),
        }
        assert!(proxy.unwrap().join().unwrap().is_err());
    });
}

/// A futex without a timeout, so that a lost wake-up is a deadlock, which `loom` reports.
#[derive(Default)]
struct Futex {
    word: AtomicU32,
    queue: Mutex<()>,
    woken: Condvar,
}

impl Futex {
    fn wait_for(&self, news: &AtomicU32) {
        while news.load(Acquire) == 0 {
            let armed = doorbell::arm(&self.word);
            if news.load(Acquire) == 0 {
                let queue = self.queue.lock().unwrap();
                if self.word.load(Acquire) == armed {
                    drop(self.woken.wait(queue));
                }
            }
        }
    }

    fn announce(&self, news: &AtomicU32) {
        news.store(1, loom::sync::atomic::Ordering::Release);
        if doorbell::ring(&self.word) {
            let _queue = self.queue.lock().unwrap();
            self.woken.notify_all();
        }
    }
}

#[test]
fn a_sleeper_is_woken_also_where_two_waits_share_a_doorbell() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(|| {
        let shared = Arc::new((Futex::default(), [AtomicU32::new(0), AtomicU32::new(0)]));
        let spawn = |part: fn(&Futex, &AtomicU32), nth: usize| {
            let shared = shared.clone();
            thread::spawn(move || part(&shared.0, &shared.1[nth]))
        };
        let others =
            [spawn(Futex::wait_for, 0), spawn(Futex::announce, 0), spawn(Futex::announce, 1)];
        shared.0.wait_for(&shared.1[1]);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}
