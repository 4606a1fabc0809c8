//! What is remembered of a work request, and how a chain of them is written for the NIC.

use std::ptr::{self, NonNull};

use farput_core::{Ticket, Transfer};
use rdma_sys::{atomic_t, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t};

use crate::keys::{Target, address_of};
use crate::nic::blank;

/// The most requests behind one doorbell.
pub(super) const CHAIN: usize = 32;

/// An endpoint's number.
pub(crate) type Owner = u64;
pub(super) const NOBODY: Owner = Owner::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Write,
    Read,
    /// Its cell holds the result, then two operands.
    FetchAdd,
    CompareSwap,
}

/// What a request still needs of its caller's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    None,
    /// The NIC uses it in place.
    Lent,
    /// What the NIC fetches is to be copied there.
    Due(NonNull<u8>),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) verb: Verb,
    /// Whether it waits for earlier reads and atomics.
    pub(super) fenced: bool,
    pub(super) target: Target,
    /// Registered memory, and its key.
    pub(super) local: NonNull<u8>,
    pub(super) key: u32,
    pub(super) len: u32,
    pub(super) claim: Claim,
    pub(super) owner: Owner,
    /// That of its first operation, if several were merged.
    pub(super) ticket: Ticket,
}

// SAFETY: a request only names buffers, which any thread may touch while it is in flight.
unsafe impl Send for Request {}

impl Request {
    /// A write of nothing, which needs no key.
    pub(super) const EMPTY: Self = Self {
        verb: Verb::Write,
        fenced: false,
        target: Target { address: 0, key: 0 },
        local: NonNull::dangling(),
        key: 0,
        len: 0,
        claim: Claim::None,
        owner: NOBODY,
        ticket: Ticket::MAX,
    };

    /// Hands over what was fetched.
    ///
    /// # Safety
    ///
    /// The request has succeeded, and its staging memory has not been reused.
    pub(super) unsafe fn deliver(&self) {
        if let Claim::Due(destination) = self.claim {
            // SAFETY: a claim is dropped when its buffer is no longer the endpoint's to touch.
            unsafe {
                let copy = match self.verb {
                    Verb::Read => Transfer::Put { source: self.local, len: self.len as usize },
                    _ => Transfer::Store { value: self.local.cast().read(), len: 8 },
                };
                copy.execute(destination);
            }
        }
    }
}

/// Room in which a chain is written. The provider copies it out while it posts.
pub(super) struct Chain {
    requests: [ibv_send_wr; CHAIN],
    buffers: [ibv_sge; CHAIN],
}

// SAFETY: its pointers are used only while it is being posted.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn new() -> Box<Self> {
        // SAFETY: plain structures.
        Box::new(unsafe { blank() })
    }

    /// Writes from 1 to [`CHAIN`] requests, each with its id. Only the last asks for a completion,
    /// which covers the others since a queue pair completes in order.
    #[inline]
    pub(super) fn write<'a>(
        &mut self,
        requests: impl ExactSizeIterator<Item = (u64, &'a Request)>,
        max_inline: usize,
    ) -> *mut ibv_send_wr {
        let count = requests.len();
        assert!((1..=CHAIN).contains(&count));
        let (first, buffers) = (self.requests.as_mut_ptr(), self.buffers.as_mut_ptr());
        // SAFETY: there is room for `count` of each, as just checked.
        unsafe {
            for (nth, (id, request)) in requests.enumerate() {
                let &Request { local, len: length, key: lkey, .. } = request;
                buffers.add(nth).write(ibv_sge { addr: address_of(local), length, lkey });
                let out = &mut *first.add(nth);
                (out.wr_id, out.next, out.sg_list) = (id, first.add(nth + 1), buffers.add(nth));
                describe(request, max_inline, out);
            }
            let last = &mut *first.add(count - 1);
            last.next = ptr::null_mut();
            last.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        first
    }
}

#[inline]
fn describe(request: &Request, max_inline: usize, out: &mut ibv_send_wr) {
    let Target { address: remote_addr, key: rkey } = request.target;
    out.num_sge = (request.len > 0).into();
    out.send_flags = if request.fenced { ibv_send_flags::IBV_SEND_FENCE.0 } else { 0 };
    out.wr.rdma = rdma_t { remote_addr, rkey };
    out.opcode = match request.verb {
        Verb::Write => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        Verb::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
        Verb::FetchAdd => ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
        Verb::CompareSwap => ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
    };
    match request.verb {
        Verb::Write if (1..=max_inline).contains(&(request.len as usize)) => {
            out.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        Verb::Write | Verb::Read => {}
        Verb::FetchAdd | Verb::CompareSwap => {
            // SAFETY: an atomic's memory is its cell, which holds three words.
            let [_, compare_add, swap] = unsafe { request.local.cast::<[u64; 3]>().read() };
            out.wr.atomic = atomic_t { remote_addr, compare_add, swap, rkey };
        }
    }
}
