//! Advice that the layers above the core add to its error messages.
//!
//! The core cannot know how a program sets the size of its heap, or that a GPU is in use. Whoever
//! does know registers a sentence for a [`Topic`], and every error on that topic ends with it.
//! These sentences and the text of error codes are the core's only global state. They change nothing
//! but messages.

use core::fmt;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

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
