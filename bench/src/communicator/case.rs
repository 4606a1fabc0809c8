//! What is measured, and what its result should be.

use std::fmt;

use farput::bf16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    AllToAll,
    /// To the next member, and from the one before.
    SendReceive,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Bfloat16,
    F32,
    U8,
}

impl Type {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bfloat16 => 2,
            Self::F32 => 4,
            Self::U8 => 1,
        }
    }

    /// Appends `value`, which is a whole number that every type holds exactly.
    fn append(self, value: u8, to: &mut Vec<u8>) {
        match self {
            Self::Bfloat16 => to.extend(bf16::from(value).to_ne_bytes()),
            Self::F32 => to.extend(f32::from(value).to_ne_bytes()),
            Self::U8 => to.push(value),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrays {
    Ordinary,
    Symmetric,
    SymmetricInPlace,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub call: Call,
    /// The length of the longer array.
    pub bytes: usize,
    pub element: Type,
    pub arrays: Arrays,
    /// Whether each call is launched by itself, and not replayed in a graph.
    pub is_eager: bool,
}

/// Inputs repeat after this many elements, which is a prime.
const PERIOD: usize = 8191;

fn value(rank: usize, at: usize) -> u8 {
    (((at % PERIOD + PERIOD * rank) as u32).wrapping_mul(0x9e37_79b9) >> 28) as u8
}

impl Case {
    pub fn new(call: Call, bytes: usize) -> Self {
        Self { call, bytes, element: Type::Bfloat16, arrays: Arrays::Ordinary, is_eager: false }
    }

    /// The elements of one member's block, or of the array if it has no blocks.
    pub fn count(&self, pes: usize) -> usize {
        let has_blocks =
            matches!(self.call, Call::ReduceScatter | Call::AllGather | Call::AllToAll);
        self.bytes / self.element.bytes() / if has_blocks { pes } else { 1 }
    }

    /// The elements of the destination and of the source.
    pub fn lengths(&self, pes: usize) -> [usize; 2] {
        let blocks = match self.call {
            Call::ReduceScatter => [1, pes],
            Call::AllGather => [pes, 1],
            Call::AllToAll => [pes, pes],
            _ => [1, 1],
        };
        blocks.map(|blocks| blocks * self.count(pes))
    }

    /// Appends `len` elements that repeat as inputs do.
    fn repeat(&self, len: usize, element: impl Fn(usize) -> u8, to: &mut Vec<u8>) {
        let (start, end) = (to.len(), to.len() + len * self.element.bytes());
        (0..len.min(PERIOD)).for_each(|at| self.element.append(element(at), to));
        while to.len() < end {
            to.extend_from_within(start..to.len().min(start + end - to.len()));
        }
    }

    pub fn input(&self, rank: usize, pes: usize) -> Vec<u8> {
        let mut input = Vec::new();
        self.repeat(self.lengths(pes)[1], |at| value(rank, at), &mut input);
        input
    }

    /// What the destination should begin with.
    pub fn result(&self, rank: usize, pes: usize) -> Vec<u8> {
        let (count, mut result) = (self.count(pes), Vec::new());
        let sum = |at: usize| (0..pes).map(|other| value(other, at)).sum();
        let mut append = |element: &dyn Fn(usize) -> u8| self.repeat(count, element, &mut result);
        match self.call {
            Call::Reduce if rank != 0 => {}
            Call::AllReduce | Call::Reduce => append(&sum),
            Call::ReduceScatter => append(&|at| sum(rank * count + at)),
            Call::AllGather => (0..pes).for_each(|other| append(&|at| value(other, at))),
            Call::Broadcast => append(&|at| value(0, at)),
            Call::AllToAll => {
                (0..pes).for_each(|other| append(&|at| value(other, rank * count + at)))
            }
            Call::SendReceive => append(&|at| value((rank + pes - 1) % pes, at)),
        }
        result
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = [(20, "MiB"), (10, "KiB"), (0, "B")]
            .into_iter()
            .find(|&(shift, _)| self.bytes.trailing_zeros() >= shift)
            .unwrap_or_default();
        write!(f, "{:?}, {} {unit}", self.call, self.bytes >> shift)?;
        let notes = [
            (self.element == Type::F32, ", f32"),
            (self.element == Type::U8, ", u8"),
            (self.arrays != Arrays::Ordinary, ", symmetric"),
            (self.arrays == Arrays::SymmetricInPlace, ", in place"),
            (self.is_eager, ", eager"),
        ];
        notes.into_iter().filter(|note| note.0).try_for_each(|note| f.write_str(note.1))
    }
}
