//! The arguments of the kernels behind stream operations, for Rust and C++ alike. They are part of
//! `farput/detail/layout.hpp`, and not a promised interface.

use bytemuck::{Pod, Zeroable};
use farput_core::{shared_constants, shared_struct};

pub use crate::layout::Members;

shared_constants! { STREAM_CODES:
    /// The threads of a block that moves data.
    STREAM_THREADS = 512;
    /// A copy takes a block for each this many bytes, up to the most blocks.
    STREAM_BYTES_PER_BLOCK = 64 << 10;
    STREAM_MOST_BLOCKS = 256;
    /// A strided element counts as this many bytes.
    STREAM_STRIDED_BYTES = 32;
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
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    };
}

shared_enum! {
    /// The type of a call's elements, for a kernel that serves several.
    ElementType: U8, U16, U32, U64, I8, I16, I32, I64, F32, F64, Half, Bfloat16
}

shared_enum! {
    /// A collective that combines nothing.
    TeamCallKind: Sync, Barrier, Broadcast, Fcollect, Alltoall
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
    /// The same for elements that lie apart.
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
    /// A signal, after a put that one block can do, which may be empty.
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
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct TeamArguments {
        /// One of size 0 stands for the world.
        pub team: Members,
        /// A `TeamCallKind`.
        pub kind: u64,
        pub to: u64,
        pub from: u64,
        pub bytes: u64,
        pub root: u64,
    }
}

shared_struct! {
    #[derive(Clone, Copy, Debug, Pod, Zeroable)]
    pub struct ReduceArguments {
        pub team: Members,
        pub scatters: u64,
        pub to: u64,
        pub from: u64,
        pub count: u64,
        /// An index into `REDUCTIONS`.
        pub reduction: u64,
    }
}
