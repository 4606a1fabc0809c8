//! An endpoint, which posts to a queue set of its own or to the shared one.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farput_core::{Completion, Endpoint, Operation, Peers, Result, Start, Ticket, Transfer};

use crate::creator::Creator;
use crate::keys::{KeyTable, Registry};
use crate::lock;
use crate::options::Options;
use crate::queue_set::{Owner, QueueSet};

/// What a transport's endpoints share. The fields drop in this order.
pub(crate) struct Pool {
    /// The queue set of the endpoints that have none of their own.
    pub(crate) shared: Mutex<QueueSet>,
    /// The queue sets that no endpoint has taken yet.
    pub(crate) spare: Mutex<Vec<QueueSet>>,
    pub(crate) registry: Registry,
    pub(crate) options: Options,
    pub(crate) pe: usize,
    pub(crate) creator: Creator,
}

/// The clock is read once in this many calls of `progress`.
const CALLS_PER_CLOCK_READ: u32 = 32;

/// When to ask whether peers still answer, so that a PE which only waits learns of a cut link.
struct ProbeTimer {
    calls: u32,
    last: Instant,
    every: Duration,
}

impl ProbeTimer {
    /// Counts a call, and says whether to read the clock.
    #[inline]
    fn tick(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        self.calls.is_multiple_of(CALLS_PER_CLOCK_READ)
    }

    fn is_due(&mut self) -> bool {
        let due = self.last.elapsed() >= self.every;
        if due {
            self.last = Instant::now();
        }
        due
    }
}

pub(crate) struct VerbsEndpoint<'a> {
    pool: &'a Pool,
    id: Owner,
    /// `None` if the pool had none left, so that it locks the shared queue set for each call.
    own: Option<Box<QueueSet>>,
    keys: KeyTable,
    probe_timer: Option<ProbeTimer>,
    /// Whether it is known to have nothing under way, so that a poll need not ask the queue set.
    is_idle: bool,
}

impl<'a> VerbsEndpoint<'a> {
    /// The first endpoint is the world's own, which every wait polls and which sends little. So it
    /// probes the peers, and leaves the private queue sets to others.
    pub(crate) fn new(pool: &'a Pool, id: Owner) -> Self {
        let first = id == 0;
        let own = if first { None } else { lock(&pool.spare).pop().map(Box::new) };
        if own.is_none() && !first {
            log::debug!(
                "an endpoint shares queue pairs: raise FARPUT_QUEUE_PAIRS to give it its own"
            );
        }
        let every = pool.options.link_timeout / 2;
        let probe_timer = first.then(|| ProbeTimer { calls: 0, last: Instant::now(), every });
        Self { pool, id, own, keys: KeyTable::default(), probe_timer, is_idle: false }
    }

    #[inline(always)]
    fn with_queue_set<T>(
        &mut self,
        action: impl FnOnce(&mut QueueSet, Owner, &KeyTable) -> T,
    ) -> T {
        let mut guard = None;
        let queue_set = match &mut self.own {
            Some(queue_set) => &mut **queue_set,
            None => &mut **guard.insert(lock(&self.pool.shared)),
        };
        action(queue_set, self.id, &self.keys)
    }

    /// Starts an operation that may need new keys, a flush of the GPU or the shared queue set's lock.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::start`].
    #[inline(never)]
    unsafe fn start_slow_path(&mut self, operation: &Operation) -> Result<Start> {
        self.pool.registry.refresh(&mut self.keys);
        if operation.pe == self.pool.pe && matches!(operation.transfer, Transfer::Get { .. }) {
            self.flush_device(operation.offset)?;
        }
        // SAFETY: the caller's promise is passed on.
        self.with_queue_set(|queue_set, id, keys| unsafe { queue_set.start(id, operation, keys) })
    }

    /// Makes progress, and first probes the peers if `reads_clock` is set and a probe is due.
    #[inline(never)]
    fn poll(&mut self, reads_clock: bool) -> Result<()> {
        let due = reads_clock && self.probe_timer.as_mut().is_some_and(ProbeTimer::is_due);
        let outcome = self.with_queue_set(|queue_set, id, _| {
            if due {
                queue_set.probe(id);
            }
            queue_set.progress(id).map(|()| queue_set.is_idle())
        });
        self.is_idle = matches!(outcome, Ok(true));
        outcome.map(drop)
    }

    /// A get from this PE's own device memory is how a kernel asks to see what has arrived.
    #[cold]
    fn flush_device(&self, offset: u64) -> Result<()> {
        let on_device = self.keys.window(offset).is_some_and(|window| window.on_device);
        self.pool
            .options
            .device_memory
            .as_ref()
            .filter(|_| on_device)
            .map_or(Ok(()), |gpu| gpu.flush())
    }
}

// SAFETY: a staged source is copied within `start`. Any other buffer is recorded with its request:
// `test` waits for it, `abandon` or `release_buffer` takes back, and `drop` abandons everything.
unsafe impl Endpoint for VerbsEndpoint<'_> {
    unsafe fn start(&mut self, operation: &Operation) -> Result<Start> {
        self.is_idle = false;
        let is_plain = operation.pe != self.pool.pe && self.pool.registry.is_current(&self.keys);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match &mut self.own {
                Some(queue_set) if is_plain => queue_set.start(self.id, operation, &self.keys),
                _ => self.start_slow_path(operation),
            }
        }
    }

    fn test(&mut self, peers: Peers, ticket: Ticket, level: Completion) -> Result<bool> {
        self.with_queue_set(|queue_set, id, _| queue_set.test(id, peers, ticket, level))
    }

    fn abandon(&mut self, peers: Peers) -> bool {
        // The NIC cannot touch a forked child's memory.
        self.pool.creator.is_forked()
            || self.with_queue_set(|queue_set, id, _| queue_set.abandon(id, peers))
    }

    fn release_buffer(&mut self, addresses: Range<usize>) -> bool {
        self.with_queue_set(|queue_set, id, _| queue_set.release_buffer(id, &addresses))
    }

    fn fence(&mut self, peers: Peers) -> Result<()> {
        self.with_queue_set(|queue_set, _, _| queue_set.fence(peers));
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        let reads_clock = self.probe_timer.as_mut().is_some_and(ProbeTimer::tick);
        if self.is_idle && !reads_clock { Ok(()) } else { self.poll(reads_clock) }
    }
}

impl Drop for VerbsEndpoint<'_> {
    fn drop(&mut self) {
        while !self.abandon(Peers::All) {
            std::thread::yield_now();
        }
        lock(&self.pool.spare).extend(self.own.take().map(|queue_set| *queue_set));
    }
}
