//! What a link is asked to do.

use core::ops::Range;
use core::ptr::NonNull;

use crate::{Atomic, AtomicOp, Error, Result, Signal, SignalOp, Transfer, Width, World};

/// An operation of any size, and the signal that must follow it. Starting it consumes it piece by
/// piece.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) pe: usize,
    pub(crate) offset: u64,
    pub(crate) transfer: Transfer,
    pub(crate) signal: Option<Signal>,
}

impl SignalOp {
    /// The store or atomic that does this to a signal.
    #[inline(always)]
    pub fn with(self, value: u64) -> Transfer {
        let add = Atomic::new(AtomicOp::Add, Width::Bits64, value);
        match self {
            Self::Set => Transfer::Store { value, len: 8 },
            Self::Add => Transfer::Atomic { atomic: add, result: None },
        }
    }
}

impl Work {
    #[inline(always)]
    pub(crate) fn new(pe: usize, offset: u64, transfer: Transfer) -> Self {
        Self { pe, offset, transfer, signal: None }
    }

    /// Whether it has a local buffer.
    #[inline(always)]
    pub(crate) fn lends(&self) -> bool {
        !matches!(self.transfer, Transfer::Store { .. } | Transfer::Atomic { result: None, .. })
    }

    /// The addresses of its local buffer, if it has one.
    #[inline(always)]
    pub(crate) fn buffer(&self) -> Option<Range<usize>> {
        let start = match self.transfer {
            Transfer::Put { source: start, .. } | Transfer::Get { destination: start, .. } => start,
            Transfer::Atomic { result, .. } => result?,
            Transfer::Store { .. } => return None,
        };
        Some(start.addr().get()..start.addr().get() + self.transfer.bytes())
    }

    /// Checks the PE, and the bounds and alignment of the transfer and of its signal.
    pub(crate) fn check(&self, world: &World<'_>) -> Result<()> {
        let len = self.transfer.bytes();
        world.locate(self.pe, self.offset, len as u64)?;
        if matches!(self.transfer, Transfer::Store { .. } | Transfer::Atomic { .. }) {
            check_aligned(self.offset, len)?;
        }
        self.signal.map_or(Ok(()), |signal| Self::signal(self.pe, signal).check(world))
    }

    #[inline(always)]
    pub(crate) fn signal(pe: usize, Signal { offset, op, value }: Signal) -> Self {
        Self::new(pe, offset, op.with(value))
    }

    /// The target's address, if loads, stores or the CPU's atomics may be used on it.
    #[inline(always)]
    pub(crate) fn mapped(&self, world: &World<'_>) -> Option<NonNull<u8>> {
        let target = world.routes.mapped(self.pe, self.offset, self.transfer.bytes())?;
        match self.transfer {
            Transfer::Atomic { atomic, .. }
                if !world.routes.cpu_atomics(self.offset, atomic.width) =>
            {
                None
            }
            _ => Some(target),
        }
    }

    /// Performs the work with loads and stores if its targets are mapped, and returns whether it
    /// did.
    ///
    /// # Safety
    ///
    /// Its buffer is valid, and a store, atomic or signal is aligned.
    #[inline(always)]
    pub(crate) unsafe fn try_mapped(&self, world: &World<'_>) -> bool {
        let Some(target) = self.mapped(world) else { return false };
        // SAFETY: the targets are mapped symmetric memory, and the caller vouches for the rest.
        // A signal is a release, so it follows the data.
        unsafe {
            match self.signal.map(|signal| Work::signal(self.pe, signal)) {
                None => self.transfer.execute(target),
                Some(signal) => {
                    let Some(variable) = signal.mapped(world) else { return false };
                    self.transfer.execute(target);
                    signal.transfer.execute(variable);
                }
            }
        }
        true
    }

    /// Takes up to `most` bytes off the front of a put or get, if it is longer than that.
    pub(super) fn split(&self, most: usize) -> Option<(Transfer, Self)> {
        let later = |buffer: NonNull<u8>| {
            // SAFETY: the buffer is longer than `most`.
            unsafe { buffer.add(most) }
        };
        let (first, rest) = match self.transfer {
            Transfer::Put { source, len } if len > most => (
                Transfer::Put { source, len: most },
                Transfer::Put { source: later(source), len: len - most },
            ),
            Transfer::Get { destination, len } if len > most => (
                Transfer::Get { destination, len: most },
                Transfer::Get { destination: later(destination), len: len - most },
            ),
            _ => return None,
        };
        Some((first, Self { offset: self.offset + most as u64, transfer: rest, ..*self }))
    }
}

pub(crate) fn check_aligned(offset: u64, align: usize) -> Result<()> {
    if offset.is_multiple_of(align as u64) {
        Ok(())
    } else {
        Err(Error::Misaligned { offset, align })
    }
}
