//! The tables through which one device context's kernels post to a queue set.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::Zeroable;
use farput_core::queue::status::Status;
use farput_core::queue::{Format, status};
use farput_core::{Awaited, Error, PeerState, Result, Wait, World};

use super::layout::{Mlx5Queue, Mlx5Table};
use super::pages::Pages;
use super::pair::{Pair, Progress};
use super::pool::{Lease, Registration};
use crate::allocators::Owned;
use crate::{Buffer, DeviceContext, Pinned, Platform};

/// The syndromes that are this PE's own fault: of length, operation, protection, binding and access.
/// The rest are the peer's or the network's.
const LOCAL_SYNDROMES: [u8; 5] = [0x01, 0x02, 0x04, 0x06, 0x11];

/// What kernels have done on one queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Entries reserved. A context starts where the last one on its queue set left off.
    pub entries: u64,
    /// Doorbells rung by this context.
    pub doorbells: u64,
}

/// A queue set, as one device context's kernels see it. They must end before it is dropped.
pub struct Posting {
    _registrations: [Registration; 2],
    _results: Owned<Pinned>,
    /// For each PE, the status that a failed entry gives.
    verdicts: Owned<Pinned>,
    table: Buffer<u64>,
    /// The PEs that kernels post to, each with its entry count when a loss was last reported.
    peers: Vec<(usize, AtomicU64)>,
    _pages: Pages,
    lease: Lease,
}

impl fmt::Debug for Posting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Posting").field("peers", &self.peers.len()).finish_non_exhaustive()
    }
}

impl Posting {
    /// Builds the tables for a device context's kernels, which post only to the PEs that are not mapped.
    ///
    /// # Safety
    ///
    /// The lease and the device context are the world's. The device context outlives this, and has no
    /// kernel afterwards.
    pub unsafe fn new<F: Format>(
        world: &World<'_>,
        platform: &Arc<dyn Platform>,
        lease: Lease,
        context: &mut DeviceContext<'_, F>,
    ) -> Result<Self> {
        let queue_set = &*lease.queue_set;
        let (staging, shape) = (&context.buffers()[0], context.rings().shape());
        let slots = shape.rings * shape.replies;
        let results = Owned::array::<u64>(Pinned(platform.clone()), 1 + slots)?;
        let verdicts = Owned::array::<u64>(Pinned(platform.clone()), world.size())?;
        // SAFETY: locals and fields both drop the registrations before the results.
        let ((staging, first), (fetched, second)) =
            unsafe { (queue_set.register(staging)?, queue_set.register(&results.region)?) };
        let mut table = Mlx5Table::zeroed();
        table.largest = queue_set.largest_transfer().into();
        table.reorders_writes = (!queue_set.orders_writes()).into();
        (table.heap_address, table.heap_key) =
            (queue_set.heap().address, queue_set.heap().key.into());
        (table.staging_address, table.staging_key) = (staging.address, staging.key.into());
        (table.results_address, table.results_key) = (fetched.address, fetched.key.into());
        table.results = results.address();

        let (mut pages, mut peers) = (Pages::new(platform), Vec::new());
        let mut queues = vec![Mlx5Queue::zeroed(); world.size()];
        for pe in (0..world.size()).filter(|&pe| context.is_far(pe)) {
            // SAFETY: the queue set vouches for its pairs, and the fields drop the pages before it.
            queues[pe] =
                unsafe { describe(&queue_set.pairs()[pe], queue_set.has_registers(), &mut pages) }?;
            queues[pe].verdict = verdicts.address() + 8 * pe as u64;
            peers.push((pe, AtomicU64::new(queues[pe].reserved)));
        }
        let words: [&[u64]; 2] = [
            bytemuck::must_cast_slice(std::slice::from_ref(&table)),
            bytemuck::must_cast_slice(&queues),
        ];
        let table = Buffer::from_slice(platform, &words.concat())?;
        context.set_mlx5(table.address())?;
        let _registrations = [first, second];
        Ok(Self { _registrations, _results: results, verdicts, table, peers, _pages: pages, lease })
    }

    fn verdict(&self, pe: usize) -> &AtomicU64 {
        let verdicts = self.verdicts.region.host.expect("it is pinned").cast::<AtomicU64>();
        // SAFETY: there is one for each PE, and kernels only load them.
        unsafe { verdicts.add(pe).as_ref() }
    }

    fn progress(&self, pe: usize) -> Progress {
        // SAFETY: the queue set vouches for its pairs.
        unsafe { self.lease.queue_set.pairs()[pe].progress() }
    }

    fn pes(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().map(|(pe, _)| *pe)
    }

    /// Aborts the entries to each peer that has gone, and tells kernels why entries have failed.
    /// Call it every few milliseconds: a kernel that only waits for an answer polls no completion,
    /// and would never learn that its request was lost.
    ///
    /// `context` is the one that this was made for. `report_failure` tells `peers` of a PE that the NIC
    /// can no longer reach.
    pub fn watch<F: Format>(
        &self,
        context: &DeviceContext<'_, F>,
        peers: &dyn Wait,
        report_failure: impl Fn(usize),
    ) {
        let queues = context.rings();
        let rings = (0..queues.shape().rings).flat_map(|nth| queues.ring(nth));
        let first = rings.clone().next().expect("a device context has a ring").status;
        self.give_verdicts(|pe, is_lost| {
            if is_lost {
                report_failure(pe);
            }
            // A kernel that hears of a failure here must find it in the ring's status too.
            let state = peers.peer(pe);
            if has_published(first, peers.failures()) { state } else { PeerState::Running }
        });
        if self.check().is_err() {
            // Every wait in a kernel ends once its proxy has stopped.
            rings.for_each(|ring| ring.status.halt.store(1, Release));
        }
    }

    /// Writes a verdict for each pair that has failed. `state` is given a PE and whether the NIC
    /// has lost it, and returns that PE's state afterwards.
    fn give_verdicts(&self, state: impl Fn(usize, bool) -> PeerState) {
        for pe in self.pes().filter(|&pe| self.verdict(pe).load(Acquire) == status::OK) {
            let verdict = match self.progress(pe) {
                Progress::Failed { syndrome } if LOCAL_SYNDROMES.contains(&syndrome) => {
                    status::STOPPED
                }
                progress => match state(pe, matches!(progress, Progress::Failed { .. })) {
                    PeerState::Running => continue,
                    PeerState::Finished => status::PEER_FINISHED,
                    _ => status::PEER_FAILED,
                },
            };
            self.verdict(pe).store(verdict, Release);
            self.lease.queue_set.abandon(pe);
        }
    }

    /// The error of an entry that failed through this PE's own fault, if [`watch`](Self::watch) has
    /// found one. The context must then stop.
    pub fn check(&self) -> Result<()> {
        let stopped = self.pes().filter(|&pe| self.verdict(pe).load(Acquire) == status::STOPPED);
        stopped.map(|pe| self.progress(pe)).try_for_each(|progress| match progress {
            Progress::Failed { syndrome } => Err(Error::System {
                what: "a kernel's work request",
                source_name: "mlx5",
                code: syndrome.into(),
            }),
            _ => Ok(()),
        })
    }

    /// A PE to which an entry is in flight, or has failed with no verdict yet.
    pub fn pending(&self) -> Option<usize> {
        self.pes().find(|&pe| match self.progress(pe) {
            Progress::Done => false,
            Progress::Pending => true,
            Progress::Failed { .. } => self.verdict(pe).load(Acquire) == status::OK,
        })
    }

    /// Kernels report a timeout on the NIC as a wait for their proxy. This makes the error name the
    /// peer instead.
    pub fn name_awaited_peer(&self, error: Error) -> Error {
        match (error, self.pending()) {
            (Error::Timeout { awaited: Awaited::Proxy, after }, Some(pe)) => {
                Error::Timeout { awaited: Awaited::Completion { pe }, after }
            }
            _ => error,
        }
    }

    /// An error naming a peer with whom entries were lost since this was last called.
    pub fn check_losses(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (pe, reported) in &self.peers {
            let verdict = self.verdict(*pe).load(Acquire);
            if verdict != status::OK && self.progress(*pe) != Progress::Done {
                let entries = self.counters(*pe)?.entries;
                if reported.swap(entries, Relaxed) != entries {
                    outcome = Err(status::decode(verdict, [*pe as u64, 0, 0]));
                }
            }
        }
        outcome
    }

    /// What kernels have done on the pair to `pe`.
    pub fn counters(&self, pe: usize) -> Result<Counters> {
        let words = self.table.to_vec()?;
        let queues: &[Mlx5Queue] = bytemuck::cast_slice(&words[size_of::<Mlx5Table>() / 8..]);
        let queue = queues.get(pe).ok_or(Error::BadPe { pe, size: queues.len() })?;
        Ok(Counters { entries: queue.reserved, doorbells: queue.doorbells })
    }
}

/// Whether a ring's proxy has told its kernels of this many failures, or has stopped and never will.
fn has_published(ring: &Status, failures: usize) -> bool {
    let is_alarmed = ring.completed.load(Acquire) & 1 == 1;
    let is_current =
        ring.failures.load(Acquire) >= failures as u64 || ring.fault.load(Acquire) != 0;
    failures == 0 || (is_alarmed && is_current)
}

/// A pair as kernels see it, with its counts where the queue set's last context left them.
///
/// # Safety
///
/// The pair's memory is valid, and outlives `pages`.
unsafe fn describe(pair: &Pair, has_registers: bool, pages: &mut Pages) -> Result<Mlx5Queue> {
    let mut queue = Mlx5Queue::zeroed();
    // SAFETY: the caller's promise is passed on.
    let (taken, posted) = unsafe {
        queue.entries = pages.map(pair.entries, 64 * pair.slots as usize, false)?;
        queue.completions =
            pages.map(pair.completions, 64 * pair.completion_slots as usize, false)?;
        queue.send_record = pages.map(pair.send_record, 4, false)?;
        queue.completion_record = pages.map(pair.completion_record, 4, false)?;
        queue.doorbell =
            pages.map(pair.doorbell, pair.doorbell_step as usize + 8, has_registers)?;
        pair.counts()
    };
    (queue.slots, queue.completion_slots) = (pair.slots.into(), pair.completion_slots.into());
    (queue.window, queue.number) = (pair.window().into(), pair.number.into());
    (queue.remote_address, queue.remote_key) = (pair.heap.address, pair.heap.key.into());
    queue.doorbell_step = pair.doorbell_step.into();
    (queue.reserved, queue.published, queue.acknowledged_lost) = (posted, posted, posted);
    queue.completed = taken << 1;
    Ok(queue)
}
