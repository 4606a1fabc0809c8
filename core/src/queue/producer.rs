//! The producer for CPU threads.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Waker;

use super::{Encode, Ring};
use crate::{Command, Result, Start};

/// How far ahead a producer prefetches the ring's cache lines. Each reservation waits for the
/// writes before it, so without this every new line would cost a trip to the consumer's core.
const CLAIM_AHEAD_WORDS: usize = 128;

/// Writes commands into a ring. Each thread clones its own.
///
/// One that is not `SHARED` is its ring's only producer, and cannot be cloned.
#[derive(Debug)]
pub struct Producer<'q, F, const SHARED: bool = true> {
    pub(super) ring: Ring<'q>,
    /// The read index as last seen. It may lag, and is read afresh only when the ring looks full.
    read_index: u64,
    consumer: Option<Waker>,
    format: PhantomData<fn() -> F>,
}

impl<F> Clone for Producer<'_, F> {
    fn clone(&self) -> Self {
        Self { consumer: self.consumer.clone(), ..*self }
    }
}

impl<'q, F: Encode, const SHARED: bool> Producer<'q, F, SHARED> {
    pub(super) fn new(ring: Ring<'q>) -> Self {
        Self { ring, read_index: ring.descriptor.read_index(), consumer: None, format: PhantomData }
    }

    /// Sets the waker for a consumer that sleeps until the doorbell rings.
    #[must_use]
    pub fn waking(self, consumer: Waker) -> Self {
        Self { consumer: Some(consumer), ..self }
    }

    /// Its ring's memory.
    pub fn ring(&self) -> &Ring<'q> {
        &self.ring
    }

    /// Writes a command, or says `Busy` if the ring is full. A field too wide for the format is an
    /// error.
    #[inline(always)]
    pub fn push(&mut self, command: &Command) -> Result<Start> {
        let units = F::units(command)?;
        let Some(index) = self.reserve(units) else { return Ok(Start::Busy) };
        F::write(&self.ring, index, command);
        let ahead = index.wrapping_add(CLAIM_AHEAD_WORDS.div_ceil(F::UNIT_WORDS) as u64);
        // Prefetches only free space, so as not to take unread commands out of the consumer's
        // cache.
        if ahead.wrapping_sub(self.read_index) < self.ring.units() {
            self.ring.claim(ahead, F::UNIT_WORDS);
        }
        self.announce(index.wrapping_add(units).wrapping_sub(1));
        Ok(Start::Started)
    }

    /// Lets the consumer see what was written, up to the unit `last`.
    #[inline(always)]
    pub fn announce(&self, last: u64) {
        self.ring.flush();
        if F::HAS_DOORBELL {
            // In memory that is not coherent the consumer's `ASLEEP` may not be visible, so always wake it.
            let asleep = self.ring.status.ring_doorbell(last) || !self.ring.is_coherent();
            if asleep {
                self.wake();
            }
        }
    }

    #[cold]
    pub(super) fn wake(&self) {
        self.consumer.iter().for_each(Waker::wake_by_ref);
    }

    /// Reserves `units`, if there is room. The caller must then write them, or the ring stalls
    /// there.
    #[inline(always)]
    pub fn reserve(&mut self, units: u64) -> Option<u64> {
        let (descriptor, capacity) = (self.ring.descriptor, self.ring.units());
        // Signed, since a stale `index` may be behind the read index; the exchange then fails.
        let fits = |index: u64, read: u64| {
            index.wrapping_add(units).wrapping_sub(read) as i64 <= capacity as i64
        };
        let mut index = descriptor.write_index.load(Relaxed);
        loop {
            if !fits(index, self.read_index) {
                // Acquires the consumer's reads of the space, so that our writes follow them.
                self.read_index = descriptor.read_index();
                if !fits(index, self.read_index) {
                    self.ring.flush();
                    return None;
                }
            }
            if !SHARED {
                descriptor.write_index.store(index.wrapping_add(units), Relaxed);
                return Some(index);
            }
            match descriptor.write_index.compare_exchange_weak(
                index,
                index.wrapping_add(units),
                Relaxed,
                Relaxed,
            ) {
                Ok(_) => return Some(index),
                Err(current) => index = current,
            }
        }
    }
}
