//! The format for producers on the CPU. They write what a kernel would, and wait as it would.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_core::queue::{Encode, Ring};
use farput_core::{Action, Atomic, AtomicOp, Command, Error, Peers, Result};

use super::atomic::ADDRESSED;
use super::quiet::bytes;
use super::{Nvshmem, reply};
use crate::wire::{Amo, Code, DEFAULT_QUEUE_PAIR, Pair, Position, Remote, Request, Transfer, mask};
use crate::{Counters, Version};

const VERSION: Version = Version::V3_8_0;

/// Marks the flag of a reply slot that is used for a quiet. The flag's other bits index the counter
/// to watch, and the slot's value is the position that the counter must reach.
const WATCHES: u64 = 1 << 62;

const UNANSWERED: Error = Error::Unsupported {
    what: "this command with a reply, in NVSHMEM's format,",
    remedy: "only atomics and quiets are answered; send the others without one, and then a quiet",
};

fn amo(target: Remote, atomic: Atomic, result: Option<u64>, reply: Option<u64>) -> Result<Amo> {
    let (plain, fetching) = match atomic.op {
        AtomicOp::Fetch => (Code::Fetch, Code::Fetch),
        AtomicOp::Swap => (Code::Set, Code::Swap),
        AtomicOp::CompareSwap => (Code::CompareSwap, Code::CompareSwap),
        AtomicOp::Add | AtomicOp::FloatAdd => (Code::Add, Code::FetchAdd),
        AtomicOp::And => (Code::And, Code::FetchAnd),
        AtomicOp::Or => (Code::Or, Code::FetchOr),
        AtomicOp::Xor => (Code::Xor, Code::FetchXor),
        _ => return Err(Error::Invalid { rule: "NVSHMEM has no such atomic" }),
    };
    let (code, ticket) = match (result, reply) {
        (None, None) => (plain, if plain.fetches() { ADDRESSED } else { 0 }),
        (None, Some(slot @ ..ADDRESSED)) => (fetching, slot),
        (Some(address @ 1..ADDRESSED), None) => (fetching, ADDRESSED | address),
        (Some(address), None) => return Err(Error::BadBuffer { address, len: 8 }),
        (_, Some(_)) => return Err(UNANSWERED),
    };
    let Atomic { op, width, operand, comparand, .. } = atomic;
    let float = op == AtomicOp::FloatAdd;
    Ok(Amo { target, code, float, len: width.bytes(), operand, comparand, ticket })
}

/// The request for a command. A quiet for all PEs has none: it goes through the counters.
#[inline(always)]
fn request<'a>(command: &Command, pair: &'a mut [Pair; 1]) -> Result<Option<Request<'a>>> {
    let transfer = |pe: usize, offset: u64, local: u64, len: u64| Transfer {
        remote: Remote::new(pe, offset),
        local,
        len,
        in_region: false,
    };
    if let Action::Fence(Peers::One(pe)) | Action::Quiet(Peers::One(pe)) = command.action {
        if pe >= VERSION.max_pes() {
            return Err(Error::BadPe { pe, size: VERSION.max_pes() });
        }
        *pair = [Pair { pe: pe as u16, queue_pair: DEFAULT_QUEUE_PAIR }];
    }
    Ok(Some(match command.action {
        Action::Quiet(Peers::One(_)) => Request::QuietPairs(pair),
        Action::Quiet(_) => return Ok(None),
        Action::Atomic { pe, offset, atomic, result } => {
            Request::Amo(amo(Remote::new(pe, offset), atomic, result, command.reply)?)
        }
        _ if command.reply.is_some() => return Err(UNANSWERED),
        Action::Store { pe, offset, value, len } => {
            Request::P { to: Remote::new(pe, offset), value: value & mask(len.clamp(1, 8)), len }
        }
        Action::Put { pe, offset, source, len, signal } => {
            let put = transfer(pe, offset, source, len);
            signal.map_or(Request::Put(put), |signal| Request::PutSignal(put, signal))
        }
        Action::Get { pe, offset, destination, len } => {
            Request::Get(transfer(pe, offset, destination, len))
        }
        Action::Fence(Peers::One(_)) => Request::FencePairs(pair),
        Action::Fence(_) => Request::Fence,
        _ => return Err(UNANSWERED),
    }))
}

// SAFETY: `read` gives each address and length as it was written. A fetch is answered by `reply`,
// and a quiet by a counter that passes it only once `reply` has ended it.
unsafe impl Encode for Nvshmem {
    fn reads_back(&self) -> bool {
        self.version == VERSION && !self.producers_are_kernels
    }

    #[inline(always)]
    fn units(command: &Command) -> Result<u64> {
        request(command, &mut Default::default())?.map_or(Ok(0), |request| request.words(VERSION))
    }

    #[inline(always)]
    fn write(ring: &Ring<'_>, index: u64, command: &Command) {
        let (mut pair, mut end) = (Default::default(), index);
        let store = |word: u64| {
            // Releases a put's source to the consumer.
            ring.unit::<1>(end)[0].store(word, Release);
            end = end.wrapping_add(1);
        };
        let counter = match request(command, &mut pair).expect("`units` accepted it") {
            Some(request) => {
                let start = Position::in_ring(index, ring.units());
                request.emit(VERSION, start, store).expect("`units` accepted it");
                Counters::COMPLETE
            }
            None => {
                Counters::of(ring).word(Counters::QUIET_ISSUE).fetch_max(bytes(index), Release);
                Counters::QUIET_ACK
            }
        };
        if let (Action::Quiet(_), Some(token)) = (command.action, command.reply) {
            let ([position, flag], _) = reply::slot(ring, token);
            position.store(bytes(end), Relaxed);
            flag.store(WATCHES | counter as u64, Release);
        }
    }

    #[inline]
    fn expect(ring: &Ring<'_>, slot: usize) -> u64 {
        // The flag is reset on each use, so the ticket is always that of the first lap.
        ring.replies[2 * slot + 1].store(0, Relaxed);
        slot as u64
    }

    #[inline]
    fn answer(ring: &Ring<'_>, token: u64) -> Option<Result<u64>> {
        let ([position, flag], _) = reply::slot(ring, token);
        let state = flag.load(Acquire);
        if state & WATCHES == 0 {
            return reply::delivered(ring, token);
        }
        let reached = Counters::of(ring).word((state & !WATCHES) as usize).load(Acquire);
        (reached >= position.load(Relaxed)).then_some(Ok(0))
    }
}

/// For farput's own producers on the CPU.
impl Default for Nvshmem {
    fn default() -> Self {
        Self::new(VERSION)
    }
}
