//! What a PE tells its peers before it leaves, and the codes for that.

use farput_core::Farewell;

/// Each in the place of its number, which is its code on the wire too. A later one replaces an
/// earlier.
const FAREWELLS: [Farewell; 4] =
    [Farewell::Finishing, Farewell::Ended, Farewell::Dropped, Farewell::TimedOut];

/// What a PE tells all its peers before it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// `pe` has said this. It is the sender, or a PE that the sender is about to name as a cause.
    Farewell {
        /// Who has said it.
        pe: usize,
        /// What it has said.
        farewell: Farewell,
    },
    /// If the sender stops, that is because `pe` has failed or left early.
    Cause {
        /// The PE that is to blame.
        pe: usize,
    },
}

impl Notice {
    /// The PE that it is about.
    pub fn pe(self) -> usize {
        let (Self::Farewell { pe, .. } | Self::Cause { pe }) = self;
        pe
    }

    /// What it says of that PE, as a byte.
    pub fn code(self) -> u8 {
        match self {
            Self::Cause { .. } => 0,
            Self::Farewell { farewell, .. } => code_of(farewell),
        }
    }

    /// The reverse of [`pe`](Self::pe) and [`code`](Self::code).
    pub fn decode(pe: usize, code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::Cause { pe }),
            _ => Some(Self::Farewell { pe, farewell: farewell_of(code)? }),
        }
    }
}

pub(super) fn code_of(farewell: Farewell) -> u8 {
    farewell as u8 + 1
}

#[inline]
pub(super) fn farewell_of(code: u8) -> Option<Farewell> {
    FAREWELLS.get(usize::from(code).checked_sub(1)?).copied()
}
