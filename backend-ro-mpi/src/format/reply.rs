//! Status bytes and result words, which lie among a ring's reply slots.

use core::sync::atomic::Ordering::{Relaxed, Release};

use farput_core::queue::{Ring, status};
use farput_core::{Error, Result};

/// Whom to tell when a command ends. It travels through the proxy as the command's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// A producer. The result word with this index is written first, and then the status byte at
    /// this offset.
    Producer { status: u32, result: Option<u32> },
    /// The collective with this index, which may now begin.
    Collective(u32),
}

impl Notice {
    const COLLECTIVE: u32 = u32::MAX;

    #[inline]
    pub fn token(self) -> u64 {
        let (high, low) = match self {
            Self::Producer { status, result } => (result.map_or(0, |word| word + 1), status),
            Self::Collective(index) => (Self::COLLECTIVE, index),
        };
        u64::from(high) << 32 | u64::from(low)
    }

    #[inline]
    pub fn from_token(token: u64) -> Self {
        match ((token >> 32) as u32, token as u32) {
            (Self::COLLECTIVE, index) => Self::Collective(index),
            (result, status) => Self::Producer { status, result: result.checked_sub(1) },
        }
    }
}

/// A ring's reply slots, at the addresses where its producers see them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Replies {
    first: u64,
    len: u64,
}

impl Replies {
    /// `first` is a device's address for them, if the producers are kernels.
    #[inline]
    pub fn of(ring: &Ring<'_>, first: Option<u64>) -> Self {
        let first = first.unwrap_or(ring.replies.as_ptr().addr() as u64);
        Self { first, len: 8 * ring.replies.len() as u64 }
    }

    /// The address where farput's producers keep a slot's status byte. Its result word is 8 bytes
    /// later.
    #[inline]
    pub fn address_of(&self, slot: u64) -> u64 {
        self.first.wrapping_add(slot.wrapping_mul(16))
    }

    /// The offset of the status byte at `address`, unless that is 0.
    #[inline]
    pub fn status(&self, address: u64) -> Result<Option<u32>> {
        match address.wrapping_sub(self.first) {
            _ if address == 0 => Ok(None),
            offset if offset < self.len => Ok(Some(offset as u32)),
            _ => Err(Error::BadBuffer { address, len: 1 }),
        }
    }

    /// The index of the word at `address`, if it is one of these.
    #[inline]
    pub fn word(&self, address: u64) -> Option<u32> {
        let offset = address.wrapping_sub(self.first);
        (offset < self.len && offset.is_multiple_of(8)).then_some((offset / 8) as u32)
    }
}

/// Stores the result, and then sets the status byte to 1 on success, or to the error's code plus 1.
#[inline]
pub(super) fn notify(ring: &Ring<'_>, status: u32, result: Option<u32>, outcome: Result<u64>) {
    if let (Some(word), Ok(value)) = (result, outcome) {
        ring.replies[word as usize].store(value, Relaxed);
        ring.flush();
    }
    let mut bytes = [0; 8];
    bytes[status as usize % 8] = 1 + outcome.map_or_else(|e| status::encode(&e).0 as u8, |_| 0);
    // An atomic OR, since the word's other bytes may belong to other threads. It releases the
    // result and the command's data.
    ring.replies[status as usize / 8].fetch_or(u64::from_ne_bytes(bytes), Release);
}
