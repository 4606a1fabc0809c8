//! What a proxy tells its producers, beside the read index: completions, failed peers, and why it has
//! stopped.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::Word;
use crate::Error;

crate::shared_constants! { STATUS_CODES:
    /// No error. Each code up to `UNSUPPORTED` stands for the [`Error`] of that name.
    OK = 0;
    PEER_FAILED = 1;
    PEER_FINISHED = 2;
    BAD_OPCODE = 3;
    BAD_PE = 4;
    NOT_SYMMETRIC = 5;
    MISALIGNED = 6;
    BAD_BUFFER = 7;
    UNSUPPORTED = 8;
    /// Stopped for a reason that only the host can name.
    STOPPED = 9;
    /// This and later codes arise only in kernels.
    TIMEOUT = 10;
    WRONG_VERSION = 11;
    BAD_CALL = 12;
}

crate::shared_struct! {
    /// The state of one ring. The proxy writes the first two cache lines, and producers the third.
    #[derive(Debug)]
    #[repr(align(128))]
    pub struct Status {
        /// The index below which all commands are complete, shifted left by one. The low bit is set
        /// once a failure, loss or fault is recorded below, so a producer normally needs only this
        /// one read.
        pub completed: Word,
        completed_padding: [u64; 7],
        /// How many PEs have failed.
        pub failures: Word,
        /// The last of them.
        pub failed_pe: Word,
        /// How many times commands were lost because a peer had gone.
        pub losses: Word,
        /// The last such peer.
        pub lost_pe: Word,
        /// The status code for which the proxy has stopped, written after its details.
        pub fault: Word,
        /// The ring's index at which it stopped.
        pub fault_index: Word,
        /// The numbers that [`encode`] gives for its error.
        pub fault_details: [Word; 3],
        /// How many PEs have dropped their job without finishing it. That ends only waits on
        /// variables, so it does not set the low bit of `completed`.
        pub drops: Word,
        /// The number, plus 1, of one such PE that the host has not acknowledged, or 0 if there is
        /// none.
        pub dropped_pe: Word,
        fault_padding: [u64; 5],
        /// Set to make the proxy give up what it has in flight, and stop.
        pub halt: Word,
        /// Whether the ring has its consumer, and which kind of producer it has on the CPU.
        pub roles: Word,
        /// A bit for each group of reply slots that a producer on the CPU has taken.
        pub reply_groups: Word,
        /// The last index written, in a format that has a doorbell, or `ASLEEP`.
        pub doorbell: Word,
        halt_padding: [u64; 4],
    }
}

/// The record of the command that stopped a ring. It touched no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The index that the proxy had reached.
    pub index: u64,
    /// What was wrong.
    pub error: Error,
}

/// An error as a status code and three numbers, of which the first is its PE if it has one.
pub fn encode(error: &Error) -> (u64, [u64; 3]) {
    match *error {
        Error::PeerFailed { pe } => (PEER_FAILED, [pe as u64, 0, 0]),
        Error::PeerFinished { pe } => (PEER_FINISHED, [pe as u64, 0, 0]),
        Error::BadOpcode { opcode } => (BAD_OPCODE, [0, opcode.into(), 0]),
        Error::BadPe { pe, size } => (BAD_PE, [pe as u64, size as u64, 0]),
        Error::NotSymmetric { pe, offset, len } => (NOT_SYMMETRIC, [pe as u64, offset, len]),
        Error::Misaligned { offset, align } => (MISALIGNED, [0, offset, align as u64]),
        Error::BadBuffer { address, len } => (BAD_BUFFER, [0, address, len]),
        Error::Unsupported { .. } => (UNSUPPORTED, [0; 3]),
        _ => (STOPPED, [0; 3]),
    }
}

/// The reverse of [`encode`].
pub fn decode(code: u64, [pe, a, b]: [u64; 3]) -> Error {
    let pe = pe as usize;
    match code {
        PEER_FAILED => Error::PeerFailed { pe },
        PEER_FINISHED => Error::PeerFinished { pe },
        BAD_OPCODE => Error::BadOpcode { opcode: a as u32 },
        BAD_PE => Error::BadPe { pe, size: a as usize },
        NOT_SYMMETRIC => Error::NotSymmetric { pe, offset: a, len: b },
        MISALIGNED => Error::Misaligned { offset: a, align: b as usize },
        BAD_BUFFER => Error::BadBuffer { address: a, len: b },
        UNSUPPORTED => Error::Unsupported {
            what: "a command in the ring",
            remedy: "the proxy's own error names it",
        },
        _ => Error::Stopped,
    }
}

impl Status {
    const ASLEEP: u64 = u64::MAX;

    pub(super) fn new(first_index: u64) -> Self {
        let zero = || Word::new(0);
        Self {
            completed: Word::new(first_index << 1),
            completed_padding: [0; 7],
            failures: zero(),
            failed_pe: zero(),
            losses: zero(),
            lost_pe: zero(),
            fault: zero(),
            fault_index: zero(),
            fault_details: [zero(), zero(), zero()],
            drops: zero(),
            dropped_pe: zero(),
            fault_padding: [0; 5],
            halt: zero(),
            roles: zero(),
            reply_groups: zero(),
            doorbell: zero(),
            halt_padding: [0; 4],
        }
    }

    #[inline]
    pub(crate) fn fault(&self) -> Option<Fault> {
        let code = self.fault.load(Acquire);
        (code != OK).then(|| Fault {
            index: self.fault_index.load(Relaxed),
            error: decode(code, self.fault_details.each_ref().map(|detail| detail.load(Relaxed))),
        })
    }

    /// The error for the last commands that were lost with a peer, if any were.
    #[inline]
    pub fn loss(&self) -> Option<Error> {
        let lost = || Error::PeerFailed { pe: self.lost_pe.load(Relaxed) as usize };
        (self.losses.load(Acquire) != 0).then(lost)
    }

    /// Asks the next producer to wake the consumer, which may sleep if it then still finds no work.
    pub fn await_doorbell(&self) {
        // Producers swap this word too. If this swap comes first, the producer sees `ASLEEP` and wakes
        // the consumer. If the producer's does, this acquires its command.
        self.doorbell.swap(Self::ASLEEP, AcqRel);
    }

    /// Rings the doorbell, and says whether the consumer must be woken.
    #[inline]
    pub(super) fn ring_doorbell(&self, index: u64) -> bool {
        self.doorbell.swap(index, AcqRel) == Self::ASLEEP
    }

    pub(super) fn set_fault(&self, fault: &Fault) {
        let (code, details) = encode(&fault.error);
        self.fault_index.store(fault.index, Relaxed);
        self.fault_details
            .iter()
            .zip(details)
            .for_each(|(word, detail)| word.store(detail, Relaxed));
        self.fault.store(code, Release);
    }
}
