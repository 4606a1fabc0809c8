//! Operations on offsets and raw buffers, for bindings to other languages.

use super::Context;
use super::loan::Loan;
use crate::link::Work;
use crate::{Peers, Result, Signal, Transfer};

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
    pub unsafe fn start_transfer(
        &self,
        pe: usize,
        offset: u64,
        transfer: Transfer,
        signal: Option<Signal>,
    ) -> Result<()> {
        let work = Work { pe, offset, transfer, signal };
        // SAFETY: the caller's promise is passed on.
        self.block(async |task| unsafe { task.start(work, false) }.await.map(drop))
    }

    /// Does `count` transfers with `pe` as one batch. `nth` gives each with its offset.
    ///
    /// # Safety
    ///
    /// As for [`transfer`](Self::transfer), for each.
    pub unsafe fn transfer_each(
        &self,
        pe: usize,
        count: usize,
        nth: impl Fn(usize) -> (u64, Transfer),
    ) -> Result<()> {
        self.check_pe(pe)?;
        Loan::new(*self, Peers::One(pe), None).block(async |task| {
            for i in 0..count {
                let (offset, transfer) = nth(i);
                // SAFETY: the buffer is lent for as long as the operation uses it.
                unsafe { task.start(Work::new(pe, offset, transfer), i + 1 < count) }.await?;
            }
            Ok(())
        })
    }
}
