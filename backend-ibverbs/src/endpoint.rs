//! An endpoint: the use of a lane, alone or in turns.

use std::ops::Range;
use std::time::{Duration, Instant};

use farput_core::{Completion, Endpoint, Operation, Peers, Result, Start, Ticket, Transfer};

use crate::keys::Table;
use crate::lane::{Lane, Owner};
use crate::{Verbs, lock};

/// The clock is read once in this many calls of `progress`.
const CALLS_A_LOOK: u32 = 32;

/// When to ask whether peers still answer, so that a PE which only waits learns of a cut link.
struct Watch {
    calls: u32,
    last: Instant,
    every: Duration,
}

impl Watch {
    /// Counts a call, and says whether to read the clock.
    #[inline]
    fn tick(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        self.calls.is_multiple_of(CALLS_A_LOOK)
    }

    fn is_due(&mut self) -> bool {
        let due = self.last.elapsed() >= self.every;
        if due {
            self.last = Instant::now();
        }
        due
    }
}

pub(crate) struct Tenant<'a> {
    verbs: &'a Verbs,
    id: Owner,
    /// Without one, it takes turns on the shared lane.
    own: Option<Box<Lane>>,
    keys: Table,
    watch: Option<Watch>,
    /// Whether it is known to have nothing under way, so that a poll need not ask the lane.
    is_idle: bool,
}

impl<'a> Tenant<'a> {
    /// The first endpoint is the world's own, which every wait polls and which sends little. So it
    /// keeps watch, and leaves the private lanes to others.
    pub(crate) fn new(verbs: &'a Verbs, id: Owner) -> Self {
        let first = id == 0;
        let own = if first { None } else { lock(&verbs.spare).pop().map(Box::new) };
        if own.is_none() && !first {
            log::debug!(
                "an endpoint shares queue pairs: raise FARPUT_QUEUE_PAIRS to give it its own"
            );
        }
        let every = verbs.options.link_timeout / 2;
        let watch = first.then(|| Watch { calls: 0, last: Instant::now(), every });
        Self { verbs, id, own, keys: Table::default(), watch, is_idle: false }
    }

    #[inline(always)]
    fn with_lane<T>(&mut self, action: impl FnOnce(&mut Lane, Owner, &Table) -> T) -> T {
        let mut turn = None;
        let lane = match &mut self.own {
            Some(lane) => &mut **lane,
            None => &mut **turn.insert(lock(&self.verbs.shared)),
        };
        action(lane, self.id, &self.keys)
    }

    /// Starts an operation that may need new keys, a flush or a turn.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::start`].
    #[inline(never)]
    unsafe fn start_with_care(&mut self, operation: &Operation) -> Result<Start> {
        self.verbs.registry.refresh(&mut self.keys);
        if operation.pe == self.verbs.pe && matches!(operation.transfer, Transfer::Get { .. }) {
            self.flush_device(operation.offset)?;
        }
        // SAFETY: the caller's promise is passed on.
        self.with_lane(|lane, id, keys| unsafe { lane.start(id, operation, keys) })
    }

    /// Makes progress, and first probes peers if it `looks` at the clock and that is due.
    #[inline(never)]
    fn poll(&mut self, looks: bool) -> Result<()> {
        let due = looks && self.watch.as_mut().is_some_and(Watch::is_due);
        let outcome = self.with_lane(|lane, id, _| {
            if due {
                lane.probe(id);
            }
            lane.progress(id).map(|()| lane.is_idle())
        });
        self.is_idle = matches!(outcome, Ok(true));
        outcome.map(drop)
    }

    /// A get from this PE's own device memory is how a kernel asks to see what has arrived.
    #[cold]
    fn flush_device(&self, offset: u64) -> Result<()> {
        let on_device = self.keys.window(offset).is_some_and(|window| window.on_device);
        self.verbs
            .options
            .device_memory
            .as_ref()
            .filter(|_| on_device)
            .map_or(Ok(()), |gpu| gpu.flush())
    }
}

// SAFETY: a staged source is copied within `start`. Any other buffer is a request's claim, which
// `test` waits for and `abandon` or `release_buffer` takes back, and `drop` abandons everything.
unsafe impl Endpoint for Tenant<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        self.is_idle = false;
        let is_plain = operation.pe != self.verbs.pe && self.verbs.registry.is_current(&self.keys);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match &mut self.own {
                Some(lane) if is_plain => lane.start(self.id, operation, &self.keys),
                _ => self.start_with_care(operation),
            }
        }
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        self.with_lane(|lane, id, _| lane.test(id, peers, ticket, level))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        // The NIC cannot touch a forked child's memory.
        self.verbs.origin.is_forked() || self.with_lane(|lane, id, _| lane.abandon(id, peers))
    }

    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        self.with_lane(|lane, id, _| lane.release_buffer(id, &addresses))
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        self.with_lane(|lane, _, _| lane.fence(peers));
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        let looks = self.watch.as_mut().is_some_and(Watch::tick);
        if self.is_idle && !looks { Ok(()) } else { self.poll(looks) }
    }
}

impl Drop for Tenant<'_> {
    fn drop(&mut self) {
        while !self.abandon(Peers::All) {
            std::thread::yield_now();
        }
        lock(&self.verbs.spare).extend(self.own.take().map(|lane| *lane));
    }
}
