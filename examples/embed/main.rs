//! The bare core, as a runtime would embed it: static memory, a hand-written transport, and a loop
//! of the caller's own in place of a proxy thread.
//!
//! `cargo run --example embed`
//!
//! Each PE has one thread. It plays the device, which writes commands into a ring, and it steps the
//! proxy that drains them.

mod wire;

use std::pin::pin;
use std::sync::Mutex;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use farput_core::queue::{Native, Queues, Shape};
use farput_core::{
    Action, Atomic, AtomicOp, Block, Buffers, Command, Compare, Context, ContextOptions,
    ContextState, Error, Parts, Peer, Peers, Pending, Proxy, Reduction, Result, RingProxy,
    SharedCell, Start, StaticAllocator, Step, Transport, Wait, Width, World,
};

use wire::{Platform, Wire};

const PES: usize = 2;
const VALUES: usize = 1000;
const HEAP_BYTES: usize = 8 << 10;
const MEMORY_BYTES: usize = 32 << 10;

/// All the memory that peers or a device can reach.
static MEMORY: [Mutex<[u8; MEMORY_BYTES]>; PES] = [const { Mutex::new([0; MEMORY_BYTES]) }; PES];

fn main() -> Result<()> {
    let booted = Instant::now();
    let threads: [_; PES] =
        std::array::from_fn(|pe| std::thread::spawn(move || boot(Platform { pe, booted })));
    for (pe, thread) in threads.into_iter().enumerate() {
        let total = thread.join().expect("a PE panicked")?;
        assert_eq!(total, (1..=(PES * VALUES) as u64).sum());
        println!("PE {pe}: all that was sent adds up to {total}");
    }
    Ok(())
}

/// Builds one PE from borrowed parts, and runs it.
fn boot(platform: Platform) -> Result<u64> {
    let mut memory = MEMORY[platform.pe].lock().expect("it has one user");
    let (allocator, wire) = (StaticAllocator::new(&mut *memory), Wire { pe: platform.pe });
    let (mut peers, mut blocks) = (<[Peer; PES]>::default(), [Block::default(); 2]);
    let mut for_world = wire.open()?;
    let parts = Parts::new(
        &wire,
        &mut for_world,
        &allocator,
        &platform,
        &mut peers,
        &mut blocks,
        HEAP_BYTES,
    )
    .small();
    assert!(parts.control_bytes(16) + (16 << 10) < 64 << 10, "the preset breaks its promise");
    // SAFETY: the world is dropped when this function ends.
    let world = unsafe { World::new(parts, &mut { platform }) }?;

    let mut for_context = wire.open()?;
    // SAFETY: the endpoint is new, is the world's transport's, and is dropped before the world.
    let state = unsafe { ContextState::new(&world, &mut for_context, ContextOptions::default()) };

    let ring = Queues::<_, Native>::new(&allocator, Shape::new(1, 64))?;
    let (mut for_proxy, mut backlog) = (wire.open()?, <[Pending; 8]>::default());
    let (consumer, no_buffers) = (ring.consumer(0, Native)?, Buffers::Within(&[]));
    // SAFETY: the endpoint is new, commands can name no local memory, and the proxy is dropped.
    let mut proxy =
        unsafe { RingProxy::new(&world, consumer, &mut for_proxy, no_buffers, &mut backlog) }?;

    let mut producer = ring.producer(0)?;
    let pe = state.context().within(Duration::from_secs(60));
    exchange(pe, &platform, &mut proxy, |action| producer.push(&Command::from(action)))
}

/// Sends values to the next PE through the ring, and returns the sum of what all PEs received.
fn exchange(
    pe: Context<'_>,
    platform: &Platform,
    proxy: &mut dyn Proxy,
    mut push: impl FnMut(Action) -> Result<Start>,
) -> Result<u64> {
    let (inbox, word) = (pe.alloc::<u64>(VALUES)?, pe.alloc_zeroed::<u64>(1)?);
    let (next, first) = ((pe.pe() + 1) % PES, (pe.pe() * VALUES) as u64 + 1);
    let store = |nth: u64| Action::Store {
        pe: next,
        offset: inbox.offset() + 8 * nth,
        value: first + nth,
        len: 8,
    };
    let add = Atomic::new(AtomicOp::Add, Width::Bits64, 1);
    let ring_bell = Action::Atomic { pe: next, offset: word.offset(), atomic: add, result: None };
    let stores = (0..VALUES as u64).map(store);
    let mut commands = stores.chain([Action::Fence(Peers::All), ring_bell]).peekable();

    // Nothing in this loop waits. `test` also serves the atomics that the transport lacks.
    loop {
        while let Some(&action) = commands.peek()
            && push(action)? == Start::Started
        {
            commands.next();
        }
        let sent = proxy.step()? == Step::Idle && commands.peek().is_none();
        if pe.test(word.at(0), Compare::Eq, 1)? && sent {
            break;
        }
        if platform.now() > Duration::from_secs(60) {
            return Err(Error::Invalid { rule: "the other PE must answer within a minute" });
        }
        platform.pause(0);
    }

    // A collective need not block either, so the loop goes on stepping the proxy.
    let (world, received) = (pe.team_world(), pe.local(&inbox)?.iter().map(SharedCell::load).sum());
    let mut total = pin!(pe.nonblocking().reduce_value(&world, received, Reduction::Sum));
    loop {
        if let Poll::Ready(total) =
            total.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))
        {
            return total;
        }
        proxy.step()?;
        platform.pause(0);
    }
}
