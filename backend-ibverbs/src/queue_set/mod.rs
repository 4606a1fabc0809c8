//! A queue set: a send queue to every PE, their completion queue, and staging memory.

mod queue;
mod request;
mod staging;
mod start;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use farput_core::{Completion, Error, Peers, Result, Ticket};
use rdma_sys::{ibv_wc, ibv_wc_status};

use crate::first_use::Connector;
use crate::nic::{Nic, Queues};
use queue::Queue;
pub(crate) use request::Owner;
use request::{CHAIN, Record, Request};
pub(crate) use staging::BLOCK;
use staging::Staging;

/// A work request's id is its position in its queue, above this many bits for the PE.
const PE_BITS: u32 = farput_core::MAX_PES.ilog2();

/// The most completions taken at once.
const POLL: usize = 16;

/// What a transport has asked of its NIC so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Work requests posted. Merged writes count once.
    pub requests: u64,
    /// Chains posted.
    pub doorbells: u64,
    /// Completions taken.
    pub completions: u64,
}

/// A queue set's counters. Only the queue set's holder writes them.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct AtomicCounters {
    requests: AtomicU64,
    doorbells: AtomicU64,
    completions: AtomicU64,
}

impl AtomicCounters {
    pub(crate) fn add_to(&self, sum: Counters) -> Counters {
        Counters {
            requests: sum.requests + self.requests.load(Relaxed),
            doorbells: sum.doorbells + self.doorbells.load(Relaxed),
            completions: sum.completions + self.completions.load(Relaxed),
        }
    }
}

#[inline]
fn count(counter: &AtomicU64, more: usize) {
    counter.store(counter.load(Relaxed) + more as u64, Relaxed);
}

/// The fields drop in this order: the NIC stops before its memory goes.
pub(crate) struct QueueSet {
    nic: Box<dyn Queues>,
    staging: Staging,
    queues: Vec<Queue>,
    /// `None` if all its queue pairs were connected at start.
    connector: Option<Connector>,
    /// The PEs whose queues may have requests that are not posted yet.
    held: Vec<usize>,
    /// The PEs whose queues may have requests that are not complete.
    busy: Vec<usize>,
    /// The PEs whose queues have failed.
    failed: Vec<usize>,
    /// How many fences for all PEs there have been.
    fences: u64,
    pub(crate) counters: Arc<AtomicCounters>,
}

impl QueueSet {
    /// The memory that a queue set registers.
    pub(crate) const fn registered_bytes(pes: usize) -> usize {
        Staging::bytes(pes)
    }

    /// `ordered_writes` says that the fabric places each queue pair's writes in order.
    pub(crate) fn new(
        nic: &dyn Nic,
        queues: Box<dyn Queues>,
        pes: usize,
        ordered_writes: bool,
        connector: Option<Connector>,
    ) -> Result<Self> {
        let queue = |_| Queue::new(queues.max_inline(), ordered_writes, connector.is_none());
        Ok(Self {
            queues: (0..pes).map(queue).collect(),
            connector,
            nic: queues,
            staging: Staging::new(nic, pes)?,
            held: Vec::with_capacity(pes),
            busy: Vec::with_capacity(pes),
            failed: Vec::new(),
            fences: 0,
            counters: Arc::default(),
        })
    }

    /// Orders what is queued before later writes and atomics, on the queues to `peers`.
    #[inline]
    pub(crate) fn fence(&mut self, peers: Peers) {
        match peers {
            Peers::One(pe) => self.queues[pe].fence(self.fences),
            Peers::All => self.fences += 1,
        }
    }

    /// Sends a write of nothing on each connected and empty queue, to learn whether its peer still answers.
    /// Only a test of [`Ticket::MAX`] waits for these.
    pub(crate) fn probe(&mut self, owner: Owner) {
        // What another endpoint has left on a queue may have ended long ago.
        self.poll_completions();
        for pe in 0..self.queues.len() {
            if self.queues[pe].is_connected && self.queues[pe].is_empty() && self.open(pe) {
                let record = Record { owner, ..Record::EMPTY };
                self.queues[pe].push(Request::EMPTY, record, self.fences);
            }
        }
        self.flush();
    }

    /// Takes the connection to `pe` as far as it can without waiting, and says whether it is made.
    #[cold]
    pub(crate) fn connect(&mut self, pe: usize) -> Result<bool> {
        let queue = &mut self.queues[pe];
        if let (Some(connector), false, None) =
            (&mut self.connector, queue.is_connected, queue.failure)
        {
            match connector.advance(&mut *self.nic, pe) {
                Ok(is_made) => queue.is_connected = is_made,
                Err(error) => self.fail(pe, error),
            }
        }
        self.queues[pe].failure.map_or(Ok(self.queues[pe].is_connected), Err)
    }

    /// Makes room for a request in the queue to `pe`, and says whether it could. If so, the caller must
    /// add one or flush.
    #[inline(never)]
    fn open(&mut self, pe: usize) -> bool {
        if !self.queues[pe].is_connected && self.connect(pe) != Ok(true) {
            return false;
        }
        // A full chain is not posted until now, so that more writes could merge into its last one.
        if self.queues[pe].held() == CHAIN {
            self.post_held(pe);
        }
        if self.queues[pe].is_full() {
            self.poll_completions();
        }
        let queue = &mut self.queues[pe];
        if queue.is_full() || queue.failure.is_some() {
            return false;
        }
        queue.open();
        if !std::mem::replace(&mut queue.listed_held, true) {
            self.held.push(pe);
        }
        if !std::mem::replace(&mut queue.listed_busy, true) {
            self.busy.push(pe);
        }
        true
    }

    /// Posts what is held back for `pe`.
    fn post_held(&mut self, pe: usize) {
        let queue = &mut self.queues[pe];
        let (first, held) = (queue.posted, queue.held());
        queue.close();
        if held == 0 {
            return;
        }
        let chain = queue.chain.link(held, first << PE_BITS | pe as u64, 1 << PE_BITS);
        count(&self.counters.requests, held);
        count(&self.counters.doorbells, 1);
        // SAFETY: no more requests are in flight than the queue pair holds. Staging memory, and a
        // buffer that is used in place, stay valid until their request ends.
        if let Err(error) = unsafe { self.nic.post(pe, chain) } {
            self.fail(pe, error);
        }
    }

    /// Posts all that is held back.
    #[inline]
    pub(crate) fn flush(&mut self) {
        while let Some(pe) = self.held.pop() {
            self.queues[pe].listed_held = false;
            self.post_held(pe);
        }
    }

    /// Takes the completions that have come.
    fn poll_completions(&mut self) {
        let mut completions = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL];
        while !self.busy.is_empty() {
            let taken = self.nic.poll(&mut completions).unwrap_or_else(|error| {
                (0..self.queues.len()).for_each(|pe| self.fail(pe, error));
                0
            });
            if taken == 0 {
                return;
            }
            count(&self.counters.completions, taken);
            for completion in &completions[..taken] {
                // SAFETY: the NIC has filled in that many.
                self.complete(unsafe { completion.assume_init_ref() });
            }
            self.busy.retain(|&pe| {
                let queue = &mut self.queues[pe];
                queue.listed_busy = !queue.is_empty() && queue.failure.is_none();
                queue.listed_busy
            });
            if taken < POLL {
                return;
            }
        }
    }

    fn complete(&mut self, completion: &ibv_wc) {
        let pe = (completion.wr_id % (1 << PE_BITS)) as usize;
        let queue = &mut self.queues[pe];
        if queue.failure.is_some() {
            return;
        }
        // The id has only the low bits of the position.
        let ahead =
            (completion.wr_id >> PE_BITS).wrapping_sub(queue.complete) % (1 << (64 - PE_BITS));
        let succeeded = completion.status == ibv_wc_status::IBV_WC_SUCCESS;
        // A flush means that the queue pair stopped for another reason, at an unknown request.
        if completion.status != ibv_wc_status::IBV_WC_WR_FLUSH_ERR {
            // SAFETY: a queue pair completes in order, and reports the first request that fails.
            unsafe { queue.retire(queue.complete + ahead + u64::from(succeeded)) };
            self.staging.reclaim(&mut queue.blocks, queue.complete);
        }
        if !succeeded {
            self.fail(pe, completion_error(pe, completion));
        }
    }

    /// Stops the queue to `pe`, after which the NIC touches none of its buffers.
    #[cold]
    fn fail(&mut self, pe: usize, error: Error) {
        let queue = &mut self.queues[pe];
        if queue.failure.is_none() {
            self.nic.reset(pe);
            queue.failure = Some(error);
            queue.close();
            self.staging.reclaim(&mut queue.blocks, queue.next);
            self.failed.push(pe);
            self.busy.retain(|&other| other != pe);
        }
    }

    /// The error of a failed queue to one of `peers` that has lost a request of `owner`.
    #[inline]
    fn loss(&self, owner: Owner, peers: Peers, ticket: Ticket, level: Completion) -> Result<()> {
        let mut queues =
            self.failed.iter().filter(|&&pe| peers.contains(pe)).map(|&pe| &self.queues[pe]);
        queues
            .find(|queue| queue.has_pending(owner, ticket, level))
            .and_then(|queue| queue.failure)
            .map_or(Ok(()), Err)
    }

    /// Whether no request is under way.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    /// The lowest PE to which a request is under way.
    pub(crate) fn first_busy(&self) -> Option<usize> {
        self.busy.iter().copied().min()
    }

    #[inline]
    pub(crate) fn progress(&mut self, owner: Owner) -> Result<()> {
        self.flush();
        self.poll_completions();
        self.loss(owner, Peers::All, Ticket::MAX, Completion::Remote)
    }

    pub(crate) fn test(
        &mut self,
        owner: Owner,
        peers: Peers,
        ticket: Ticket,
        level: Completion,
    ) -> Result<bool> {
        self.flush();
        let has_pending = |queue_set: &Self| match peers {
            Peers::One(pe) => queue_set.queues[pe].has_pending(owner, ticket, level),
            Peers::All => queue_set
                .busy
                .iter()
                .any(|&pe| queue_set.queues[pe].has_pending(owner, ticket, level)),
        };
        let waits = has_pending(self) && {
            self.poll_completions();
            has_pending(self)
        };
        self.loss(owner, peers, ticket, level).map(|()| !waits)
    }

    /// Takes `addresses` back from `owner`'s requests, which stay in flight, and says whether it could.
    pub(crate) fn release_buffer(&mut self, owner: Owner, addresses: &Range<usize>) -> bool {
        self.busy.iter().fold(true, |free, &pe| self.queues[pe].release(owner, addresses) & free)
    }

    /// Gives up `owner`'s requests to `peers`, and says whether their buffers are free.
    ///
    /// Only stopping a queue pair takes a buffer back from the NIC, and that also disconnects the
    /// peer from this PE. So it is done only when one peer is named, since that peer is gone. For
    /// `Peers::All` this returns false until the NIC is done, which the link timeout bounds.
    pub(crate) fn abandon(&mut self, owner: Owner, peers: Peers) -> bool {
        self.flush();
        let mut free = true;
        for pe in
            [&self.busy[..], &self.failed].concat().into_iter().filter(|&pe| peers.contains(pe))
        {
            if peers != Peers::All && !self.queues[pe].abandon(owner) {
                self.fail(pe, Error::PeerFailed { pe });
            }
            free &= self.queues[pe].abandon(owner);
        }
        self.poll_completions();
        free
    }
}

/// The error of a failed completion. If the peer or the network caused it, the peer counts as failed.
#[cold]
fn completion_error(pe: usize, &ibv_wc { status, vendor_err, .. }: &ibv_wc) -> Error {
    use ibv_wc_status::*;
    log::warn!("a request to PE {pe} ended with status {status} (vendor error {vendor_err:#x})");
    match status {
        IBV_WC_RETRY_EXC_ERR
        | IBV_WC_RNR_RETRY_EXC_ERR
        | IBV_WC_RESP_TIMEOUT_ERR
        | IBV_WC_REM_ACCESS_ERR
        | IBV_WC_REM_INV_REQ_ERR
        | IBV_WC_REM_OP_ERR
        | IBV_WC_REM_ABORT_ERR
        | IBV_WC_BAD_RESP_ERR
        | IBV_WC_WR_FLUSH_ERR => Error::PeerFailed { pe },
        _ => Error::System {
            what: "a work request",
            source_name: "ibv_wc_status",
            code: status as i32,
        },
    }
}
