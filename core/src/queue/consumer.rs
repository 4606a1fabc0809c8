//! The consumer of a ring.

use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::slice::ChunksExact;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::format::{PlainPut, PlainStore};
use super::{Fault, Format, Ring, Word};
use crate::memory::claim;
use crate::route::Window;
use crate::{Action, Command, Error, Result};

/// Takes commands out of a ring. A [`RingProxy`](crate::RingProxy) is built on one.
#[derive(Debug)]
pub struct Consumer<'q, F> {
    ring: Ring<'q>,
    format: F,
    /// The consumer's own copies of what it publishes. Shared memory is never read back.
    index: u64,
    published: u64,
    completed: u64,
    alarmed: bool,
    losses: u64,
}

impl<'q, F: Format> Consumer<'q, F> {
    pub(super) fn new(ring: Ring<'q>, format: F, index: u64) -> Self {
        Self { ring, format, index, published: index, completed: index, alarmed: false, losses: 0 }
    }

    /// Takes the next command, if all of it is there. Its space is given back in batches: when an
    /// eighth of the ring has been taken, and when the ring is found empty.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Command>> {
        let mut plain = None;
        self.take_stores(1, |store| plain.replace(*store).is_none());
        let Some(PlainStore { pe, offset, value }) = plain else { return self.pop_any() };
        self.release_batch(false);
        Ok(Some(Action::Store { pe, offset, value, len: 8 }.into()))
    }

    /// Out of line, so that the commonest command reaches the caller in registers.
    #[inline(never)]
    fn pop_any(&mut self) -> Result<Option<Command>> {
        self.refresh();
        let command = self.next()?;
        self.release_batch(command.is_none());
        Ok(command)
    }

    #[inline(always)]
    fn release_batch(&mut self, is_empty: bool) {
        if is_empty || self.index.wrapping_sub(self.published) >= self.ring.units() / 8 {
            self.release();
        }
    }

    /// Its format's state, and its ring's memory.
    #[inline]
    pub fn format(&mut self) -> (&mut F, &Ring<'q>) {
        (&mut self.format, &self.ring)
    }

    #[inline(always)]
    pub(crate) fn refresh(&self) {
        self.ring.flush();
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> u64 {
        self.index
    }

    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<Command>> {
        let Some((command, units)) = self.format.read(&self.ring, self.index)? else {
            return Ok(None);
        };
        self.advance(units);
        Ok(Some(command))
    }

    /// Takes up to `most` plain stores, while `accept` returns true. Returns how many.
    #[inline(always)]
    pub(crate) fn take_stores(
        &mut self,
        most: usize,
        accept: impl FnMut(&PlainStore) -> bool,
    ) -> usize {
        let lap = self.ring.lap(self.index);
        let stores =
            self.upcoming(most, F::STORE_UNITS).map_while(|unit| self.format.peek_store(unit, lap));
        let taken = stores.take_while(accept).count();
        self.advance_run(taken, F::STORE_UNITS)
    }

    /// Takes plain stores for as long as they go to aligned words of `window`, and lists their
    /// addresses and values in `run`. Returns how many. This loop bounds the rate of small puts.
    #[inline(always)]
    pub(crate) fn take_words(
        &mut self,
        window: &Window,
        run: &mut [MaybeUninit<(NonNull<u8>, u64)>],
    ) -> usize {
        let (lap, mut taken) = (self.ring.lap(self.index), 0);
        for (unit, entry) in self.upcoming(run.len(), F::STORE_UNITS).zip(run) {
            let Some((word, value)) = self.format.peek_word(unit, lap, window.pe, window.start)
            else {
                break;
            };
            let Some(target) = window.word(word) else { break };
            claim(target);
            entry.write((target, value));
            taken += 1;
        }
        self.advance_run(taken, F::STORE_UNITS)
    }

    /// Takes up to `most` plain puts, for as long as `accept` does. Returns how many.
    #[inline(always)]
    pub(crate) fn take_puts(
        &mut self,
        most: usize,
        accept: impl FnMut(&PlainPut) -> bool,
    ) -> usize {
        let lap = self.ring.lap(self.index);
        let puts =
            self.upcoming(most, F::PUT_UNITS).map_while(|unit| self.format.peek_put(unit, lap));
        let taken = puts.take_while(accept).count();
        self.advance_run(taken, F::PUT_UNITS)
    }

    /// Where the next `most` commands of `units` each would be, up to the end of the ring.
    #[inline(always)]
    fn upcoming(&self, most: usize, units: usize) -> ChunksExact<'q, Word> {
        // Non-coherent memory has no fast path, since it may need a flush between reading a unit's
        // flag and its fields.
        let most = if self.ring.is_coherent() { most } else { 0 };
        self.ring.run(self.index, most * units, F::UNIT_WORDS).chunks_exact(units * F::UNIT_WORDS)
    }

    #[inline(always)]
    fn advance_run(&mut self, count: usize, units: usize) -> usize {
        if count > 0 {
            self.advance((count * units) as u64);
        }
        count
    }

    #[inline(always)]
    fn advance(&mut self, units: u64) {
        self.format.retire(&self.ring, self.index, units);
        self.index = self.index.wrapping_add(units);
    }

    /// Gives the space of all commands taken so far back to the producers.
    #[inline]
    pub(crate) fn release(&mut self) {
        if self.published != self.index {
            self.published = self.index;
            // Orders our reads of the space before a producer's next writes to it.
            self.ring.descriptor.read_index.store(self.index, Release);
            self.format.publish(&self.ring, self.index);
            self.ring.flush();
        }
    }

    #[inline]
    pub(crate) fn reply(&mut self, token: u64, outcome: Result<u64>) {
        self.format.reply(&self.ring, token, outcome);
        self.ring.flush();
    }

    /// Tells the producers that all commands below `index` are complete.
    #[inline]
    pub(crate) fn complete(&mut self, index: u64) {
        if index.wrapping_sub(self.completed) as i64 > 0 {
            self.completed = index;
            self.publish_completed();
        }
    }

    #[inline]
    fn publish_completed(&self) {
        // A producer that sees this value also sees the commands' effects, and the details of any
        // alarm.
        self.ring.status.completed.store(self.completed << 1 | u64::from(self.alarmed), Release);
        self.ring.flush();
    }

    fn raise_alarm(&mut self) {
        // A flush does not order the writes that it carries, so flush the details before setting
        // the alarm.
        self.ring.flush();
        self.alarmed = true;
        self.publish_completed();
    }

    pub(crate) fn report_failures(&mut self, count: usize, pe: usize) {
        self.ring.status.failed_pe.store(pe as u64, Relaxed);
        self.ring.flush();
        self.ring.status.failures.store(count as u64, Release);
        self.raise_alarm();
    }

    pub(crate) fn report_drops(&mut self, count: usize, unacknowledged: Option<usize>) {
        self.ring.status.drops.store(count as u64, Relaxed);
        self.ring.flush();
        self.ring.status.dropped_pe.store(unacknowledged.map_or(0, |pe| pe as u64 + 1), Release);
        self.ring.flush();
    }

    pub(crate) fn report_loss(&mut self, pe: usize) {
        self.losses += 1;
        self.ring.status.lost_pe.store(pe as u64, Relaxed);
        self.ring.flush();
        self.ring.status.losses.store(self.losses, Release);
        self.raise_alarm();
    }

    pub(crate) fn report_fault(&mut self, index: u64, error: Error) {
        self.ring.status.set_fault(&Fault { index, error });
        self.raise_alarm();
    }

    #[inline]
    pub(crate) fn is_halted(&self) -> bool {
        self.ring.status.halt.load(Acquire) != 0
    }
}
