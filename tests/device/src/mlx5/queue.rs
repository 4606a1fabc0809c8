//! The NIC's side of one queue pair. It does the worst that a NIC may: it reads entries and their
//! data as late as it can, and lets writes pass all earlier entries, as under adaptive routing.

use std::alloc::Layout;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use farput::farput_core::{Allocator, Region, Result};
use farput::gpu::mlx5::{Keyed, Pair};
use farput_backend_ipc::SharedMemory;

use super::memory::{Checked, Memory};
use super::request::{Request, Verb, Violation, require};

pub const LOCAL_OPERATION: u8 = 0x02;
pub const LOCAL_PROTECTION: u8 = 0x04;
pub const FLUSHED: u8 = 0x05;
pub const REMOTE_ACCESS: u8 = 0x13;
pub const RETRIES_EXCEEDED: u8 = 0x15;

const DOORBELL_STEP: usize = 0x100;
/// The most entries in one step. It is no multiple of a warp.
const BATCH: u64 = 200;

/// How the NICs behave.
#[derive(Clone, Copy, Debug)]
pub struct Behaviour {
    /// How many device contexts each PE has queue pairs for.
    pub contexts: usize,
    /// The size of a send queue, and the count at which it starts.
    pub slots: u32,
    pub first: u64,
    pub largest: u32,
    /// How long entries wait after their doorbell.
    pub delay: Duration,
    /// How long an entry is sent again and again, if nothing answers.
    pub retries: Duration,
    /// Whether writes are placed in order.
    pub ordered_writes: bool,
    /// Entries that are addressed to this PE are not executed yet.
    pub stalled: Option<usize>,
    /// The entry to this PE with this number, from 0, ends with this syndrome.
    pub failing: Option<(usize, u64, u8)>,
}

impl Default for Behaviour {
    fn default() -> Self {
        let delay = Duration::ZERO;
        Self {
            contexts: 1,
            slots: 1024,
            first: 0,
            largest: 10_000,
            delay,
            retries: Duration::from_millis(50),
            ordered_writes: false,
            stalled: None,
            failing: None,
        }
    }
}

/// What the NICs have seen.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Inline writes, writes, reads, fetch-adds and compare-and-swaps.
    pub executed: [u64; 5],
    pub fenced: u64,
    /// Doorbells that are rung faster than the model polls count as one or two.
    pub doorbells: u64,
    /// The most entries that one pair has had waiting.
    pub longest_queue: u64,
    /// If it is asked for, the length of each write, in the order in which they were placed.
    pub writes: Option<Vec<usize>>,
    pub violations: Vec<String>,
}

pub struct Queue {
    pub pair: Pair,
    from: usize,
    pub to: usize,
    /// Whether nothing answers its packets.
    pub is_cut: bool,
    /// How many entries have been announced by a doorbell, completed, and taken by the poller.
    rung: u64,
    done: u64,
    taken: u64,
    waiting_since: Option<Instant>,
    pub failed: bool,
    pages: (SharedMemory, Region),
}

impl Queue {
    pub fn new(
        from: usize,
        to: usize,
        number: u32,
        heap: Keyed,
        behaviour: &Behaviour,
    ) -> Result<Self> {
        let (slots, first, allocator) =
            (behaviour.slots as usize, behaviour.first, SharedMemory::new());
        // As with the real driver, each queue is on pages of its own.
        let page = super::page_size();
        let completions = (64 * slots).next_multiple_of(page);
        let records = completions + (2 * 64 * slots).next_multiple_of(page);
        let layout = Layout::from_size_align(records + page, page).expect("it is small");
        let region = allocator.allocate(layout)?;
        // SAFETY: each offset is within the new region.
        let at = |offset: usize| unsafe { region.host.expect("it is mapped").add(offset) };
        let pair = Pair {
            number,
            entries: at(0).cast(),
            slots: behaviour.slots,
            completions: at(completions).cast(),
            completion_slots: 2 * behaviour.slots,
            send_record: at(records + 4).cast(),
            completion_record: at(records + 64).cast(),
            doorbell: at(records + 0x800).cast(),
            doorbell_step: DOORBELL_STEP as u32,
            heap,
        };
        // SAFETY: as above, and nobody else has seen the region.
        unsafe {
            (0..2 * slots).for_each(|slot| at(completions + 64 * slot + 63).write(0xf0));
            pair.send_record.write((first as u32 & 0xffff).to_be());
            pair.completion_record.write((first as u32 & 0xff_ffff).to_be());
        }
        let (rung, done, taken, pages) = (first, first, first, (allocator, region));
        Ok(Self {
            pair,
            from,
            to,
            is_cut: false,
            rung,
            done,
            taken,
            waiting_since: None,
            failed: false,
            pages,
        })
    }

    fn word(&self, array: std::ptr::NonNull<u64>, index: u64) -> &AtomicU64 {
        // SAFETY: callers stay within the pair's arrays, which live as long as `self`.
        unsafe { array.add(index as usize).cast().as_ref() }
    }

    fn record(&self, record: std::ptr::NonNull<u32>) -> u64 {
        // SAFETY: the records live as long as `self`.
        u32::from_be(unsafe { record.cast::<AtomicU32>().as_ref() }.load(Acquire)).into()
    }

    fn slot(&self, index: u64) -> [u8; 64] {
        let first = 8 * (index % u64::from(self.pair.slots));
        let load = |nth: usize| self.word(self.pair.entries, first + nth as u64).load(Relaxed);
        bytemuck::cast::<[u64; 8], _>(std::array::from_fn(load))
    }

    /// Learns of new entries only from doorbells. An entry that is in the doorbell record alone is
    /// not executed.
    fn listen(&mut self, tally: &mut Tally) -> Result<(), Violation> {
        for register in [0, DOORBELL_STEP as u64 / 8] {
            let register = self.word(self.pair.doorbell, register);
            if register.load(Relaxed) == 0 {
                continue;
            }
            let rang = register.swap(0, Acquire).to_ne_bytes();
            tally.doorbells += 1;
            let ahead = u16::from_be_bytes([rang[1], rang[2]]).wrapping_sub(self.rung as u16);
            // The other register may have been read first, and have held a later one.
            if ahead >= 0x8000 {
                continue;
            }
            self.rung += u64::from(ahead) + 1;
            let recorded = self.record(self.pair.send_record);
            require(recorded >> 16 == 0, "the send record has 16 bits")?;
            let recorded = self.rung + (recorded.wrapping_sub(self.rung) & 0xffff);
            let room = self.done + u64::from(self.pair.slots);
            require(recorded <= room, "the record covers the doorbell, and overruns no entry")?;
            let last = self.slot(self.rung - 1);
            require(last[..8] == rang, "a doorbell is the start of the last entry")?;
            tally.longest_queue = tally.longest_queue.max(self.rung - self.done);
        }
        Ok(())
    }

    fn complete(&mut self, syndrome: Option<u8>) {
        let slots = u64::from(self.pair.completion_slots);
        let first = 8 * (self.done % slots);
        let opcode: u64 = if syndrome.is_some() { 13 } else { 0 };
        let counters = u64::from(self.pair.number) << 32 | (self.done & 0xffff) << 16;
        let last = counters | opcode << 4 | (self.done / slots % 2);
        let syndrome = u64::from(syndrome.unwrap_or(0));
        self.word(self.pair.completions, first + 6).store(syndrome.to_be(), Relaxed);
        self.word(self.pair.completions, first + 7).store(last.to_be(), Release);
        self.done += 1;
    }

    fn check_room(&mut self, end: u64) -> Result<(), Violation> {
        let record = self.record(self.pair.completion_record);
        self.taken += record.wrapping_sub(self.taken) & 0xff_ffff;
        require(record >> 24 == 0, "the completion record has 24 bits")?;
        require(self.taken <= self.done, "the completion record only follows completions")?;
        require(end - self.taken <= self.pair.completion_slots.into(), "completions have room")
    }

    /// The next entries that can be executed, and the syndrome of the one after them if that fails.
    fn admit(
        &mut self,
        memory: &Memory,
        behaviour: &Behaviour,
    ) -> Result<(Vec<Checked>, Option<u8>), Violation> {
        let (end, mut batch) = (self.rung.min(self.done + BATCH), Vec::new());
        self.check_room(end)?;
        for index in self.done..end {
            let request = Request::parse(&self.slot(index), index, self.pair.number)?;
            require(request.len <= behaviour.largest as usize, "no message is too long")?;
            if let Some((to, nth, syndrome)) = behaviour.failing
                && (to, behaviour.first + nth) == (self.to, index)
            {
                return Ok((batch, Some(syndrome)));
            }
            let Some(checked) = memory.check(request, self.from, self.to)? else { break };
            batch.push(checked);
        }
        Ok((batch, None))
    }

    fn work(
        &mut self,
        memory: &Memory,
        behaviour: &Behaviour,
        tally: &mut Tally,
    ) -> Result<(), Violation> {
        self.listen(tally)?;
        if self.failed || self.rung == self.done || behaviour.stalled == Some(self.to) {
            return Ok(());
        }
        let wait = if self.is_cut { behaviour.retries } else { behaviour.delay };
        if self.waiting_since.get_or_insert_with(Instant::now).elapsed() < wait {
            return Ok(());
        }
        self.waiting_since = None;
        if self.is_cut {
            self.fail(RETRIES_EXCEEDED);
            return Ok(());
        }
        let (batch, syndrome) = self.admit(memory, behaviour)?;
        // It is the same NIC that executes the atomics of that network.
        let _turn = farput_test_support::mixed::ATOMICS.lock();
        for checked in worst_order(&batch, behaviour.ordered_writes) {
            // SAFETY: `memory` is borrowed, so nothing is deregistered.
            unsafe { checked.execute() };
            if let Some(writes) = tally.writes.as_mut().filter(|_| !checked.request.fetches()) {
                writes.push(checked.request.len);
            }
        }
        for Checked { request, .. } in &batch {
            let kind = match request.verb {
                Verb::Inline(_) => 0,
                Verb::Write(_) => 1,
                Verb::Read(_) => 2,
                Verb::FetchAdd { .. } => 3,
                Verb::CompareSwap { .. } => 4,
            };
            tally.executed[kind] += 1;
            tally.fenced += u64::from(request.fenced);
            self.complete(None);
        }
        syndrome.inspect(|&syndrome| self.fail(syndrome));
        Ok(())
    }

    fn fail(&mut self, syndrome: u8) {
        self.failed = true;
        self.complete(Some(syndrome));
    }

    /// Does a bounded amount of work, and says whether anything completed.
    pub fn step(&mut self, memory: &Memory, behaviour: &Behaviour, tally: &mut Tally) -> bool {
        let before = self.done;
        if let Err(rule) = self.work(memory, behaviour, tally) {
            let (from, to, index) = (self.from, self.to, self.done);
            tally.violations.push(format!("not so from {from} to {to} at entry {index}: {rule}"));
            self.fail(LOCAL_OPERATION);
        }
        while self.failed && self.done < self.rung {
            self.complete(Some(FLUSHED));
        }
        self.done != before
    }
}

/// The order in which a batch takes effect. A read or an atomic follows all that is before it. A write
/// passes everything, but for the reads and atomics that a fenced entry has waited for.
fn worst_order(batch: &[Checked], ordered_writes: bool) -> Vec<&Checked> {
    let (mut order, mut first) = (Vec::new(), 0);
    let fences = (0..batch.len()).filter(|&nth| batch[nth].request.fenced);
    let awaited = fences.filter_map(|nth| batch[..nth].iter().rposition(|c| c.request.fetches()));
    for end in awaited.map(|last| last + 1).chain([batch.len()]) {
        let (fetches, mut writes): (Vec<_>, Vec<_>) =
            batch[first..end].iter().partition(|checked| checked.request.fetches());
        if !ordered_writes {
            writes.reverse();
        }
        order.extend(writes.into_iter().chain(fetches));
        first = end;
    }
    order
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the region is this allocator's, and its queue set has gone.
        unsafe { self.pages.0.release(self.pages.1) }
    }
}
