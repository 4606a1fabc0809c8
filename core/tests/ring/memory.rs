//! What rings ask of their allocator, and where they put things.

use std::alloc::Layout;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farput_core::queue::{Native, QueueDesc, QueueDescProxy, Queues, Shape};
use farput_core::{Allocator, Error, Region, Result, StaticAllocator};

use crate::store;

/// How far above the host's address the pretended device sees the same byte.
const DEVICE: u64 = 1 << 60;

/// Counts live regions, and gives each a device address.
struct Counting<'a> {
    inner: StaticAllocator<'a>,
    live: AtomicUsize,
    on_host: bool,
}

impl<'a> Counting<'a> {
    fn new(memory: &'a mut [u8]) -> Self {
        Self { inner: StaticAllocator::new(memory), live: AtomicUsize::new(0), on_host: true }
    }
}

// SAFETY: the memory is the inner allocator's, and no device exists to use the other address.
unsafe impl Allocator for Counting<'_> {
    fn allocate(&self, layout: Layout) -> Result<Region> {
        let mut region = self.inner.allocate(layout)?;
        region.device = region.host.map(|host| DEVICE + host.addr().get() as u64);
        region.host = region.host.filter(|_| self.on_host);
        self.live.fetch_add(1, Relaxed);
        Ok(region)
    }

    unsafe fn release(&self, _: Region) {
        self.live.fetch_sub(1, Relaxed);
    }
}

/// # Safety
///
/// `address` is that of a live descriptor, which nobody is changing.
unsafe fn words_at(address: u64) -> [u64; 16] {
    // SAFETY: the caller vouches for the 128 bytes.
    unsafe { ((address - DEVICE) as *const [u64; 16]).read() }
}

#[test]
fn descriptors_are_a_zeroed_array_of_128_bytes_each() {
    assert_eq!((size_of::<QueueDesc>(), align_of::<QueueDesc>()), (128, 64));
    let mut memory = [0xff; 1024];
    let allocator = Counting::new(&mut memory[1..]);
    let proxy = QueueDescProxy::new(&allocator, 3).unwrap();
    let first = proxy.region().device.unwrap();
    assert_eq!((proxy.descriptors().len(), proxy.region().len, first % 64), (3, 384, 0));
    for (index, descriptor) in proxy.descriptors().iter().enumerate() {
        let address = first + 128 * index as u64;
        assert_eq!(proxy.device_address(index), Some(address));
        assert_eq!(std::ptr::from_ref(descriptor) as u64, address - DEVICE);
        // SAFETY: the proxy is alive.
        assert_eq!(unsafe { words_at(address) }, [0; 16]);
    }
    assert_eq!([3, usize::MAX].map(|index| proxy.device_address(index)), [None; 2]);
    drop(proxy);
    assert_eq!(allocator.live.load(Relaxed), 0);
}

#[test]
fn the_read_index_is_at_byte_0_and_the_write_index_at_byte_64() {
    let mut memory = [0; 8192];
    let allocator = Counting::new(&mut memory);
    let queues = Queues::<_, Native>::new(&allocator, Shape::new(2, 8)).unwrap();
    let (mut producer, mut consumer) =
        (queues.producer(1).unwrap(), queues.consumer(1, Native).unwrap());
    (0..5).for_each(|nth| _ = producer.push(&store(nth)).unwrap());
    (0..2).for_each(|_| _ = consumer.pop().unwrap());
    let [unused, used] = [0, 1].map(|ring| {
        // SAFETY: the rings are alive, and only this thread uses them.
        unsafe { words_at(queues.device_addresses(ring).unwrap().descriptor) }
    });
    assert_eq!(used, [2, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(unused, [0; 16]);
    assert_eq!(queues.consumer(0, Native).unwrap().pop(), Ok(None));
    assert!([2, usize::MAX].iter().all(|&ring| queues.device_addresses(ring).is_none()));
}

#[test]
fn running_out_of_memory_at_any_point_gives_everything_back() {
    let outcomes = (0..24).map(|lines| {
        let mut memory = vec![0; 128 * lines];
        let allocator = Counting::new(&mut memory);
        let outcome = Queues::<_, Native>::new(&allocator, Shape::new(1, 16)).map(drop);
        assert!(matches!(outcome, Ok(()) | Err(Error::Limit { .. })));
        assert_eq!(allocator.live.load(Relaxed), 0);
        outcome.is_ok()
    });
    let outcomes: Vec<bool> = outcomes.collect();
    assert!(outcomes.is_sorted() && !outcomes[0] && outcomes[23]);
}

#[test]
fn impossible_shapes_and_memory_are_refused() {
    let mut memory = [0; 8192];
    let mut allocator = Counting::new(&mut memory);
    let (most, fine) = (usize::MAX, 8);
    for (rings, units, replies) in [
        (0, fine, fine),
        (most, fine, fine),
        (1, 0, fine),
        (1, 2, fine),
        (1, 24, fine),
        (1, 1 << 31, fine),
        (1, fine, 0),
        (1, fine, 65_537),
    ] {
        let mut shape = Shape::new(rings, units);
        shape.replies = replies;
        let outcome = Queues::<_, Native>::new(&allocator, shape).map(drop);
        assert!(matches!(outcome, Err(Error::Invalid { .. })), "{shape:?} gave {outcome:?}");
    }
    for count in [0, most] {
        assert!(matches!(QueueDescProxy::new(&allocator, count), Err(Error::Invalid { .. })));
    }
    allocator.on_host = false;
    let error = QueueDescProxy::new(&allocator, 1).err().unwrap();
    assert!(error.to_string().contains("the CPU can reach"));
    assert_eq!(allocator.live.load(Relaxed), 0);
}
