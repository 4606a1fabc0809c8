//! Puts and gets whose local side is a raw address, in host or GPU memory.

use std::ptr::NonNull;

use farput_core::{Error, SignalOp, Slice, Transfer};
use farput_gpu::is_gpu_memory;

use super::host::Host;
use crate::{HeapKind, Result};

/// When a put or a get returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    /// Once a put's source may be reused, or a get's destination is filled.
    WhenDone,
    /// As soon as it has started. The local side is in use until a quiet has succeeded.
    WhenStarted,
}

/// An update of a signal that follows a put. Whoever sees the update sees the data.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    /// It begins with the signal, which has 8 bytes.
    pub variable: Slice<'a, u8>,
    /// What is done to it.
    pub op: SignalOp,
    /// The value to store or add.
    pub value: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Put,
    Get,
}

impl Host<'_> {
    /// Fills `to` on `pe` with the bytes at `from`, and then updates the `signal` there.
    ///
    /// # Safety
    ///
    /// `from` is host memory or this PE's GPU's. It is valid for reads of `to.len()` bytes for as long
    /// as `returns` says.
    #[inline]
    pub unsafe fn put(
        &self,
        to: Slice<'_, u8>,
        from: NonNull<u8>,
        signal: Option<Signal<'_>>,
        pe: usize,
        returns: Returns,
    ) -> Result<()> {
        let signal = signal.map(|Signal { variable, op, value }| -> Result<_> {
            let offset = variable.cast::<u64>()?.offset_in(self.context().world(), 1)?;
            Ok(farput_core::Signal { offset, op, value })
        });
        // SAFETY: the caller's promise is passed on, and the signal is aligned.
        unsafe { self.transfer(Direction::Put, to, from, signal.transpose()?, pe, returns) }
    }

    /// Copies `from` on `pe` to the bytes at `to`.
    ///
    /// # Safety
    ///
    /// `to` is host memory or this PE's GPU's. It is valid for writes of `from.len()` bytes for as
    /// long as `returns` says.
    #[inline]
    pub unsafe fn get(
        &self,
        to: NonNull<u8>,
        from: Slice<'_, u8>,
        pe: usize,
        returns: Returns,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.transfer(Direction::Get, from, to, None, pe, returns) }
    }

    /// # Safety
    ///
    /// `local` is as [`put`](Self::put) or [`get`](Self::get) asks, and the signal is aligned.
    #[inline(always)]
    unsafe fn transfer(
        &self,
        direction: Direction,
        remote: Slice<'_, u8>,
        local: NonNull<u8>,
        signal: Option<farput_core::Signal>,
        pe: usize,
        returns: Returns,
    ) -> Result<()> {
        let (context, address, mut len) = (self.context(), local.addr().get(), remote.len());
        let offset = remote.offset_in(context.world(), 0)?;
        if self.heap_at(address) == Some(HeapKind::Device) || is_gpu_memory(address as u64, len) {
            // The CPU cannot reach the local side. It is copied now, and only the signal is left.
            // SAFETY: the caller's promise is passed on.
            unsafe { self.copy_gpu_memory(direction, remote, address, pe) }?;
            if signal.is_none() {
                return Ok(());
            }
            context.fence()?;
            len = 0;
        }
        let transfer = match direction {
            Direction::Put => Transfer::Put { source: local, len },
            Direction::Get => Transfer::Get { destination: local, len },
        };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match returns {
                Returns::WhenDone => context.transfer(pe, offset, transfer, signal),
                Returns::WhenStarted => context.start_transfer(pe, offset, transfer, signal),
            }
        }
    }

    /// # Safety
    ///
    /// `address` is of this PE's GPU, and has as many bytes as `remote`.
    #[cold]
    unsafe fn copy_gpu_memory(
        &self,
        direction: Direction,
        remote: Slice<'_, u8>,
        address: usize,
        pe: usize,
    ) -> Result<()> {
        let context = self.context();
        if self.heap_at(address).is_some() {
            let overrun = Error::Invalid { rule: "the local side runs past the end of its heap" };
            // SAFETY: the caller vouches for these bytes, and the slice is not kept.
            let local = unsafe { self.bytes_at(address, remote.len()) }.ok_or(overrun)?;
            return match direction {
                Direction::Put => context.put_from(remote, local, pe),
                Direction::Get => context.get_into(local, remote, pe),
            };
        }
        // Transports reach only symmetric memory on a GPU, so this goes through the host in pieces.
        const PIECE: usize = 16 << 20;
        let (gpu, mut buffer) = (self.job().gpu()?, vec![0; remote.len().min(PIECE)]);
        for done in (0..remote.len()).step_by(PIECE) {
            let (remote, local) = (remote.slice(done..)?, (address + done) as u64);
            let len = remote.len().min(PIECE);
            let piece = &mut buffer[..len];
            // SAFETY: both sides have `len` bytes.
            unsafe {
                if direction == Direction::Put {
                    gpu.download(NonNull::from(&mut *piece).cast(), local, len)?;
                    context.put(remote, piece, pe)?;
                } else {
                    context.get(piece, remote, pe)?;
                    gpu.upload(local, NonNull::from(piece).cast(), len)?;
                }
            }
        }
        Ok(())
    }
}
