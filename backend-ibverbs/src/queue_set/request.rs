//! A work request: what is remembered of it, and the chain in which it waits for the NIC.

use std::ops::Range;
use std::ptr::{self, NonNull};

use farput_core::{Ticket, Transfer};
use rdma_sys::{atomic_t, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, rdma_t};

use super::staging::CELL;
use crate::keys::{Target, address_of};
use crate::nic::zeroed;

/// The most requests behind one doorbell.
pub(super) const CHAIN: usize = 32;

/// An endpoint's number.
pub(crate) type Owner = u64;
pub(super) const NOBODY: Owner = Owner::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Write,
    Read,
    /// With its opcode, and the two operands that verbs wants.
    Atomic(ibv_wr_opcode::Type, [u64; 2]),
}

/// What a request still needs of its caller's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BufferUse {
    None,
    /// The NIC uses it in place.
    InPlace {
        at: NonNull<u8>,
        len: u32,
    },
    /// What the NIC reads into staging memory is to be copied there.
    Bytes {
        from: NonNull<u8>,
        to: NonNull<u8>,
        len: u32,
    },
    /// The same for an atomic's old value.
    Word {
        from: NonNull<u8>,
        to: NonNull<u8>,
    },
}

// SAFETY: it only names buffers, which any thread may touch while its request is in flight.
unsafe impl Send for BufferUse {}

impl BufferUse {
    /// Whether any of the caller's buffer lies within `addresses`.
    pub(super) fn touches(self, addresses: &Range<usize>) -> bool {
        let (start, len) = match self {
            Self::None => return false,
            Self::InPlace { at, len } | Self::Bytes { to: at, len, .. } => (at, len as usize),
            Self::Word { to, .. } => (to, 8),
        };
        start.addr().get() < addresses.end && addresses.start < start.addr().get() + len
    }

    /// Whether the NIC itself uses the buffer, so that nothing but stopping it takes the buffer back.
    pub(super) fn is_in_place(self) -> bool {
        matches!(self, Self::InPlace { .. })
    }

    /// Copies what was fetched into the caller's buffer.
    ///
    /// # Safety
    ///
    /// The request has succeeded, and its staging memory has not been reused.
    pub(super) unsafe fn deliver(self) {
        // SAFETY: a request's use becomes `None` as soon as the endpoint may no longer touch its buffer.
        unsafe {
            match self {
                Self::Bytes { from, to, len } => {
                    Transfer::Put { source: from, len: len as usize }.execute(to);
                }
                Self::Word { from, to } => {
                    Transfer::Store { value: from.cast().read(), len: 8 }.execute(to);
                }
                Self::None | Self::InPlace { .. } => {}
            }
        }
    }
}

/// What is remembered of a request until it has ended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    pub(super) owner: Owner,
    /// The ticket of its first operation, if several were merged.
    pub(super) ticket: Ticket,
    pub(super) buffer_use: BufferUse,
}

impl Record {
    pub(super) const EMPTY: Self =
        Self { owner: NOBODY, ticket: Ticket::MAX, buffer_use: BufferUse::None };
}

/// What the NIC is to do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) verb: Verb,
    pub(super) target: Target,
    /// Registered memory, and its key.
    pub(super) local: NonNull<u8>,
    pub(super) key: u32,
    pub(super) len: usize,
}

impl Request {
    /// A write of nothing, which needs no key.
    pub(super) const EMPTY: Self = Self {
        verb: Verb::Write,
        target: Target { address: 0, key: 0 },
        local: NonNull::dangling(),
        key: 0,
        len: 0,
    };
}

/// The requests that one queue holds back, as verbs wants them, so that each is written only once.
/// The provider copies them out while it posts.
pub(super) struct Chain {
    requests: [(ibv_sge, ibv_send_wr); CHAIN],
    max_inline: usize,
}

// SAFETY: its pointers are used only while it is being posted.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn new(max_inline: usize) -> Self {
        // SAFETY: plain structures.
        Self { requests: unsafe { zeroed() }, max_inline }
    }

    /// Writes the `nth` request. A `fenced` one waits for earlier reads and atomics.
    #[inline(always)]
    pub(super) fn write(&mut self, nth: usize, request: Request, fenced: bool) {
        let Request { verb, target: Target { address: remote_addr, key: rkey }, len, .. } = request;
        let (buffer, out) = &mut self.requests[nth];
        *buffer =
            ibv_sge { addr: address_of(request.local), length: len as u32, lkey: request.key };
        out.num_sge = (len > 0).into();
        out.send_flags = if fenced { ibv_send_flags::IBV_SEND_FENCE.0 } else { 0 };
        out.wr.rdma = rdma_t { remote_addr, rkey };
        out.opcode = match verb {
            Verb::Write => {
                if (1..=self.max_inline).contains(&len) {
                    out.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                }
                ibv_wr_opcode::IBV_WR_RDMA_WRITE
            }
            Verb::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
            Verb::Atomic(opcode, [compare_add, swap]) => {
                out.wr.atomic = atomic_t { remote_addr, compare_add, swap, rkey };
                opcode
            }
        };
    }

    /// Makes the `nth` request `len` bytes longer, if it is a write under the remote `key` and its
    /// cell has room, and says how long it was.
    #[inline(always)]
    pub(super) fn extend(&mut self, nth: usize, key: u32, len: usize) -> Option<usize> {
        let (buffer, out) = &mut self.requests[nth];
        let before = buffer.length as usize;
        let fits = out.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE
            // SAFETY: a write uses this part of the union.
            && unsafe { out.wr.rdma.rkey } == key
            && (1..=CELL.saturating_sub(len)).contains(&before);
        fits.then(|| {
            buffer.length += len as u32;
            if before + len > self.max_inline {
                out.send_flags &= !ibv_send_flags::IBV_SEND_INLINE.0;
            }
            before
        })
    }

    /// Links the first `count` requests, at least one, and numbers them from `id` on. Only the last
    /// asks for a completion, which covers the others since a queue pair completes in order.
    #[inline]
    pub(super) fn link(&mut self, count: usize, id: u64, step: u64) -> *mut ibv_send_wr {
        self.requests[count - 1].1.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        let (mut next, mut id) = (ptr::null_mut(), id.wrapping_add(count as u64 * step));
        for (buffer, out) in self.requests[..count].iter_mut().rev() {
            id = id.wrapping_sub(step);
            (out.wr_id, out.next, out.sg_list) = (id, next, buffer);
            next = out;
        }
        next
    }
}
