//! One real PE with a ring and a proxy. All memory that it could reach lies in one arena, with
//! gaps between the parts, so that a test can see every byte that changes.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use farput_core::queue::{Encode, Native, Producer, Queues, Ring, Shape};
use farput_core::{
    Action, Allocator, Atomic, AtomicOp, Block, Buffers, Capabilities, Command, Parts, Peer,
    Pending, Proxy, Region, Result, RingProxy, Start, StaticAllocator, Step, Transport, Width,
    World,
};

use crate::network::{Echo, Network};

/// More than a proxy lets stall at once.
pub const PES: usize = 40;
/// The proxy's own PE, and the one other whose heap it maps. The rest are across the network.
pub const OWN: usize = 0;
pub const MAPPED: usize = 1;
pub const FAR: usize = 2;
pub const FARTHER: usize = 3;
/// The offset and length of each PE's heap.
pub const HEAP: u64 = 1 << 35;
pub const HEAP_BYTES: u64 = 4096;
/// The device address and length of the one buffer that commands may name.
pub const BUFFER: u64 = 0x7000_0000;
pub const BUFFER_BYTES: u64 = 4096;

const ARENA_BYTES: usize = 320 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub capabilities: Capabilities,
    pub backlog: usize,
    pub units: usize,
    pub first_index: u64,
    /// How far the buffer's host address is from a multiple of 8.
    pub buffer_skew: usize,
}

impl Default for Setup {
    fn default() -> Self {
        let (capabilities, first_index) = (Capabilities::SHARED_MEMORY, (1 << 32) - 3);
        Self { capabilities, backlog: 64, units: 256, first_index, buffer_skew: 0 }
    }
}

pub struct Rig<'a, F: Encode = Native> {
    pub proxy: RingProxy<'a, F>,
    pub producer: Producer<'a, F>,
    /// The ring as the producer sees it.
    pub ring: Ring<'a>,
    pub network: &'a Network,
    pub world: &'a World<'a>,
    arena: NonNull<u8>,
    buffer: NonNull<u8>,
}

impl Setup {
    pub fn run<T>(self, test: impl FnOnce(&mut Rig<'_>) -> T) -> T {
        let mut memory = vec![0; 16 * self.units + 4096];
        let allocator = StaticAllocator::new(&mut memory);
        let queues = Queues::new(&allocator, self.shape()).unwrap();
        self.run_on(&queues, &queues, test)
    }

    pub fn shape(self) -> Shape {
        let mut shape = Shape::new(1, self.units);
        shape.first_index = self.first_index;
        shape
    }

    /// The producer writes to `written`, and the proxy reads `read`.
    pub fn run_on<T>(
        self,
        written: &Queues<impl Allocator>,
        read: &Queues<impl Allocator>,
        test: impl FnOnce(&mut Rig<'_>) -> T,
    ) -> T {
        self.run_in(Native, written, read, test)
    }

    /// The same in any format.
    pub fn run_in<T, F: Encode>(
        self,
        format: F,
        written: &Queues<impl Allocator, F>,
        read: &Queues<impl Allocator, F>,
        test: impl FnOnce(&mut Rig<'_, F>) -> T,
    ) -> T {
        let mut memory = vec![0; ARENA_BYTES];
        let allocator = StaticAllocator::new(&mut memory);
        let carve = |len: u64| {
            let padded =
                allocator.allocate(Layout::from_size_align(len as usize + 64, 64).unwrap());
            Region::on_host(padded.unwrap().host.unwrap(), len as usize)
        };
        let arena = allocator.allocate(Layout::new::<[u8; 64]>()).unwrap().host.unwrap();
        let network =
            Network::new(self.capabilities, (1..PES).map(|_| carve(HEAP_BYTES)).collect());
        let mut buffer = carve(BUFFER_BYTES);
        // SAFETY: the skew is within the gap.
        buffer.host = buffer.host.map(|host| unsafe { host.add(self.buffer_skew) });
        buffer.device = Some(BUFFER);

        let (mut for_world, mut for_proxy) = (network.open().unwrap(), network.open().unwrap());
        let mut peers: Vec<Peer> = (0..PES).map(|_| Peer::default()).collect();
        let (mut blocks, heap) = ([Block::default()], HEAP_BYTES as usize);
        let mut parts = Parts::new(
            &network,
            &mut for_world,
            &allocator,
            &network,
            &mut peers,
            &mut blocks,
            heap,
        );
        (parts.teams, parts.scratch, parts.heap_align) = (2, 128, 64);
        // SAFETY: the world is dropped.
        let world = unsafe { World::new(parts, &mut Echo) }.unwrap();
        assert_eq!(world.heap().start, HEAP);

        let mut backlog: Vec<Pending> = (0..self.backlog).map(|_| Pending::default()).collect();
        let (consumer, buffers) = (read.consumer(0, format).unwrap(), [buffer]);
        // SAFETY: the endpoint is new, the buffer is reached only by pointer, and the proxy is dropped.
        let proxy = unsafe {
            RingProxy::new(
                &world,
                consumer,
                &mut for_proxy,
                Buffers::Within(&buffers),
                &mut backlog,
            )
        };
        test(&mut Rig {
            proxy: proxy.unwrap(),
            producer: written.producer(0).unwrap(),
            ring: written.ring(0).unwrap(),
            network: &network,
            world: &world,
            arena,
            buffer: buffer.host.unwrap(),
        })
    }
}

impl<F: Encode> Rig<'_, F> {
    pub fn push(&mut self, action: Action) {
        assert_eq!(self.producer.push(&action.into()), Ok(Start::Started));
    }

    /// Pushes a command whose reply goes to `slot`, and returns its token.
    pub fn ask(&mut self, slot: usize, action: Action) -> u64 {
        let token = F::expect(&self.ring, slot);
        assert_eq!(self.producer.push(&Command::new(action, Some(token))), Ok(Start::Started));
        token
    }

    pub fn answer(&self, token: u64) -> Option<Result<u64>> {
        F::answer(&self.ring, token)
    }

    /// Steps and delivers until neither gets any further.
    pub fn settle(&mut self) -> Result<Step> {
        for _ in 0..100_000 {
            let step = self.proxy.step()?;
            if !self.network.deliver(0) && step != Step::Worked {
                return Ok(step);
            }
        }
        panic!("the proxy never runs out of work");
    }

    /// How many units are in the ring, as far as a producer can tell.
    pub fn unread(&self) -> u64 {
        self.ring.descriptor.write_index() - self.ring.descriptor.read_index()
    }

    /// The index below which all is complete, and whether the alarm is raised.
    pub fn completed(&self) -> (u64, bool) {
        let completed = self.ring.status.completed.load(Acquire);
        (completed >> 1, completed & 1 == 1)
    }

    pub fn losses(&self) -> (u64, u64) {
        (self.ring.status.losses.load(Acquire), self.ring.status.lost_pe.load(Relaxed))
    }

    fn heap(&self, pe: usize) -> NonNull<u8> {
        self.world.mapped_heap(pe).unwrap_or_else(|| self.network.heap(pe))
    }

    /// Word `nth` of `pe`'s heap.
    pub fn word(&self, pe: usize, nth: u64) -> u64 {
        assert!(8 * nth < HEAP_BYTES);
        // SAFETY: the word is within the heap, and only this thread runs.
        unsafe { self.heap(pe).cast::<u64>().add(nth as usize).read() }
    }

    /// The buffer's words. The proxy cannot run while they are borrowed.
    pub fn buffer(&mut self) -> &mut [u64] {
        assert!(self.buffer.cast::<u64>().is_aligned());
        // SAFETY: the buffer has that length, and only this thread runs.
        unsafe {
            NonNull::slice_from_raw_parts(self.buffer.cast(), BUFFER_BYTES as usize / 8).as_mut()
        }
    }

    pub fn snapshot(&self) -> Vec<u8> {
        // SAFETY: the arena's first region begins at its first byte, and only this thread runs.
        unsafe { NonNull::slice_from_raw_parts(self.arena, ARENA_BYTES).as_ref() }.to_vec()
    }

    /// Where in a snapshot the heaps and the buffer are.
    pub fn writable(&self) -> impl Iterator<Item = Range<usize>> {
        let heaps = (0..PES).map(|pe| (self.heap(pe), HEAP_BYTES));
        heaps.chain([(self.buffer, BUFFER_BYTES)]).map(|(first, len)| {
            let start = first.addr().get() - self.arena.addr().get();
            start..start + len as usize
        })
    }
}

/// The offset of word `nth` of a heap.
pub fn at(nth: u64) -> u64 {
    HEAP + 8 * nth
}

pub fn store(pe: usize, nth: u64, value: u64) -> Action {
    Action::Store { pe, offset: at(nth), value, len: 8 }
}

pub fn add(pe: usize, nth: u64, value: u64) -> Action {
    let atomic = Atomic::new(AtomicOp::Add, Width::Bits64, value);
    Action::Atomic { pe, offset: at(nth), atomic, result: None }
}
