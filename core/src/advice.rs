//! Advice that the layers above the core add to its error messages.
//!
//! The core cannot know how a program sets the size of its heap, or that a GPU is in use. Whoever
//! does know registers a sentence for a [`Topic`], and every error on that topic ends with it.
//! These sentences, the [`TimeoutDetail`] and the text of error codes are the core's only global
//! state. They change nothing but messages.

use core::fmt;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use crate::Awaited;

/// A group of errors for which the embedder can give better advice than the core.
///
/// ```
/// use farput_core::{Error, Topic};
///
/// let full = Error::HeapFull { need: 4096, largest: 64 };
/// assert!(full.to_string().ends_with("make the heap larger"));
/// Topic::HeapSize.advise(&"see HEAP_BYTES in board.rs");
/// assert!(full.to_string().ends_with("make the heap larger; see HEAP_BYTES in board.rs"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topic {
    /// The heap is full, empty or too large, or its size differs between PEs.
    HeapSize,
    /// The call would work on a heap in host memory.
    HostHeap,
    /// A transfer or a lock timed out.
    SlowTransfer,
    /// A wait for something that a kernel might do timed out.
    SlowKernel,
}

/// The advice for each topic, or null. A lock could be left held by a fork, so there is none.
static ADVICE: [AtomicPtr<&str>; 4] = [const { AtomicPtr::new(core::ptr::null_mut()) }; 4];

impl Topic {
    /// From now on, errors on this topic end with `advice`, in the whole process.
    pub fn advise(self, advice: &'static &'static str) {
        ADVICE[self as usize].store(core::ptr::from_ref(advice).cast_mut(), Release);
    }
}

/// Shows "; " and the advice for a topic, or nothing if there is none.
pub(crate) struct Advice(pub(crate) Option<Topic>);

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the pointer is null, or came from a `&'static` in `advise`.
        let advice = |topic| unsafe { ADVICE[topic as usize].load(Acquire).as_ref() };
        self.0.and_then(advice).map_or(Ok(()), |advice| write!(f, "; {advice}"))
    }
}

/// Writes what more is known of a timeout than its [`Error`](crate::Error) has room for.
pub type TimeoutDetail = fn(Awaited, Duration, &mut fmt::Formatter<'_>) -> fmt::Result;

static TIMEOUT_DETAIL: AtomicPtr<TimeoutDetail> = AtomicPtr::new(core::ptr::null_mut());

/// From now on, `detail` adds to the message of every timeout, in the whole process.
pub fn detail_timeouts(detail: &'static TimeoutDetail) {
    TIMEOUT_DETAIL.store(core::ptr::from_ref(detail).cast_mut(), Release);
}

/// Shows what the [`TimeoutDetail`] has to say of a timeout.
pub(crate) struct Detail(pub(crate) Awaited, pub(crate) Duration);

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the pointer is null, or came from a `&'static` in `detail_timeouts`.
        let detail = unsafe { TIMEOUT_DETAIL.load(Acquire).as_ref() };
        detail.map_or(Ok(()), |detail| detail(self.0, self.1, f))
    }
}
