//! Operations on symmetric offsets and raw buffers. The untyped layer of `farput` is built on them.

use super::Context;
use crate::link::Work;
use crate::{Result, Signal, Transfer};

impl Context<'_> {
    /// Does a put, get or atomic at a symmetric `offset` of `pe`, and then updates `signal` there.
    /// It returns once the local buffer may be reused or read. It is for bindings to other languages.
    ///
    /// # Safety
    ///
    /// The buffer is valid during this call. The offsets come from [`Slice`](crate::Slice)s that cover
    /// what is accessed, and a store, atomic or signal is aligned to its size.
    #[inline]
    pub unsafe fn transfer(
        &self,
        pe: usize,
        offset: u64,
        transfer: Transfer,
        signal: Option<Signal>,
    ) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.perform(Work { pe, offset, transfer, signal }) }
    }

    /// Starts a [`transfer`](Self::transfer), and does not wait for its buffer. The transport sends it
    /// at once, since the program may not make another call for a long time.
    ///
    /// # Safety
    ///
    /// As for `transfer`, and the buffer stays valid until a quiet has succeeded.
    #[inline]
    pub unsafe fn start_transfer(
        &self,
        pe: usize,
        offset: u64,
        transfer: Transfer,
        signal: Option<Signal>,
    ) -> Result<()> {
        let work = Work { pe, offset, transfer, signal };
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if self.try_mapped(&work) {
                Ok(())
            } else {
                self.spilled().start_remote(Work { ..work })
            }
        }
    }

    /// # Safety
    ///
    /// As for [`start_transfer`](Self::start_transfer).
    #[cold]
    #[inline(never)]
    unsafe fn start_remote(self, work: Work) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        self.block(async |task| unsafe { task.start(work, false) }.await.map(drop))
    }
}
