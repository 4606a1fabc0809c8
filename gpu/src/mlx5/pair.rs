//! One queue pair's memory, and what the host can read there while kernels use it.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU32, AtomicU64};

use farput_core::{Error, Result};

use super::layout::{MLX5_COMPLETED, MLX5_NO_COMPLETION, MLX5_SMALLEST_WINDOW};

/// Registered memory, as the NIC names it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keyed {
    /// Its first byte.
    pub address: u64,
    /// The local key of this PE's memory, or the remote key of a peer's.
    pub key: u32,
}

/// The limit lets a 16-bit counter tell a queue's laps apart.
const MOST_SLOTS: u32 = 1 << 15;

/// A connected queue pair that has a completion queue to itself. Slots have 64 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Pair {
    /// The number that its entries carry.
    pub number: u32,
    /// The send queue, on pages of its own.
    pub entries: NonNull<u64>,
    /// Its size.
    pub slots: u32,
    /// The completion queue, on pages of its own.
    pub completions: NonNull<u64>,
    /// Its size.
    pub completion_slots: u32,
    /// The big-endian count of entries posted.
    pub send_record: NonNull<u32>,
    /// The big-endian count of completions taken.
    pub completion_record: NonNull<u32>,
    /// The register to ring.
    pub doorbell: NonNull<u64>,
    /// The distance in bytes to the second register, which the doorbell alternates with.
    pub doorbell_step: u32,
    /// The peer's heap.
    pub heap: Keyed,
}

// SAFETY: a pair only describes memory; whoever dereferences its addresses needs `unsafe`.
unsafe impl Send for Pair {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pair {}

/// The state of the entries whose doorbell has been rung.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    Done,
    Pending,
    Failed { syndrome: u8 },
}

impl Pair {
    /// How many entries may be in flight. The completion queue is never more than half full.
    pub(super) fn window(&self) -> u32 {
        self.slots.min(self.completion_slots / 2)
    }

    /// Refuses queues that kernels cannot use.
    pub fn check(&self) -> Result<()> {
        let fits = |slots: u32| slots.is_power_of_two() && slots <= MOST_SLOTS;
        let usable = fits(self.slots)
            && fits(self.completion_slots)
            && u64::from(self.window()) >= MLX5_SMALLEST_WINDOW;
        usable.then_some(()).ok_or(Error::Unsupported {
            what: "posting from kernels to queues of the size that this driver makes",
            remedy: "set FARPUT_MLX5=off",
        })
    }

    /// How many completions have been taken, and how many entries posted, in at least 24 bits.
    ///
    /// # Safety
    ///
    /// The pair's memory is valid.
    pub(super) unsafe fn counts(&self) -> (u64, u64) {
        // SAFETY: the caller vouches for the records, which are only ever stored whole.
        let read = |record: NonNull<u32>| unsafe {
            u64::from(u32::from_be(AtomicU32::from_ptr(record.as_ptr()).load(Acquire)))
        };
        let taken = read(self.completion_record);
        (taken, taken + (read(self.send_record).wrapping_sub(taken) & 0xffff))
    }

    /// Reads the state of the posted entries. It consumes no completion, so kernels may be polling
    /// meanwhile.
    ///
    /// # Safety
    ///
    /// The pair's memory is valid.
    pub(super) unsafe fn progress(&self) -> Progress {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let (taken, posted) = self.counts();
            if taken == posted || self.outcome(posted - 1) == Progress::Done {
                return Progress::Done;
            }
            let first =
                (taken..posted).map(|index| self.outcome(index)).find(|&o| o != Progress::Done);
            // If kernels have taken some meanwhile, a slot may hold a later lap's completion.
            if self.counts().0 == taken {
                first.unwrap_or(Progress::Done)
            } else {
                Progress::Pending
            }
        }
    }

    /// # Safety
    ///
    /// The pair's memory is valid.
    unsafe fn outcome(&self, index: u64) -> Progress {
        let slots = u64::from(self.completion_slots);
        // SAFETY: the word is within the queue, for which the caller vouches.
        let last_byte = |word: u64| unsafe {
            let word = self.completions.add((8 * (index % slots) + word) as usize);
            AtomicU64::from_ptr(word.as_ptr()).load(Acquire).to_ne_bytes()[7]
        };
        let mark = u64::from(last_byte(7));
        match mark >> 4 {
            _ if mark & 1 != index / slots % 2 => Progress::Pending,
            MLX5_NO_COMPLETION => Progress::Pending,
            MLX5_COMPLETED => Progress::Done,
            _ => Progress::Failed { syndrome: last_byte(6) },
        }
    }
}
