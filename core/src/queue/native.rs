//! farput's own ring format. Its layout may change in any version, which kernels check.
//!
//! A command is one to three cells of two words. Each word has its own lap bit, so only 64-bit
//! atomicity is needed, a producer needs no fence, and the consumer clears nothing.
//!
//! | Word | Bit 0 | Other bits |
//! |---|---|---|
//! | head | lap | 1: bit 0 of the value; 2-7: opcode; 8-23: PE; 24-63: offset |
//! | tail | lap | bits 1-63 of the value |
//!
//! | Command | First cell's value | Second cell: value, offset | Third cell: value, offset |
//! |---|---|---|---|
//! | store, atomic | the value or operand | | |
//! | load | token | | |
//! | fence, quiet | 1 if only for the PE; its offset is the token | | |
//! | put, get | local address | length, token | for a put with signal: its value, its offset |
//! | long atomic | operand | comparand, token | if the second's PE is 1: the result's address |
//!
//! A token is a reply slot's number and a generation, or 0 for no reply. Each word of a reply has
//! half of the value, the generation and a status code. The value of a quiet for one PE is 1 if that
//! PE has finished.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::format::PlainStore;
use super::{Encode, Format, Ring, status};
use crate::{
    Action, Atomic, AtomicOp, Command, Error, MAX_PES, OFFSET_BITS, Peers, Result, Signal,
    SignalOp, Width,
};

crate::shared_constants! { NATIVE_CODES:
    /// Plus the base-2 logarithm of the length.
    OP_STORE = 1;
    /// Plus the base-2 logarithm of the length.
    OP_LOAD = 5;
    OP_PUT = 9;
    OP_GET = 10;
    OP_PUT_SIGNAL_SET = 11;
    OP_PUT_SIGNAL_ADD = 12;
    OP_FENCE = 13;
    OP_QUIET = 14;
    /// Every cell of a command but the first.
    OP_MORE = 15;
    /// Plus twice the `AtomicOp`, plus 1 for 64 bits.
    OP_ATOMIC = 16;
    /// Like `OP_ATOMIC`, but with a comparand and a reply.
    OP_LONG_ATOMIC = 32;
    OPCODE_SHIFT = 2;
    PE_SHIFT = 8;
    OFFSET_SHIFT = 24;
    /// A token has the slot below this bit, and the generation from it on.
    GENERATION_SHIFT = 16;
    /// Generations run from 1 to this.
    LAST_GENERATION = (1 << 24) - 1;
    REPLY_GENERATION_SHIFT = 32;
    REPLY_STATUS_SHIFT = 56;
}

/// farput's own ring format, which its device header produces: 16 bytes for a scalar put or atomic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Native;

#[derive(Clone, Copy, Debug)]
struct Cell {
    opcode: u64,
    pe: usize,
    offset: u64,
    value: u64,
}

impl Cell {
    #[inline(always)]
    fn more(value: u64, offset: u64) -> Self {
        Self { opcode: OP_MORE, pe: 0, offset, value }
    }

    #[inline(always)]
    fn load(ring: &Ring<'_>, index: u64) -> Option<Self> {
        let [head, tail] = ring.unit::<2>(index);
        let (head, tail, lap) = (head.load(Acquire), tail.load(Acquire), ring.lap(index));
        (((head ^ lap) | (tail ^ lap)) & 1 == 0).then_some(Self::parse(head, tail))
    }

    #[inline(always)]
    fn parse(head: u64, tail: u64) -> Self {
        Self {
            opcode: head >> OPCODE_SHIFT & 63,
            pe: (head >> PE_SHIFT) as u16 as usize,
            offset: head >> OFFSET_SHIFT,
            value: tail & !1 | head >> 1 & 1,
        }
    }

    #[inline(always)]
    fn store(&self, ring: &Ring<'_>, index: u64) {
        let ([head, tail], lap) = (ring.unit::<2>(index), ring.lap(index));
        let fields = self.offset << OFFSET_SHIFT
            | (self.pe as u64) << PE_SHIFT
            | self.opcode << OPCODE_SHIFT;
        head.store(fields | (self.value & 1) << 1 | lap, Release);
        tail.store(self.value & !1 | lap, Release);
    }

    fn atomic(&self) -> Atomic {
        let width = if self.opcode & 1 == 0 { Width::Bits32 } else { Width::Bits64 };
        Atomic::new(AtomicOp::ALL[self.opcode as usize >> 1 & 7], width, self.value)
    }
}

/// A command's cells, with no check that its fields fit.
#[inline(always)]
fn cells(command: &Command) -> (Cell, [Option<Cell>; 2]) {
    let token = command.reply.unwrap_or(0);
    let log = |len: usize| u64::from(len.trailing_zeros());
    let to = |opcode: u64, peers: Peers| match peers {
        Peers::One(pe) => (Cell { opcode, pe, offset: token, value: 1 }, [None; 2]),
        Peers::All => (Cell { opcode, pe: 0, offset: token, value: 0 }, [None; 2]),
    };
    match command.action {
        Action::Store { pe, offset, value, len } => {
            (Cell { opcode: OP_STORE + log(len), pe, offset, value }, [None; 2])
        }
        Action::Load { pe, offset, len } => {
            (Cell { opcode: OP_LOAD + log(len), pe, offset, value: token }, [None; 2])
        }
        Action::Put { pe, offset, source, len, signal } => {
            let opcode = match signal.map(|signal| signal.op) {
                None => OP_PUT,
                Some(SignalOp::Set) => OP_PUT_SIGNAL_SET,
                Some(SignalOp::Add) => OP_PUT_SIGNAL_ADD,
            };
            let signal = signal.map(|signal| Cell::more(signal.value, signal.offset));
            (Cell { opcode, pe, offset, value: source }, [Some(Cell::more(len, token)), signal])
        }
        Action::Get { pe, offset, destination, len } => (
            Cell { opcode: OP_GET, pe, offset, value: destination },
            [Some(Cell::more(len, token)), None],
        ),
        Action::Atomic { pe, offset, atomic, result } => {
            let first = |base: u64| Cell {
                opcode: base + 2 * atomic.op as u64 + atomic.width as u64,
                pe,
                offset,
                value: atomic.operand,
            };
            if token == 0 && result.is_none() && atomic.comparand == 0 {
                return (first(OP_ATOMIC), [None; 2]);
            }
            let second =
                Cell { pe: result.is_some().into(), ..Cell::more(atomic.comparand, token) };
            (first(OP_LONG_ATOMIC), [Some(second), result.map(|address| Cell::more(address, 0))])
        }
        Action::Fence(peers) => to(OP_FENCE, peers),
        Action::Quiet(peers) => to(OP_QUIET, peers),
    }
}

impl Format for Native {
    const UNIT_WORDS: usize = 2;
    const LONGEST: usize = 4;

    fn prepare(ring: &Ring<'_>, first_index: u64) {
        for index in (0..ring.units()).map(|nth| first_index.wrapping_add(nth)) {
            ring.unit::<2>(index).iter().for_each(|word| word.store(ring.lap(index) ^ 1, Relaxed));
        }
    }

    #[inline(always)]
    fn read(&mut self, ring: &Ring<'_>, index: u64) -> Result<Option<(Command, u64)>> {
        let Some(first @ Cell { opcode, pe, offset, value }) = Cell::load(ring, index) else {
            return Ok(None);
        };
        macro_rules! more {
            ($nth:literal) => {
                match Cell::load(ring, index.wrapping_add($nth)) {
                    None => return Ok(None),
                    Some(cell) if cell.opcode == OP_MORE => cell,
                    Some(cell) => return Err(Error::BadOpcode { opcode: cell.opcode as u32 }),
                }
            };
        }
        let peers = if value == 0 { Peers::All } else { Peers::One(pe) };
        let (action, token, units) = match opcode {
            OP_STORE..OP_LOAD => {
                (Action::Store { pe, offset, value, len: 1 << (opcode - OP_STORE) }, 0, 1)
            }
            OP_LOAD..OP_PUT => {
                (Action::Load { pe, offset, len: 1 << (opcode - OP_LOAD) }, value, 1)
            }
            OP_PUT..=OP_PUT_SIGNAL_ADD => {
                let Cell { value: len, offset: token, .. } = more!(1);
                let put = |signal| Action::Put { pe, offset, source: value, len, signal };
                match opcode {
                    OP_PUT => (put(None), token, 2),
                    OP_GET => (Action::Get { pe, offset, destination: value, len }, token, 2),
                    _ => {
                        let Cell { value, offset, .. } = more!(2);
                        let op =
                            if opcode == OP_PUT_SIGNAL_SET { SignalOp::Set } else { SignalOp::Add };
                        (put(Some(Signal { offset, op, value })), token, 3)
                    }
                }
            }
            OP_FENCE => (Action::Fence(peers), offset, 1),
            OP_QUIET => (Action::Quiet(peers), offset, 1),
            OP_ATOMIC..OP_LONG_ATOMIC => {
                (Action::Atomic { pe, offset, atomic: first.atomic(), result: None }, 0, 1)
            }
            OP_LONG_ATOMIC..48 => {
                let second = more!(1);
                let result = if second.pe == 1 { Some(more!(2).value) } else { None };
                let atomic = first.atomic().expecting(second.value);
                (
                    Action::Atomic { pe, offset, atomic, result },
                    second.offset,
                    2 + u64::from(result.is_some()),
                )
            }
            _ => return Err(Error::BadOpcode { opcode: opcode as u32 }),
        };
        if token != 0 && reply_slot(ring, token).is_none() {
            return Err(Error::BadBuffer { address: token, len: 16 });
        }
        Ok(Some((Command::new(action, (token != 0).then_some(token)), units)))
    }

    #[inline(always)]
    fn peek_store(&self, unit: &[super::Word], lap: u64) -> Option<PlainStore> {
        let (head, tail) = (unit[0].load(Acquire), unit[1].load(Acquire));
        let Cell { pe, offset, value, .. } = Cell::parse(head, tail);
        // The opcode and the head's lap bit in one comparison.
        let is_store = head as u8 & !2 == ((OP_STORE + 3) << OPCODE_SHIFT | lap) as u8;
        (is_store && (tail ^ lap) & 1 == 0).then_some(PlainStore { pe, offset, value })
    }

    #[inline(always)]
    fn peek_word(
        &self,
        unit: &[super::Word],
        lap: u64,
        pe: usize,
        start: u64,
    ) -> Option<(u64, u64)> {
        let (head, tail) = (unit[0].load(Acquire), unit[1].load(Acquire) ^ lap);
        let first =
            start << OFFSET_SHIFT | (pe as u64) << PE_SHIFT | (OP_STORE + 3) << OPCODE_SHIFT;
        // A wrong lap, opcode or PE, or a misaligned offset, leaves low bits set. The rotation moves
        // them to the top, which puts the word out of range.
        let word = (head & !2).wrapping_sub(first | lap).rotate_right(OFFSET_SHIFT as u32 + 3);
        (tail & 1 == 0).then_some((word, tail | head >> 1 & 1))
    }

    #[inline]
    fn reply(&mut self, ring: &Ring<'_>, token: u64, outcome: Result<u64>) {
        let (code, value) = match outcome.map_err(|error| status::encode(&error)) {
            Ok(value) => (status::OK, value),
            Err((code, [pe, ..])) => (code, pe),
        };
        let tag = code << REPLY_STATUS_SHIFT | generation(token) << REPLY_GENERATION_SHIFT;
        if let Some([low, high]) = reply_slot(ring, token) {
            low.store(tag | value & 0xffff_ffff, Release);
            high.store(tag | value >> 32, Release);
        }
    }
}

#[inline(always)]
fn reply_slot<'q>(ring: &Ring<'q>, token: u64) -> Option<&'q [super::Word; 2]> {
    ring.replies.as_chunks().0.get(token as usize % (1 << GENERATION_SHIFT))
}

#[inline(always)]
fn generation(token: u64) -> u64 {
    token >> GENERATION_SHIFT & LAST_GENERATION
}

// SAFETY: `read` is the inverse of `cells`, and a reply has its token's generation.
unsafe impl Encode for Native {
    #[inline(always)]
    fn units(command: &Command) -> Result<u64> {
        let unfit = |rule| Err(Error::Invalid { rule });
        match command.action {
            Action::Store { len, .. } | Action::Load { len, .. }
                if !matches!(len, 1 | 2 | 4 | 8) =>
            {
                return unfit("a scalar has 1, 2, 4 or 8 bytes");
            }
            Action::Store { .. } if command.reply.is_some() => {
                return unfit("an inline put has no reply: follow it with a quiet");
            }
            _ if command.reply == Some(0) => return unfit("a reply's token cannot be 0"),
            _ => {}
        }
        let (first, [second, third]) = cells(command);
        let offset_of = |cell: Option<Cell>| cell.map_or(0, |cell| cell.offset);
        let offsets = first.offset | offset_of(second) | offset_of(third);
        if first.pe >= MAX_PES {
            return Err(Error::BadPe { pe: first.pe, size: MAX_PES });
        }
        if offsets >> OFFSET_BITS != 0 {
            return unfit("an offset or a token has at most 40 bits");
        }
        Ok(1 + u64::from(second.is_some()) + u64::from(third.is_some()))
    }

    #[inline(always)]
    fn write(ring: &Ring<'_>, index: u64, command: &Command) {
        // Unrolled by hand, since a loop keeps the compiler from removing the code for absent
        // cells.
        let (first, [second, third]) = cells(command);
        first.store(ring, index);
        if let Some(second) = second {
            second.store(ring, index.wrapping_add(1));
        }
        if let Some(third) = third {
            third.store(ring, index.wrapping_add(2));
        }
    }

    fn expect(ring: &Ring<'_>, slot: usize) -> u64 {
        let last = ring.replies[2 * slot].load(Relaxed) >> REPLY_GENERATION_SHIFT & LAST_GENERATION;
        (last % LAST_GENERATION + 1) << GENERATION_SHIFT | slot as u64
    }

    fn answer(ring: &Ring<'_>, token: u64) -> Option<Result<u64>> {
        let [low, high] = reply_slot(ring, token)?.each_ref().map(|word| word.load(Acquire));
        let fresh =
            |word: u64| word >> REPLY_GENERATION_SHIFT & LAST_GENERATION == generation(token);
        let value = high << 32 | low & 0xffff_ffff;
        (fresh(low) && fresh(high)).then(|| match low >> REPLY_STATUS_SHIFT {
            status::OK => Ok(value),
            code => Err(status::decode(code, [value, 0, 0])),
        })
    }
}
