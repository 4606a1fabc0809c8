//! The counters that kernels and the proxy share outside the ring. Ring positions in them are in
//! bytes, and only grow.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use farput_core::queue::{Ring, Word};

/// Each counter has two cache lines to itself, since CPUs fetch lines in pairs.
const APART: usize = 16;

/// The state of a global exit once its status has been written.
const EXIT_REQUESTED: u32 = 2;

/// The counters through which kernels and the proxy communicate outside the ring. The constants are
/// word indices from the ring's first counter.
#[derive(Clone, Copy, Debug)]
pub struct Counters<'q>(&'q [Word]);

/// Something that a kernel has asked the host to act on. The kernel does not end by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// It called `nvshmem_global_exit` with this status.
    Exit(i32),
    /// It was built with `NVSHMEM_TIMEOUT_DEVICE_POLLING`, and has waited for ten seconds.
    Timeout(TimeoutRecord),
    /// It called an atomic, which the GPUs lack on each other's memory. This one ends the kernel.
    AtomicRefused,
}

/// The wait that a kernel reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimeoutRecord {
    /// NVSHMEM's number for the place of the wait, such as 13 for a quiet.
    pub caller: u64,
    /// The device address that it polls.
    pub address: u64,
    /// The value that the kernel found at that address.
    pub found: u64,
    /// The value that the kernel compares it with.
    pub expected: u64,
}

impl<'q> Counters<'q> {
    /// Written by the proxy. Ring space below this position is free, and queue-pair quiets below it
    /// are complete.
    pub const COMPLETE: usize = 0;
    /// Kernels write it to ask that all requests below it be completed.
    pub const QUIET_ISSUE: usize = APART;
    /// The proxy writes it to acknowledge a quiet.
    pub const QUIET_ACK: usize = 2 * APART;
    /// Kernels write it to ask that data from the network be made visible to them.
    pub const CONSISTENCY_ISSUE: usize = 3 * APART;
    /// The proxy writes it to acknowledge a consistency request.
    pub const CONSISTENCY_ACK: usize = 4 * APART;
    /// Kernels write the 32-bit state of a global exit.
    pub const EXIT_STATE: usize = 5 * APART;
    /// Kernels write the 32-bit status of a global exit.
    pub const EXIT_STATUS: usize = Self::EXIT_STATE + 1;
    /// Kernels set it once an atomic has been refused.
    pub const REFUSAL: usize = Self::EXIT_STATE + 2;
    /// Kernels write eight words here: a version, a signal and a [`TimeoutRecord`], padded.
    pub const TIMEOUT: usize = 6 * APART;
    pub(crate) const WORDS: usize = 7 * APART;

    /// The counters of a ring in the [`Nvshmem`](crate::Nvshmem) format.
    #[inline(always)]
    pub fn of(ring: &Ring<'q>) -> Self {
        Self(ring.counters)
    }

    /// The word with this index. It panics if there is none.
    #[inline(always)]
    pub fn word(&self, index: usize) -> &'q Word {
        &self.0[index]
    }

    /// Returns a kernel's notice to the host, once the kernel has finished writing it.
    #[inline]
    pub fn notice(&self) -> Option<Notice> {
        if self.word(Self::EXIT_STATE).load(Acquire) as u32 == EXIT_REQUESTED {
            return Some(Notice::Exit(self.word(Self::EXIT_STATUS).load(Relaxed) as i32));
        }
        if self.word(Self::REFUSAL).load(Relaxed) != 0 {
            return Some(Notice::AtomicRefused);
        }
        (self.word(Self::TIMEOUT + 1).load(Acquire) != 0).then(|| {
            let [caller, address, found, expected] =
                [2, 3, 4, 5].map(|nth| self.word(Self::TIMEOUT + nth).load(Relaxed));
            Notice::Timeout(TimeoutRecord { caller, address, found, expected })
        })
    }
}
