//! The consumer's side of the ring: taking elements out, and answering them.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::fence;

use farput_core::queue::format::PlainStore;
use farput_core::queue::{Format, Ring, Word};
use farput_core::{Action, Allocator, Command, Result};

use super::decode::{self, Addresses};
use super::element::{self, Element, Kind, Slot};
use super::reply::{self, Notice, Replies};
use super::requests::{Requests, UNSERVED};

/// How the consumer looks for an element, and when it flushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// It reads the valid byte without flushing first. It flushes before each put or atomic, and
    /// fences and flushes after each reply. A ring that is not coherent always uses `PrivateCopy`
    /// instead.
    #[default]
    InPlace,
    /// It flushes before each poll, and again between seeing the valid byte and copying the fields.
    PrivateCopy,
}

/// The reverse-offload format, and the state of one ring's consumer.
///
/// A [`RingProxy`](farput_core::RingProxy) serves its ten commands that are not collectives, and a
/// [`CollectiveProxy`](super::CollectiveProxy) all sixteen.
///
/// ```
/// use farput_backend_ro_mpi::format::{Element, Kind, ReverseOffload};
/// use farput_core::queue::{Queues, Shape};
/// use farput_core::{Action, StaticAllocator};
///
/// let mut memory = [0; 4096];
/// let allocator = StaticAllocator::new(&mut memory);
/// let queues = Queues::new(&allocator, Shape::new(1, 8))?;
/// let mut consumer = queues.consumer(0, ReverseOffload::new())?;
/// Element { pe: 1, src: 42, dst: 0x1000, size: 8, ..Element::new(Kind::P) }
///     .push(&mut queues.producer(0)?);
/// let store = Action::Store { pe: 1, offset: 0x1000, value: 42, len: 8 };
/// assert_eq!(consumer.pop()?, Some(store.into()));
/// # Ok::<(), farput_core::Error>(())
/// ```
#[derive(Default)]
pub struct ReverseOffload<'a> {
    polling: Polling,
    data: Option<&'a dyn Allocator>,
    bias: u64,
    pub(super) replies: Option<u64>,
    /// The collectives that have been taken from the ring, if a [`CollectiveProxy`](super::CollectiveProxy) runs them.
    pub(super) requests: Option<Requests>,
}

impl core::fmt::Debug for ReverseOffload<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("ReverseOffload").field("polling", &self.polling).finish_non_exhaustive()
    }
}

impl<'a> ReverseOffload<'a> {
    /// For producers on the CPU, whose symmetric addresses are offsets.
    pub fn new() -> Self {
        Self::default()
    }

    /// A consumer for kernels. They see the heap, whose symmetric offset is `heap_offset`, at the
    /// address `heap`, and the ring's reply slots at `replies`. Status bytes must lie within those
    /// slots.
    pub fn for_device(heap: u64, heap_offset: u64, replies: u64) -> Self {
        Self { bias: heap.wrapping_sub(heap_offset), replies: Some(replies), ..Self::default() }
    }

    /// Sets the way of polling.
    #[must_use]
    pub fn polling(self, polling: Polling) -> Self {
        Self { polling, ..self }
    }

    /// Flushes `data`, the allocator of the commands' buffers, wherever [`Polling`] says to flush.
    /// For an AMD GPU's memory, that is the HDP flush.
    #[must_use]
    pub fn flushing(self, data: &'a dyn Allocator) -> Self {
        Self { data: Some(data), ..self }
    }

    #[inline(always)]
    fn is_in_place(&self, ring: &Ring<'_>) -> bool {
        self.polling == Polling::InPlace && ring.is_coherent()
    }

    #[inline(always)]
    fn flush(&self, ring: &Ring<'_>) {
        ring.flush();
        self.data.inspect(|data| data.flush());
    }

    #[inline(always)]
    fn poll(&self, ring: &Ring<'_>, index: u64) -> Option<Element> {
        let slot = Slot::at(ring, index);
        if self.is_in_place(ring) {
            return slot.is_valid().then(|| slot.load());
        }
        self.flush(ring);
        slot.is_valid().then(|| {
            // Flushes again, since the first flush may have run before the producer wrote the
            // fields.
            self.flush(ring);
            slot.load()
        })
    }
}

impl Format for ReverseOffload<'_> {
    const UNIT_WORDS: usize = element::WORDS;
    /// A put with a signal takes three.
    const LONGEST: usize = 4;
    const DEVICE_TAG: u32 = 1;

    fn prepare(_ring: &Ring<'_>, _first_index: u64) {}

    #[inline(always)]
    fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
        self.requests.as_ref().map_or(Ok(()), Requests::check)?;
        let Some(element) = self.poll(ring, index) else { return Ok(None) };
        let addresses = Addresses { bias: self.bias, replies: Replies::of(ring, self.replies) };
        let command = match decode::command(&element, addresses)? {
            None => self.requests.as_mut().ok_or(UNSERVED)?.admit(element, addresses)?,
            command => command,
        };
        let sends = matches!(
            command.map(|command| command.action),
            Some(Action::Put { .. } | Action::Store { .. } | Action::Atomic { .. })
        );
        if sends && self.is_in_place(ring) {
            self.flush(ring);
        }
        Ok(command.map(|command| (command, 1)))
    }

    #[inline(always)]
    fn peek_store(&self, unit: &[Word], _lap: u64) -> Option<PlainStore> {
        let slot = Slot(unit.first_chunk()?);
        if self.polling != Polling::InPlace || self.data.is_some() || !slot.is_valid() {
            return None;
        }
        let Element { kind, pe, src, dst, size, status, .. } = slot.load();
        (kind == Kind::P as i32 && size == 8 && status == 0).then(|| PlainStore {
            pe: pe as u32 as usize,
            offset: dst.wrapping_sub(self.bias),
            value: src,
        })
    }

    #[inline(always)]
    fn retire(&mut self, ring: &Ring<'_>, index: u64, units: u64) {
        (0..units).for_each(|nth| Slot::at(ring, index.wrapping_add(nth)).set_valid(false));
        // Without this flush, a producer could see the read index first and set the next lap's
        // flag, which this store would then overwrite.
        ring.flush();
    }

    #[inline]
    fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>) {
        match Notice::from_token(token) {
            Notice::Collective(index) => {
                self.requests.iter_mut().for_each(|requests| requests.release(index));
            }
            Notice::Producer { status, result } => {
                reply::notify(ring, status, result, outcome);
                if let Some(data) = self.data.filter(|_| self.is_in_place(ring)) {
                    // Drains the CPU's write-combining buffers, so that the flush finds the data.
                    fence(SeqCst);
                    data.flush();
                }
            }
        }
    }
}
