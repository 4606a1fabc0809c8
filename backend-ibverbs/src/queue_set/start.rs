//! From an operation to a work request.

use std::ptr::NonNull;

use farput_core::{Atomic, AtomicOp, Error, Operation, Result, Start, Transfer, Width};
use rdma_sys::ibv_wr_opcode::{IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};

use super::QueueSet;
use super::request::{BufferUse, Owner, Record, Request, Verb};
use super::staging::CELL;
use crate::keys::{KeyTable, Target};

/// Up to this size a copy is cheaper than keeping the caller's buffer for a round trip.
const COPIED: usize = 1024;

/// A chain is posted once it has this much data, so that the wire is busy while the next is built.
const CHAIN_BYTES: usize = 64 << 10;

impl QueueSet {
    /// # Safety
    ///
    /// As for [`Endpoint::start`](farput_core::Endpoint::start).
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        owner: Owner,
        operation: &Operation,
        keys: &KeyTable,
    ) -> Result<Start> {
        // `add` is inlined into each arm, which specialises it for that kind of transfer.
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match operation.transfer {
                store @ Transfer::Store { len: 8, .. } => self.add(owner, operation, store, keys),
                put @ Transfer::Put { .. } => self.add(owner, operation, put, keys),
                atomic @ Transfer::Atomic { .. } => self.add(owner, operation, atomic, keys),
                other => self.add(owner, operation, other, keys),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start), and `transfer` is the operation's.
    #[inline(always)]
    unsafe fn add(
        &mut self,
        owner: Owner,
        operation: &Operation,
        transfer: Transfer,
        keys: &KeyTable,
    ) -> Result<Start> {
        let (verb, len, buffer) = match transfer {
            Transfer::Store { len, .. } => (Verb::Write, len, None),
            Transfer::Put { source, len } => (Verb::Write, len, Some(source)),
            Transfer::Get { destination, len } => (Verb::Read, len, Some(destination)),
            Transfer::Atomic { atomic, .. } => (encode(&atomic).ok_or(UNDECLARED)?, 8, None),
            _ => return Err(UNDECLARED),
        };
        let &Operation { pe, offset, .. } = operation;
        let Some(target) = keys.target(pe, offset) else {
            return Err(Error::NotSymmetric { pe, offset, len: len as u64 });
        };
        let queue = &mut self.queues[pe];
        if verb == Verb::Write
            && let Some(before) = queue.extend(owner, target, len, self.fences)
        {
            // SAFETY: the last request's cell has room, and the caller vouches for a source.
            unsafe { stage(transfer, self.staging.cell(pe, queue.next - 1).add(before)) };
        } else {
            if verb == Verb::Write && queue.needs_read(self.fences) && !self.add_read(pe, target) {
                return self.refuse(pe);
            }
            if !self.queues[pe].takes_more() && !self.open(pe) {
                return self.refuse(pe);
            }
            let queue = &mut self.queues[pe];
            let in_place =
                buffer.filter(|_| len > COPIED).and_then(|b| Some((b, keys.local_key(b, len)?)));
            let (local, key, buffer_use) = if let Some((buffer, key)) = in_place {
                (buffer, key, BufferUse::InPlace { at: buffer, len: len as u32 })
            } else {
                let room = match len {
                    ..=CELL => Some(self.staging.cell(pe, queue.next)),
                    _ => self.staging.allocate(&mut queue.blocks, queue.next, len),
                };
                let Some(room) = room else { return self.refuse(pe) };
                // SAFETY: the room is free and large enough, and the caller vouches for a source.
                (room, self.staging.key(), unsafe { stage(transfer, room) })
            };
            let record = Record { owner, ticket: operation.ticket, buffer_use };
            queue.push(Request { verb, target, local, key, len }, record, self.fences);
            if queue.held_bytes >= CHAIN_BYTES {
                self.post_held(pe);
            }
        }
        if !operation.more {
            self.flush();
        }
        Ok(Start::Started)
    }

    /// Adds a read of the byte at `target`, which ends only after all earlier writes have been placed.
    /// Says whether there was room.
    #[inline(never)]
    fn add_read(&mut self, pe: usize, target: Target) -> bool {
        if !self.queues[pe].takes_more() && !self.open(pe) {
            return false;
        }
        let queue = &mut self.queues[pe];
        let (local, key) = (self.staging.cell(pe, queue.next), self.staging.key());
        let read = Request { verb: Verb::Read, target, local, key, len: 1 };
        queue.push(read, Record::EMPTY, self.fences);
        true
    }

    /// The answer when the queue to `pe` has no room: its error if it has failed, and otherwise `Busy`.
    #[cold]
    fn refuse(&mut self, pe: usize) -> Result<Start> {
        if let Some(error) = self.queues[pe].failure {
            return Err(error);
        }
        self.flush();
        self.poll_completions();
        Ok(Start::Busy)
    }
}

const UNDECLARED: Error = Error::Unsupported {
    what: "an operation that the verbs transport does not declare",
    remedy: "start it through a context, which emulates it",
};

#[inline(always)]
fn encode(&Atomic { op, width, operand, comparand, .. }: &Atomic) -> Option<Verb> {
    let (opcode, operands) = match (width, op) {
        (Width::Bits64, AtomicOp::Fetch) => (IBV_WR_ATOMIC_FETCH_AND_ADD, [0, 0]),
        (Width::Bits64, AtomicOp::Add) => (IBV_WR_ATOMIC_FETCH_AND_ADD, [operand, 0]),
        (Width::Bits64, AtomicOp::CompareSwap) => (IBV_WR_ATOMIC_CMP_AND_SWP, [comparand, operand]),
        _ => return None,
    };
    Some(Verb::Atomic(opcode, operands))
}

/// Puts what a transfer sends into staging memory, and says what is to be taken from there later.
///
/// # Safety
///
/// `room` takes the transfer's bytes, and a source is valid.
#[inline(always)]
unsafe fn stage(transfer: Transfer, room: NonNull<u8>) -> BufferUse {
    // SAFETY: the caller vouches for both sides. A merged store may be at any alignment.
    unsafe {
        match transfer {
            Transfer::Store { value, len: 8 } => room.cast().write_unaligned(value),
            Transfer::Store { value, len: 4 } => room.cast().write_unaligned(value as u32),
            Transfer::Store { value, len: 2 } => room.cast().write_unaligned(value as u16),
            Transfer::Store { value, .. } => room.write(value as u8),
            Transfer::Put { .. } => transfer.execute(room),
            Transfer::Get { destination, len } => {
                return BufferUse::Bytes { from: room, to: destination, len: len as u32 };
            }
            Transfer::Atomic { result: Some(to), .. } => return BufferUse::Word { from: room, to },
            _ => {}
        }
    }
    BufferUse::None
}
