//! The producer for CPU threads. It uses symmetric offsets as symmetric addresses.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use farput_core::queue::{Encode, Producer, Ring, status};
use farput_core::{
    Action, Atomic, AtomicOp, Command, Error, MAX_PES, Peers, Result, SignalOp, Start, Width,
};

use super::element::Slot;
use super::reply::Replies;
use super::{Datatype, Element, Kind, Operator, ReverseOffload};

impl Element {
    /// Writes this element into a ring unchanged, or returns `Busy` if the ring is full.
    pub fn push(self, producer: &mut Producer<'_, ReverseOffload<'_>>) -> Start {
        let Some(index) = producer.reserve(1) else { return Start::Busy };
        publish(producer.ring(), index, self);
        producer.announce(index);
        Start::Started
    }
}

#[inline(always)]
fn publish(ring: &Ring<'_>, index: u64, element: Element) {
    let slot = Slot::at(ring, index);
    slot.store(element);
    // A flush does not order the writes that it carries, so flush the fields before setting the
    // flag.
    ring.flush();
    slot.set_valid(true);
}

fn atomic(Atomic { op, width, operand, comparand, .. }: Atomic) -> Option<Element> {
    let (kind, operator, size) = match op {
        AtomicOp::Fetch => (Kind::AmoFop, Operator::Sum, 0),
        AtomicOp::Swap => (Kind::AmoFop, Operator::Replace, operand),
        AtomicOp::CompareSwap => (Kind::AmoFcas, Operator::Sum, operand),
        AtomicOp::Add | AtomicOp::FloatAdd => (Kind::AmoFop, Operator::Sum, operand),
        AtomicOp::And => (Kind::AmoFop, Operator::And, operand),
        AtomicOp::Or => (Kind::AmoFop, Operator::Or, operand),
        AtomicOp::Xor => (Kind::AmoFop, Operator::Xor, operand),
        _ => return None,
    };
    let datatype = match (op, width) {
        (AtomicOp::FloatAdd, Width::Bits32) => Datatype::Float,
        (AtomicOp::FloatAdd, Width::Bits64) => Datatype::Double,
        (_, Width::Bits32) => Datatype::Int,
        (_, Width::Bits64) => Datatype::UnsignedLong,
    };
    let (op, datatype) = (operator as i32, datatype as i32);
    Some(Element { op, datatype, size, compare: comparand, ..Element::new(kind) })
}

/// An action's first element and its PE. `status` is the address of its status byte, or 0.
#[inline(always)]
fn first_element(action: &Action, status: u64) -> Option<(Element, usize)> {
    let result_word = if status == 0 { 0 } else { status.wrapping_add(8) };
    let either = |blocking: Kind, other: Kind| if status == 0 { other } else { blocking };
    let moving = |kind, src, dst, size| Element { src, dst, size, ..Element::new(kind) };
    let (element, pe) = match *action {
        Action::Store { pe, offset, value, len } => {
            (moving(Kind::P, value, offset, len as u64), pe)
        }
        Action::Load { pe, offset, len } if status != 0 => {
            (moving(Kind::Get, offset, result_word, len as u64), pe)
        }
        Action::Put { pe, offset, source, len, .. } => {
            (moving(either(Kind::Put, Kind::PutNbi), source, offset, len), pe)
        }
        Action::Get { pe, offset, destination, len } => {
            (moving(either(Kind::Get, Kind::GetNbi), offset, destination, len), pe)
        }
        Action::Atomic { pe, offset, atomic: what, result } => {
            (Element { src: result.unwrap_or(result_word), dst: offset, ..atomic(what)? }, pe)
        }
        // The format has no fence or quiet for one PE, so these cover all PEs.
        Action::Fence(Peers::All | Peers::One(_)) => (Element::new(Kind::Fence), 0),
        Action::Quiet(Peers::All | Peers::One(_)) => (Element::new(Kind::Quiet), 0),
        _ => return None,
    };
    Some((Element { pe: pe as i32, status, ..element }, pe))
}

/// A token is a reply slot's number plus 1. The slot's first word holds the status byte, and above
/// it the command's PE, so that an error can name it.
// SAFETY: `read` gives back the element's addresses, and only `reply` sets a status byte.
unsafe impl Encode for ReverseOffload<'_> {
    fn reads_back(&self) -> bool {
        self.replies.is_none()
    }

    #[inline(always)]
    fn units(command: &Command) -> Result<u64> {
        let unfit = |rule| Err(Error::Invalid { rule });
        match first_element(&command.action, command.reply.map_or(0, |_| 1)) {
            _ if command.reply == Some(0) => unfit("a reply's token cannot be 0"),
            None => unfit("the reverse-offload format has no such command"),
            Some((_, pe)) if pe >= MAX_PES => Err(Error::BadPe { pe, size: MAX_PES }),
            _ if matches!(command.action, Action::Put { signal: Some(_), .. }) => Ok(3),
            _ => Ok(1),
        }
    }

    #[inline(always)]
    fn write(ring: &Ring<'_>, index: u64, command: &Command) {
        let slot = command.reply.map(|token| token - 1);
        let status = slot.map_or(0, |slot| Replies::of(ring, None).address_of(slot));
        let first = |action: &Action, status: u64| {
            first_element(action, status).expect("`units` has accepted the command")
        };
        let (element, pe) = first(&command.action, status);
        if let Some([word, _]) = slot.and_then(|slot| ring.replies.as_chunks().0.get(slot as usize))
        {
            word.store(((pe as u64) << 8).to_le(), Relaxed);
        }
        publish(ring, index, element);
        if let Action::Put { signal: Some(signal), .. } = command.action {
            let op = if signal.op == SignalOp::Set { AtomicOp::Swap } else { AtomicOp::Add };
            let atomic = Atomic::new(op, Width::Bits64, signal.value);
            let update = Action::Atomic { pe, offset: signal.offset, atomic, result: None };
            publish(ring, index.wrapping_add(1), Element::new(Kind::Fence));
            publish(ring, index.wrapping_add(2), first(&update, 0).0);
        }
    }

    fn expect(ring: &Ring<'_>, slot: usize) -> u64 {
        ring.replies[2 * slot..][..2].iter().for_each(|word| word.store(0, Relaxed));
        slot as u64 + 1
    }

    fn answer(ring: &Ring<'_>, token: u64) -> Option<Result<u64>> {
        let [word, result] = ring.replies.as_chunks().0.get(token.checked_sub(1)? as usize)?;
        let word = u64::from_le(word.load(Acquire));
        Some(match (word & 0xff).checked_sub(1)? {
            status::OK => Ok(result.load(Relaxed)),
            code => Err(status::decode(code, [word >> 8, 0, 0])),
        })
    }
}
