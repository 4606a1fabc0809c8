//! From an operation to a work request.

use std::ptr::NonNull;

use farput_core::{Atomic, AtomicOp, Error, Operation, Result, Start, Transfer, Width};

use super::Lane;
use super::request::{CHAIN, Claim, Owner, Request, Verb};
use super::staging::CELL;
use crate::keys::{Table, Target};

/// Up to this size a copy is cheaper than keeping the caller's buffer for a round trip.
const COPIED: usize = 1024;

/// A chain leaves once it has this much data, so that the wire is busy while the next is built.
const CHAIN_BYTES: usize = 64 << 10;

impl Lane {
    /// # Safety
    ///
    /// As for [`Endpoint::start`](farput_core::Endpoint::start).
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        owner: Owner,
        operation: &Operation,
        keys: &Table,
    ) -> Result<Start> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            // The commonest operation gets a copy of the code in which its kind and size are known.
            match operation.transfer {
                Transfer::Store { value, len: 8 } => {
                    self.start_transfer(owner, operation, &Transfer::Store { value, len: 8 }, keys)
                }
                _ => self.start_other(owner, operation, keys),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[inline(never)]
    unsafe fn start_other(
        &mut self,
        owner: Owner,
        operation: &Operation,
        keys: &Table,
    ) -> Result<Start> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.start_transfer(owner, operation, &operation.transfer, keys) }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start), and `transfer` is the operation's.
    #[inline(always)]
    unsafe fn start_transfer(
        &mut self,
        owner: Owner,
        operation: &Operation,
        transfer: &Transfer,
        keys: &Table,
    ) -> Result<Start> {
        let &Operation { pe, offset, .. } = operation;
        let len = transfer.bytes();
        let Some(target) = keys.target(pe, offset) else {
            return Err(Error::NotSymmetric { pe, offset, len: len as u64 });
        };
        let queue = &mut self.queues[pe];
        if let Transfer::Store { .. } | Transfer::Put { .. } = transfer
            && let Some(room) = queue.extend(owner, target, len, self.fences)
        {
            // SAFETY: there is room for the data, and the caller vouches for its source.
            unsafe { stage(transfer, room) };
        } else {
            // A full chain leaves only now, so that its last write could still grow.
            if queue.held() == CHAIN {
                self.ring(pe);
            }
            if self.queues[pe].is_full() {
                self.reap();
            }
            if let Some(error) = self.queues[pe].failure {
                return Err(error);
            }
            // SAFETY: the caller's promise is passed on.
            let Some(request) =
                (unsafe { self.request(owner, operation, transfer, target, keys) })?
            else {
                self.flush();
                self.reap();
                return Ok(Start::Busy);
            };
            self.push(pe, request);
            if self.queues[pe].held_bytes >= CHAIN_BYTES {
                self.ring(pe);
            }
        }
        if !operation.more {
            self.flush();
        }
        Ok(Start::Started)
    }

    /// The next request to the operation's target, with its data staged, if there is room for both.
    ///
    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[inline(always)]
    unsafe fn request(
        &mut self,
        owner: Owner,
        &Operation { pe, ticket, .. }: &Operation,
        transfer: &Transfer,
        target: Target,
        keys: &Table,
    ) -> Result<Option<Request>> {
        let (queue, len) = (&mut self.queues[pe], transfer.bytes());
        if queue.is_full() {
            return Ok(None);
        }
        let (verb, claim, buffer) = match *transfer {
            Transfer::Store { .. } => (Verb::Write, Claim::None, None),
            Transfer::Put { source, .. } => (Verb::Write, Claim::None, Some(source)),
            Transfer::Get { destination, .. } => {
                (Verb::Read, Claim::Due(destination), Some(destination))
            }
            Transfer::Atomic { atomic, result } => {
                (encode(&atomic)?.0, result.map_or(Claim::None, Claim::Due), None)
            }
            _ => return Err(UNDECLARED),
        };
        let in_place =
            buffer.filter(|_| len > COPIED).and_then(|b| Some((b, keys.local_key(b, len)?)));
        let (local, key, claim) = match in_place {
            Some((buffer, key)) => (buffer, key, Claim::Lent),
            None => {
                let room = match len {
                    ..=CELL => Some(self.staging.cell(pe, queue.next)),
                    _ => self.staging.lend(&mut queue.loans, queue.next, len),
                };
                let Some(room) = room else { return Ok(None) };
                // SAFETY: the room is free and large enough, and the caller vouches for a source.
                unsafe { stage(transfer, room) };
                (room, self.staging.key(), claim)
            }
        };
        Ok(Some(Request {
            verb,
            fenced: false,
            target,
            local,
            key,
            len: len as u32,
            claim,
            owner,
            ticket,
        }))
    }
}

const UNDECLARED: Error = Error::Unsupported {
    what: "an operation that the verbs transport does not declare",
    remedy: "start it through a context, which emulates it",
};

/// An atomic's verb, and the two operands that verbs wants.
#[inline]
fn encode(atomic: &Atomic) -> Result<(Verb, [u64; 2])> {
    match (atomic.width, atomic.op) {
        (Width::Bits64, AtomicOp::Fetch) => Ok((Verb::FetchAdd, [0, 0])),
        (Width::Bits64, AtomicOp::Add) => Ok((Verb::FetchAdd, [atomic.operand, 0])),
        (Width::Bits64, AtomicOp::CompareSwap) => {
            Ok((Verb::CompareSwap, [atomic.comparand, atomic.operand]))
        }
        _ => Err(UNDECLARED),
    }
}

/// Puts what a transfer sends into staging memory.
///
/// # Safety
///
/// `room` takes the transfer's bytes, and is a whole cell for an atomic. A source is valid.
#[inline(always)]
unsafe fn stage(transfer: &Transfer, room: NonNull<u8>) {
    // SAFETY: the caller vouches for both sides. A merged store may be at any alignment.
    unsafe {
        match *transfer {
            Transfer::Store { value, len: 8 } => room.cast().write_unaligned(value),
            Transfer::Store { value, len: 4 } => room.cast().write_unaligned(value as u32),
            Transfer::Store { value, len: 2 } => room.cast().write_unaligned(value as u16),
            Transfer::Store { value, .. } => room.write(value as u8),
            Transfer::Put { .. } => transfer.execute(room),
            Transfer::Atomic { atomic, .. } => {
                room.add(8).cast().write(encode(&atomic).map_or([0; 2], |(_, operands)| operands));
            }
            _ => {}
        }
    }
}
