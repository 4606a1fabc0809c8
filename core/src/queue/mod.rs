//! Rings of commands: many producers, one consumer, any [`Allocator`], any [`Format`].
//!
//! A producer reserves space with one atomic, writes its command, and is done: producers never
//! wait for each other. The consumer takes commands in the order of reservation, so one that is
//! half written holds back those behind it, but never blocks the consumer's thread.
//!
//! [`Queues`] owns the memory. [`mod@format`] explains how to add a format, and [`native`] is the one to
//! read first.

pub mod aql;
mod consumer;
mod descriptor;
mod endpoint;
pub mod format;
pub mod layout;
pub mod native;
mod producer;
pub mod status;

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::error::{fits, require};
use crate::{Allocator, Error, Region, Result, Visibility};
pub use consumer::Consumer;
pub use descriptor::{QueueDesc, QueueDescProxy};
pub use endpoint::RingEndpoint;
pub use format::{Encode, Format, Ring};
pub use native::Native;
pub use producer::Producer;
pub use status::Fault;
use status::Status;

cfg_if::cfg_if! {
    if #[cfg(loom)] {
        /// One word of a ring.
        pub use loom::sync::atomic::AtomicU64 as Word;
    } else {
        /// One word of a ring.
        pub use core::sync::atomic::AtomicU64 as Word;
    }
}

/// The bits of `Status::roles`.
const CONSUMER: u64 = 1;
const SHARED_PRODUCER: u64 = 2;
const SOLE_PRODUCER: u64 = 4;

/// The size of a set of rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// How many rings.
    pub rings: usize,
    /// How many of the format's units each holds (for [`Native`], cells of 16 bytes): a power of two.
    pub units: usize,
    /// How many reply slots of 16 bytes each has, at most 65,536. A [`RingEndpoint`] takes 8. It is
    /// 64 at first.
    pub replies: usize,
    /// Where the counters start: 0, except to test them far from 0.
    pub first_index: u64,
}

impl Shape {
    /// `rings` rings of `units` each.
    pub const fn new(rings: usize, units: usize) -> Self {
        Self { rings, units, replies: 64, first_index: 0 }
    }

    /// `rings` rings of as many of `F`'s units as fit in `bytes` each, but at least one command.
    pub fn within<F: Format>(rings: usize, bytes: usize) -> Self {
        Self::new(rings, 1 << (bytes / (8 * F::UNIT_WORDS)).max(F::LONGEST).ilog2())
    }
}

/// Where a device finds the parts of one ring.
#[derive(Clone, Copy, Debug)]
pub struct DeviceAddresses {
    /// Its [`QueueDesc`].
    pub descriptor: u64,
    /// Its [`Status`].
    pub status: u64,
    /// Its first unit.
    pub words: u64,
    /// [`Ring::replies`].
    pub replies: u64,
    /// [`Ring::counters`].
    pub counters: u64,
}

/// An array in an allocator's memory, which it releases when dropped.
#[derive(Debug)]
struct Array<A: Allocator, T> {
    allocator: A,
    region: Region,
    len: usize,
    values: PhantomData<T>,
}

impl<A: Allocator, T> Array<A, T> {
    /// `T` holds only atomics, since a device may write to it.
    fn new(allocator: A, len: usize, value: impl Fn() -> T) -> Result<Self> {
        let layout = Layout::array::<T>(len).and_then(|layout| layout.align_to(128));
        let region = allocator
            .allocate(layout.or(Err(Error::Invalid { rule: "a ring must fit in memory" }))?)?;
        let mut array = Self { allocator, region, len: 0, values: PhantomData };
        let first = region
            .host
            .ok_or(Error::Invalid { rule: "a ring needs memory that the CPU can reach" })?;
        // SAFETY: the region was allocated for `len` values, and nobody else knows of it yet.
        (0..len).for_each(|index| unsafe { first.cast::<T>().add(index).write(value()) });
        array.len = len;
        Ok(array)
    }

    #[inline]
    fn values(&self) -> &[T] {
        let first = self.region.host.map_or(NonNull::dangling(), NonNull::cast);
        // SAFETY: `new` wrote `len` values, and the region lives as long as `self`.
        unsafe { NonNull::slice_from_raw_parts(first, self.len).as_ref() }
    }

    fn device_address(&self, index: usize) -> Option<u64> {
        let first = self.region.device.filter(|_| index < self.len)?;
        Some(first + (index * size_of::<T>()) as u64)
    }
}

impl<A: Allocator, T> Drop for Array<A, T> {
    fn drop(&mut self) {
        // SAFETY: the region is this allocator's, and all that borrowed it is gone.
        unsafe { self.allocator.release(self.region) }
    }
}

/// A set of rings of format `F` in the memory of allocator `A`.
///
/// ```
/// use farput_core::queue::{Native, Queues, Shape};
/// use farput_core::{Action, Command, Peers, Start, StaticAllocator};
///
/// let mut memory = [0; 4096];
/// let allocator = StaticAllocator::new(&mut memory);
/// let queues = Queues::<_, Native>::new(&allocator, Shape::new(1, 64))?;
/// let mut consumer = queues.consumer(0, Native)?;
/// let command = Command::from(Action::Fence(Peers::All));
/// assert_eq!(queues.producer(0)?.push(&command)?, Start::Started);
/// assert_eq!(consumer.pop()?, Some(command));
/// # Ok::<(), farput_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Queues<A: Allocator, F = Native> {
    descriptors: QueueDescProxy<A>,
    statuses: Array<A, Status>,
    words: Array<A, Word>,
    /// For each ring, its format's counters and then its reply slots.
    replies: Array<A, Word>,
    shape: Shape,
    format: PhantomData<fn() -> F>,
}

impl<A: Allocator + Clone, F: Format> Queues<A, F> {
    /// Allocates empty rings.
    pub fn new(allocator: A, shape: Shape) -> Result<Self> {
        require((1..=1024).contains(&shape.rings), "the number of rings must be from 1 to 1024")?;
        let sized = shape.units.is_power_of_two() && (F::LONGEST..=1 << 30).contains(&shape.units);
        require(
            sized,
            "a ring's size must be a power of two that holds the longest command, up to 2^30 units",
        )?;
        require((1..=1 << 16).contains(&shape.replies), "a ring has from 1 to 65,536 reply slots")?;
        let words =
            |each: usize| Array::new(allocator.clone(), shape.rings * each, || Word::new(0));
        let queues = Self {
            descriptors: QueueDescProxy::starting_at(
                allocator.clone(),
                shape.rings,
                shape.first_index,
            )?,
            statuses: Array::new(allocator.clone(), shape.rings, || {
                Status::new(shape.first_index)
            })?,
            words: words(shape.units * F::UNIT_WORDS)?,
            replies: words(F::COUNTER_WORDS + 2 * shape.replies)?,
            shape,
            format: PhantomData,
        };
        (0..shape.rings).try_for_each(|index| {
            queues.ring(index).map(|ring| F::prepare(&ring, shape.first_index))
        })?;
        allocator.flush();
        Ok(queues)
    }
}

impl<A: Allocator, F: Format> Queues<A, F> {
    /// Their size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    fn reply_words(&self) -> usize {
        F::COUNTER_WORDS + 2 * self.shape.replies
    }

    /// The memory of ring `index`.
    pub fn ring(&self, index: usize) -> Result<Ring<'_>> {
        fits(index.saturating_add(1), self.shape.rings)?;
        let (words, replies) = (self.shape.units * F::UNIT_WORDS, self.reply_words());
        let flushed = self.words.region.visibility == Visibility::Flushed;
        Ok(Ring::new(
            &self.descriptors.descriptors()[index],
            &self.statuses.values()[index],
            &self.words.values()[index * words..][..words],
            self.shape.units,
            self.replies.values()[index * replies..][..replies].split_at(F::COUNTER_WORDS),
            flushed.then_some(&self.words.allocator as &dyn Allocator),
        ))
    }

    /// Where a device finds ring `index`, if it can reach it.
    pub fn device_addresses(&self, index: usize) -> Option<DeviceAddresses> {
        Some(DeviceAddresses {
            descriptor: self.descriptors.device_address(index)?,
            status: self.statuses.device_address(index)?,
            words: self.words.device_address(index * self.shape.units * F::UNIT_WORDS)?,
            replies: self.replies.device_address(index * self.reply_words() + F::COUNTER_WORDS)?,
            counters: self.replies.device_address(index * self.reply_words())?,
        })
    }

    /// The consumer of ring `index`. A ring only ever has one.
    pub fn consumer(&self, index: usize, format: F) -> Result<Consumer<'_, F>> {
        let ring = self.ring(index)?;
        require(
            ring.status.roles.fetch_or(CONSUMER, AcqRel) & CONSUMER == 0,
            "a ring has only one consumer",
        )?;
        Ok(Consumer::new(ring, format, self.shape.first_index))
    }

    /// Why ring `index` has stopped, if it has.
    pub fn fault(&self, index: usize) -> Result<Option<Fault>> {
        Ok(self.ring(index)?.status.fault())
    }
}

impl<A: Allocator, F: Encode> Queues<A, F> {
    /// A producer for CPU threads. A ring takes either any number of these, or kernels.
    pub fn producer(&self, index: usize) -> Result<Producer<'_, F>> {
        self.producer_as(index, SHARED_PRODUCER, SOLE_PRODUCER)
    }

    /// The only producer that ring `index` will have. It reserves without an atomic exchange, which
    /// would stall each time until the previous command's cache line came back from the consumer.
    pub fn sole_producer(&self, index: usize) -> Result<Producer<'_, F, false>> {
        self.producer_as(index, SOLE_PRODUCER, SOLE_PRODUCER | SHARED_PRODUCER)
    }

    fn producer_as<const SHARED: bool>(
        &self,
        index: usize,
        role: u64,
        excluded_roles: u64,
    ) -> Result<Producer<'_, F, SHARED>> {
        let ring = self.ring(index)?;
        let taken = ring.status.roles.fetch_update(AcqRel, Acquire, |roles| {
            (roles & excluded_roles == 0).then_some(roles | role)
        });
        require(taken.is_ok(), "a ring with a sole producer has no other")?;
        Ok(Producer::new(ring))
    }
}
