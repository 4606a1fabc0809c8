//! Validates an untrusted command, and turns it into work that is safe to execute.

use core::ptr::{self, NonNull};

use crate::link::{Work, check_aligned};
use crate::{Action, Error, Region, Result, Transfer, World};

/// Which local memory a proxy's commands may name.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Buffers<'a> {
    /// Only these regions, named by device address if they have one and otherwise by host address.
    /// Commands also cannot target the library's own symmetric memory. Use this for kernels.
    Within(&'a [Region]),
    /// Any host address: the producers are [`RingEndpoint`](crate::queue::RingEndpoint)s.
    Trusted,
}

impl Buffers<'_> {
    /// The host address of `len` bytes at the producer's `address`.
    pub fn resolve(&self, address: u64, len: u64) -> Result<NonNull<u8>> {
        let within = |region: &Region| {
            let host = region.host?;
            let start = address.checked_sub(region.device.unwrap_or(host.addr().get() as u64))?;
            (start.checked_add(len)? <= region.len as u64)
                .then(|| host.map_addr(|host| host.saturating_add(start as usize)))
        };
        let host = match self {
            _ if len == 0 => Some(NonNull::dangling()),
            Self::Within(regions) => regions.iter().find_map(within),
            Self::Trusted => NonNull::new(ptr::with_exposed_provenance_mut(address as usize)),
        };
        host.ok_or(Error::BadBuffer { address, len })
    }

    /// The lowest symmetric offset that commands may name.
    pub(super) fn lowest_offset(&self, world: &World<'_>) -> u64 {
        if matches!(self, Self::Trusted) { 0 } else { world.heap().start }
    }
}

/// Checked work, and how many bytes it fetches for the reply.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checked {
    pub(super) work: Work,
    pub(super) fetches: usize,
}

impl Checked {
    /// Points the fetched value, if there is one, at an aligned word.
    #[inline(always)]
    pub(super) fn fetch_into(&mut self, cell: NonNull<u8>) {
        match &mut self.work.transfer {
            _ if self.fetches == 0 => {}
            Transfer::Get { destination, .. } => *destination = cell,
            Transfer::Atomic { result, .. } => *result = Some(cell),
            Transfer::Store { .. } | Transfer::Put { .. } => {}
        }
    }
}

/// Checks the PE, offsets, lengths, alignment and buffers of anything but a fence or a quiet.
#[inline(always)]
pub(super) fn check(
    world: &World<'_>,
    buffers: &Buffers<'_>,
    action: &Action,
    replies: bool,
) -> Result<Checked> {
    let scalar = |len: usize| {
        if matches!(len, 1 | 2 | 4 | 8) {
            Ok(len)
        } else {
            Err(Error::BadBuffer { address: 0, len: len as u64 })
        }
    };
    let (work, fetches) = match *action {
        Action::Store { pe, offset, value, len } => {
            (Work::new(pe, offset, Transfer::Store { value, len: scalar(len)? }), 0)
        }
        Action::Load { pe, offset, len } => {
            check_aligned(offset, scalar(len)?)?;
            (Work::new(pe, offset, Transfer::Get { destination: NonNull::dangling(), len }), len)
        }
        Action::Put { pe, offset, source, len, signal } => {
            let transfer =
                Transfer::Put { source: buffers.resolve(source, len)?, len: len as usize };
            (Work { pe, offset, transfer, signal }, 0)
        }
        Action::Get { pe, offset, destination, len } => {
            let destination = buffers.resolve(destination, len)?;
            (Work::new(pe, offset, Transfer::Get { destination, len: len as usize }), 0)
        }
        Action::Atomic { pe, offset, atomic, result } => {
            let len = atomic.width.bytes();
            let buffer = |address: u64| {
                // The CPU writes it, so the host's address is the one that must be aligned.
                let host = buffers.resolve(address, len as u64)?;
                let aligned = host.addr().get().is_multiple_of(len);
                aligned.then_some(host).ok_or(Error::Misaligned { offset: address, align: len })
            };
            let transfer = Transfer::Atomic { atomic, result: result.map(buffer).transpose()? };
            (Work::new(pe, offset, transfer), if replies && result.is_none() { len } else { 0 })
        }
        Action::Fence(_) | Action::Quiet(_) => unreachable!("these are not work"),
    };
    work.check(world)?;
    let above_floor = |offset: u64, len: usize| {
        let below = Error::NotSymmetric { pe: work.pe, offset, len: len as u64 };
        if offset < buffers.lowest_offset(world) { Err(below) } else { Ok(()) }
    };
    above_floor(work.offset, work.transfer.bytes())?;
    work.signal.map_or(Ok(()), |signal| above_floor(signal.offset, 8))?;
    Ok(Checked { work, fetches })
}
