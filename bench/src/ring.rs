//! The ring between one producer and one consumer on the CPU, beside two well-known queues.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Result, ensure};
use crossbeam_queue::ArrayQueue;
use farput_core::queue::{Consumer, Native, Producer, Queues, Shape};
use farput_core::{Action, Start, StaticAllocator};

use super::pair::poll;
use super::report::{Row, Target};
use super::{Bench, cores};

/// What an inline put carries, in the 16 bytes of a native cell: an offset and a value.
type Message = [u64; 2];

pub fn run(bench: &mut Bench) -> Result<()> {
    // The count is large enough to hide the cost of starting the second thread.
    let messages: u64 = if bench.quick { 3000 } else { 1 << 19 };
    let cores = [bench.core(0), bench.core(1)];
    for capacity in [1024, 65_536] {
        let mut memory = vec![0; 2 * (16 * capacity + 4096)];
        let allocator = StaticAllocator::new(&mut memory);
        let queues = Queues::<_, Native>::new(&allocator, Shape::new(2, capacity))?;
        let mut sole = (CacheAligned(queues.sole_producer(0)?), queues.consumer(0, Native)?);
        let mut shared = (CacheAligned(queues.producer(1)?), queues.consumer(1, Native)?);
        let crossbeam = ArrayQueue::new(capacity);
        let (rtrb_producer, mut rtrb_consumer) = rtrb::RingBuffer::new(capacity);
        let mut rtrb_producer = CacheAligned(rtrb_producer);

        let [sole, shared, crossbeam, rtrb] = bench.best([
            &mut |count| through_ring(cores, count * messages, &mut sole.0.0, &mut sole.1),
            &mut |count| through_ring(cores, count * messages, &mut shared.0.0, &mut shared.1),
            &mut |count| {
                let push = |message| crossbeam.push(message).is_ok();
                stream(cores, count * messages, push, || crossbeam.pop())
            },
            &mut |count| {
                let push = |message| rtrb_producer.0.push(message).is_ok();
                stream(cores, count * messages, push, || rtrb_consumer.pop().ok())
            },
        ])?;
        let rate = |nanoseconds: f64| messages as f64 * 1e3 / nanoseconds;
        let row = |kind: &str, time: f64| {
            Row::new(format!("{kind} producer, ring of {capacity}"), rate(time), "M/s")
        };
        let rival = |row: Row| row.beside("crossbeam ArrayQueue", rate(crossbeam));
        bench.add(rival(row("sole", sole)).target(Target::AtLeast(1.0)));
        bench.add(row("sole", sole).beside("rtrb (one producer only)", rate(rtrb)));
        bench.add(rival(row("one shareable", shared)));
    }
    Ok(())
}

fn through_ring<const SHARED: bool>(
    cores: [usize; 2],
    count: u64,
    producer: &mut Producer<'_, Native, SHARED>,
    consumer: &mut Consumer<'_, Native>,
) -> Result<()> {
    let push = |[offset, value]: Message| {
        let store = Action::Store { pe: 1, offset, value, len: 8 };
        matches!(producer.push(&store.into()), Ok(Start::Started))
    };
    stream(cores, count, push, || match consumer.pop().ok()??.action {
        Action::Store { pe: 1, offset, value, len: 8 } => Some([offset, value]),
        _ => Some([u64::MAX; 2]),
    })
}

/// Keeps a producer off the cache lines of its consumer, which lies on the same stack.
#[repr(align(128))]
struct CacheAligned<T>(T);

/// Sends `count` messages from the first core to the second, and checks each.
fn stream(
    cores: [usize; 2],
    count: u64,
    mut push: impl FnMut(Message) -> bool + Send,
    mut pop: impl FnMut() -> Option<Message>,
) -> Result<()> {
    let message = |nth: u64| [nth, nth.wrapping_mul(0x9e37_79b9_7f4a_7c15)];
    // A side that fails sets this, so that the other side stops too.
    let failed = &CacheAligned(AtomicBool::new(false));
    let check = || {
        ensure!(!failed.0.load(Relaxed), "the queue's other thread failed");
        Ok(())
    };
    let fail = |_: &_| failed.0.store(true, Relaxed);
    let mut produce = move || {
        let _bound = cores::bind(cores[0])?;
        (0..count).try_for_each(|nth| poll::<true, _>(|| push(message(nth)).then_some(()), check))
    };
    let mut consume = || {
        let _bound = cores::bind(cores[1])?;
        for nth in 0..count {
            ensure!(poll::<true, _>(&mut pop, check)? == message(nth), "message {nth} is wrong");
        }
        Ok(())
    };
    thread::scope(|scope| {
        let producer = scope.spawn(move || produce().inspect_err(fail));
        consume().inspect_err(fail).and(producer.join().expect("the producer does not panic"))
    })
}
