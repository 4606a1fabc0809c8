//! The arguments of the kernels behind stream operations, for Rust and C++ alike.

use bytemuck::{Pod, Zeroable};
use farput_core::{Error, Number, NumberKind, Reduction, Result, number_kind};
use farput_core::{shared_constants, shared_struct};

use super::{Members, REDUCTIONS};

shared_constants! { STREAM_CODES:
    /// The threads of a block that moves data.
    STREAM_THREADS = 512;
    /// A copy takes a block for each this many bytes, up to the most blocks.
    STREAM_BYTES_PER_BLOCK = 64 << 10;
    STREAM_MOST_BLOCKS = 256;
    /// A strided element counts as this many bytes.
    STREAM_STRIDED_BYTES = 32;
    /// A team's collective on one block takes a warp of 32 threads for each this many bytes.
    STREAM_BYTES_PER_WARP = 2 << 10;
    /// The stages of a team's collective. One that takes several blocks has a launch for each.
    STAGE_OPEN = 1;
    STAGE_MOVE = 2;
    STAGE_CLOSE = 4;
}

/// Defines an enumeration, and the list of its variants from which the header's copy is generated.
macro_rules! shared_enum {
    ($(#[$meta:meta])* $name:ident: $($variant:ident),* $(,)?) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name {
            $($variant),*
        }

        impl $name {
            #[allow(dead_code, reason = "the header is generated in a test")]
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}
pub(crate) use shared_enum;

shared_enum! {
    /// The type of a call's elements, for a kernel that serves several.
    ElementType: U8, U16, U32, U64, I8, I16, I32, I64, F32, F64, Half, Bfloat16
}

impl ElementType {
    pub fn of<T: Number>() -> Self {
        Self::with(number_kind::<T>(), size_of::<T>())
    }

    /// The type of this kind whose elements have `bytes`.
    pub fn with(kind: NumberKind, bytes: usize) -> Self {
        let width = bytes.ilog2() as usize;
        match kind {
            NumberKind::Unsigned => [Self::U8, Self::U16, Self::U32, Self::U64][width],
            NumberKind::Signed => [Self::I8, Self::I16, Self::I32, Self::I64][width],
            NumberKind::Float => [Self::F32, Self::F64][width - 2],
            NumberKind::Half => Self::Half,
            NumberKind::Bfloat16 => Self::Bfloat16,
        }
    }

    /// The number that kernels give `reduction`, if it applies to this type.
    pub fn operator(self, reduction: Reduction) -> Result<u64> {
        let known = if self >= Self::F32 { &REDUCTIONS[..4] } else { &REDUCTIONS };
        let number = known.iter().position(|&other| other == reduction);
        Ok(number.ok_or(Error::Invalid { rule: "and, or and xor reduce integers only" })? as u64)
    }
}

shared_struct! {
    /// A put or a get.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct CopyArguments {
        pub to: u64,
        pub from: u64,
        pub bytes: u64,
        pub peer: u64,
    }
}

shared_struct! {
    /// A strided put or get.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct StridedArguments {
        pub to: u64,
        pub from: u64,
        pub to_stride: u64,
        pub from_stride: u64,
        pub count: u64,
        pub peer: u64,
    }
}

shared_struct! {
    /// A signal, after a put that is small enough for one block and may be empty.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct SignalArguments {
        pub put: CopyArguments,
        pub signal: u64,
        /// A `SignalOp`.
        pub op: u64,
        pub value: u64,
    }
}

shared_struct! {
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct AtomicArguments {
        /// Where the old value goes, or 0.
        pub old: u64,
        pub on: u64,
        /// An `AtomicOp`, on a word of 4 or 8 bytes.
        pub op: u64,
        pub bytes: u64,
        pub operand: u64,
        pub comparand: u64,
        pub peer: u64,
    }
}

shared_struct! {
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct WaitArguments {
        pub variables: u64,
        pub count: u64,
        /// A `Compare`.
        pub compare: u64,
        pub value: u64,
    }
}

shared_struct! {
    /// A sync, or with `quiets` a barrier.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct MeetingArguments {
        /// A team of size 0 stands for the world.
        pub team: Members,
        pub quiets: u64,
    }
}

shared_struct! {
    /// A team's collective that moves data.
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct TeamArguments {
        pub team: Members,
        /// Which of its stages this launch does.
        pub stages: u64,
        /// These are as in a `CollectiveCall`.
        pub collective: u64,
        pub element: u64,
        pub reduction: u64,
        pub to: u64,
        pub from: u64,
        pub bytes: u64,
        pub root: u64,
    }
}
