//! How the host has a GPU execute an atomic on device memory.

use farput_core::{Atomic, Result};

/// One atomic, and where its answer goes.
#[derive(Clone, Copy, Debug)]
pub struct AtomicRequest {
    pub(crate) word: u64,
    pub(crate) atomic: Atomic,
    /// Two pinned words. The old value goes to the first, and then `stamp` to the second.
    pub(crate) reply: u64,
    pub(crate) stamp: u64,
}

/// Executes the host's atomics on a GPU, in the order in which they are started.
pub trait AtomicUnit: Send + Sync + std::fmt::Debug {
    /// Starts an atomic, without waiting for it.
    ///
    /// # Safety
    ///
    /// The word is aligned device memory. It and the reply stay valid until the unit has finished.
    unsafe fn start(&self, request: &AtomicRequest) -> Result<()>;

    /// Returns an error if the atomics that were started will never be answered.
    fn check(&self) -> Result<()>;

    /// Waits for all atomics that were started.
    fn finish(&self) {}
}
