//! Decodes elements into commands.

use farput_core::{Action, Atomic, AtomicOp, Command, Error, Peers, Result, Width};

use super::reply::{Notice, Replies};
use super::{Datatype, Element, Kind, Operator};

/// What an element's addresses mean.
#[derive(Clone, Copy, Debug)]
pub(super) struct Addresses {
    /// Subtract this from a symmetric address to get its offset.
    pub bias: u64,
    pub replies: Replies,
}

/// The command of an element, or `None` for a collective.
#[inline(always)]
pub(super) fn command(element: &Element, addresses: Addresses) -> Result<Option<Command>> {
    let &Element { src, dst, size, .. } = element;
    let Addresses { bias, replies } = addresses;
    let kind =
        Kind::from_code(element.kind).ok_or(Error::BadOpcode { opcode: element.kind as u32 })?;
    let status = match kind {
        Kind::PutNbi | Kind::GetNbi => None,
        _ => replies.status(element.status)?,
    };
    let result_word = |address: u64| status.and(replies.word(address));
    let (pe, len) = (element.pe as u32 as usize, size as usize);
    let offset =
        if matches!(kind, Kind::Get | Kind::GetNbi) { src } else { dst }.wrapping_sub(bias);
    let (action, result) = match kind {
        Kind::Put | Kind::PutNbi => {
            (Action::Put { pe, offset, source: src, len: size, signal: None }, None)
        }
        Kind::P => {
            let unused_bits = 64 - 8 * size.clamp(1, 8);
            (Action::Store { pe, offset, value: src & u64::MAX >> unused_bits, len }, None)
        }
        // An empty get only asks whether a PE is reachable. It runs as a quiet, since a failed get
        // would count as a lost command.
        Kind::Get if size == 0 && dst == 0 => (Action::Quiet(Peers::One(pe)), None),
        Kind::Get | Kind::GetNbi => match result_word(dst) {
            word @ Some(_) => (Action::Load { pe, offset, len }, word),
            None => (Action::Get { pe, offset, destination: dst, len: size }, None),
        },
        Kind::AmoFop | Kind::AmoFcas => {
            let word = result_word(src);
            let result = (word.is_none() && src != 0).then_some(src);
            (Action::Atomic { pe, offset, atomic: atomic(kind, element)?, result }, word)
        }
        Kind::Fence if status.is_none() => (Action::Fence(Peers::All), None),
        // A producer that waits for a fence may follow it with direct stores, so it needs a full
        // quiet.
        Kind::Fence | Kind::Quiet | Kind::Finalize => (Action::Quiet(Peers::All), None),
        _ => return Ok(None),
    };
    Ok(Some(Command::new(action, status.map(|status| Notice::Producer { status, result }.token()))))
}

#[inline]
fn atomic(kind: Kind, element: &Element) -> Result<Atomic> {
    const UNSUPPORTED: Error = Error::Unsupported {
        what: "this atomic's operator or datatype",
        remedy: "use SUM, REPLACE, AND, OR or XOR on a word of 4 or 8 bytes",
    };
    let datatype = Datatype::from_code(element.datatype).ok_or(UNSUPPORTED)?;
    let width = match datatype.bytes() {
        4 => Width::Bits32,
        8 => Width::Bits64,
        _ => return Err(UNSUPPORTED),
    };
    let of = |op: AtomicOp| Atomic::new(op, width, element.size);
    if kind == Kind::AmoFcas {
        return Ok(of(AtomicOp::CompareSwap).expecting(element.compare));
    }
    let is_float = matches!(datatype, Datatype::Float | Datatype::Double);
    Ok(of(match Operator::from_code(element.op) {
        Some(Operator::Replace) => AtomicOp::Swap,
        Some(Operator::Sum) if is_float => AtomicOp::FloatAdd,
        Some(Operator::Sum) if element.size == 0 && element.src != 0 => AtomicOp::Fetch,
        Some(Operator::Sum) => AtomicOp::Add,
        Some(Operator::And) => AtomicOp::And,
        Some(Operator::Or) => AtomicOp::Or,
        Some(Operator::Xor) => AtomicOp::Xor,
        _ => return Err(UNSUPPORTED),
    }))
}
