//! The bytes of an element, and the codes in them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use farput_core::queue::{Ring, Word};

/// An element is 192 bytes: a line that holds only the valid byte, the fields, and padding.
pub(super) const WORDS: usize = 24;
const FIELDS: core::ops::Range<usize> = 8..20;

macro_rules! codes {
    ($(#[$meta:meta])* $name:ident { $($code:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i32)]
        #[non_exhaustive]
        pub enum $name {
            $(
                #[doc = concat!("What rocSHMEM calls ", stringify!($code), ".")]
                $code,
            )*
        }

        impl $name {
            #[inline]
            pub(super) fn from_code(code: i32) -> Option<Self> {
                [$(Self::$code),*].get(code as usize).copied()
            }
        }
    };
}

codes! {
    /// The sixteen commands. All but `PutNbi` and `GetNbi` set a status byte when they end.
    Kind {
        Put, P, Get, PutNbi, GetNbi, AmoFop, AmoFcas, Fence, Quiet, Finalize,
        TeamReduce, Sync, Barrier, TeamBroadcast, Alltoall, Fcollect,
    }
}

codes! {
    /// The operator of an atomic or a reduction.
    Operator { Sum, Max, Min, Prod, And, Or, Xor, Replace, }
}

codes! {
    /// The C type of an atomic's word, or of a collective's elements.
    Datatype {
        Float, Char, SignedChar, UnsignedChar, Double, Int, Long, UnsignedLong, LongLong, Short,
        LongDouble,
    }
}

impl Datatype {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::Char | Self::SignedChar | Self::UnsignedChar => 1,
            Self::Short => 2,
            Self::Float | Self::Int => 4,
            Self::Double | Self::Long | Self::UnsignedLong | Self::LongLong => 8,
            Self::LongDouble => 16,
        }
    }
}

/// The fields of an element: its bytes 64 to 159. Those that a command does not use may be stale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Element {
    /// A [`Kind`].
    pub kind: i32,
    /// The target.
    pub pe: i32,
    /// The source. For `P` it is the value, and for an atomic where the old value goes, or 0.
    pub src: u64,
    /// The destination, or an atomic's word.
    pub dst: u64,
    /// rocSHMEM's choice of an MPI window. It is ignored.
    pub window: i32,
    /// An active set's stride, which no command uses.
    pub log_stride: i32,
    /// An active set's size, which no command uses.
    pub pe_count: i32,
    /// Padding.
    pub after_pe_count: i32,
    /// An active set's pSync, which no command uses.
    pub p_sync: u64,
    /// An [`Operator`].
    pub op: i32,
    /// A [`Datatype`].
    pub datatype: i32,
    /// A broadcast's root, as a rank in the team.
    pub root: i32,
    /// Padding.
    pub after_root: i32,
    /// The address of the byte to set when the command ends, or 0 if nobody waits.
    pub status: u64,
    /// A collective's team, or 0 for the world.
    pub communicator: u64,
    /// A transfer's bytes, a collective's elements, or an atomic's operand.
    pub size: u64,
    /// The value that `AmoFcas` expects.
    pub compare: u64,
}

impl Element {
    /// A command whose other fields are 0.
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self { kind: kind as i32, ..Self::default() }
    }
}

/// The place of one element in a ring.
#[derive(Clone, Copy)]
pub(super) struct Slot<'q>(pub &'q [Word; WORDS]);

impl<'q> Slot<'q> {
    #[inline(always)]
    pub fn at(ring: &Ring<'q>, index: u64) -> Self {
        Self(ring.unit(index))
    }

    /// Acquires the producer's writes of the fields, so that a later `load` is not torn.
    #[inline(always)]
    pub fn is_valid(self) -> bool {
        self.0[0].load(Acquire).to_ne_bytes()[0] != 0
    }

    /// Releases this thread's accesses to the fields to whoever sees the flag.
    #[inline(always)]
    pub fn set_valid(self, valid: bool) {
        self.0[0].store(u64::from(valid).to_le(), Release);
    }

    #[inline(always)]
    pub fn load(self) -> Element {
        let words: [u64; 12] = core::array::from_fn(|nth| self.0[FIELDS][nth].load(Relaxed));
        bytemuck::cast(words)
    }

    #[inline(always)]
    pub fn store(self, element: Element) {
        let words: [u64; 12] = bytemuck::cast(element);
        self.0[FIELDS].iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    }
}
