//! The signals of farput's own AQL rings.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::queue::{Ring, Word, status};
use crate::{Error, Result};

/// A signal that packets complete or depend on. Completion subtracts 1, and a dependency is met at
/// 0. A packet that fails leaves a negative value, which barriers pass on.
#[derive(Debug)]
#[repr(transparent)]
pub struct Signal(Word);

impl Signal {
    /// A signal with this value.
    pub fn new(value: i64) -> Self {
        Self(Word::new(value as u64))
    }

    /// The handle by which packets name this signal. It changes if the signal moves.
    pub fn handle(&self) -> u64 {
        core::ptr::from_ref(self).addr() as u64
    }

    /// Reads the value. The effects of the packets that changed it are visible afterwards.
    pub fn load(&self) -> i64 {
        self.0.load(Acquire) as i64
    }

    /// Sets it, after this thread's earlier writes.
    pub fn store(&self, value: i64) {
        self.0.store(value as u64, Release);
    }

    /// `Ok` if the value is 0, a packet's error if it is negative, and `None` while it is positive.
    pub fn outcome(&self) -> Option<Result<()>> {
        outcome(&self.0)
    }
}

#[inline]
pub(super) fn outcome(signal: &Word) -> Option<Result<()>> {
    match signal.load(Acquire) as i64 {
        1.. => None,
        0 => Some(Ok(())),
        failed => Some(Err(status::decode(!failed as u64 & 0xff, [!failed as u64 >> 8, 0, 0]))),
    }
}

/// Records a packet's outcome, and releases its effects to whoever sees the change. An earlier
/// error is kept.
#[inline]
pub(super) fn complete(signal: &Word, outcome: Result<()>) {
    let next = |value: u64| match outcome.map_err(|error| status::encode(&error)) {
        _ if (value as i64) < 0 => None,
        Ok(()) => Some(value.wrapping_sub(1)),
        Err((code, [pe, ..])) => Some(!(pe << 8 | code)),
    };
    let _ = signal.fetch_update(AcqRel, Acquire, next);
}

/// The words that packets may name: a ring's reply slots, and then the signals that it was given.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    replies: &'a [Word],
    signals: &'a [Signal],
}

impl<'a> Words<'a> {
    #[inline]
    pub(super) fn of(ring: &Ring<'a>, signals: &'a [Signal]) -> Self {
        Self { replies: ring.replies, signals }
    }

    /// The number of the word at `address`, if it is one of these.
    #[inline]
    pub(super) fn find(&self, address: u64) -> Option<u32> {
        let index_in = |first: usize, len: usize| {
            let (offset, size) = ((address as usize).wrapping_sub(first), size_of::<Word>());
            (offset.is_multiple_of(size) && offset / size < len).then_some(offset / size)
        };
        let index = index_in(self.replies.as_ptr().addr(), self.replies.len()).or_else(|| {
            Some(self.replies.len() + index_in(self.signals.as_ptr().addr(), self.signals.len())?)
        });
        index.and_then(|index| index.try_into().ok()).filter(|&index| index < u32::MAX)
    }

    /// Like `find`, for a signal's handle. The handle 0 means no signal, and an unknown one is an
    /// error.
    #[inline]
    pub(super) fn signal(&self, handle: u64) -> Result<Option<u32>> {
        let find = || self.find(handle).ok_or(Error::BadBuffer { address: handle, len: 8 });
        (handle != 0).then(find).transpose()
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> &'a Word {
        let (number, replies) = (number as usize, self.replies);
        replies.get(number).unwrap_or_else(|| &self.signals[number - replies.len()].0)
    }
}
