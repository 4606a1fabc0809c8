//! Operations on offsets and raw buffers, for bindings to other languages.

use super::Context;
use crate::link::Work;
use crate::{Result, Signal, Transfer};

#[doc(hidden)]
impl Context<'_> {
    /// Does `transfer` at `offset` on `pe`, and then `signal`. Returns once its buffer is free.
    ///
    /// # Safety
    ///
    /// The buffer is valid for this call, and a store, atomic or signal is aligned.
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

    /// Starts a [`transfer`](Self::transfer). It leaves at once, since no later call is promised.
    ///
    /// # Safety
    ///
    /// The same, and the buffer stays valid until a quiet has ended.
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
