//! What becomes known about a PE while the job runs.

use farput_core::Farewell;
use serde::{Deserialize, Serialize};

/// Every farewell, in the order of their codes. A later one replaces an earlier.
const FAREWELLS: [Farewell; 4] =
    [Farewell::Finishing, Farewell::Ended, Farewell::Dropped, Farewell::TimedOut];

/// Something that has happened to one PE. All but [`Died`](Self::Died) come from that PE itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    /// It has stopped starting operations, for the reason with this [code](code_of).
    Farewell(u8),
    /// If it stops, that is because this other PE has failed or left early.
    Cause(usize),
    /// It has published this [note](super::Liveness::publish).
    Note(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It has published a note for which there was no room.
    NoteLost,
    /// It has left the job. This is the last that it says.
    Left {
        failed: bool,
        /// The first peer that it knew to have failed, which may be why it leaves.
        cause: Option<usize>,
        /// The status with which it asks all PEs to exit.
        exit: Option<i32>,
    },
    /// It has gone without a word, or cannot be reached.
    Died,
}

impl News {
    /// The other PE that it mentions, if any.
    pub fn cause(&self) -> Option<usize> {
        match *self {
            Self::Cause(pe) | Self::Left { cause: Some(pe), .. } => Some(pe),
            _ => None,
        }
    }
}

/// A farewell as a number from 1 up, which leaves 0 for none.
pub(crate) fn code_of(farewell: Farewell) -> u8 {
    farewell as u8 + 1
}

#[inline]
pub(super) fn farewell_of(code: u8) -> Option<Farewell> {
    FAREWELLS.get(usize::from(code).checked_sub(1)?).copied()
}
