//! Operations on symmetric offsets and raw buffers. The untyped layer of `farput` is built on them.

use super::Context;
use crate::link::Work;
use crate::{CallKind, Result, Signal, Transfer};

impl<'a> Context<'a> {
    /// As [`slice_at`](Self::slice_at) for bytes, without its checks.
    ///
    /// # Safety
    ///
    /// The bytes lie within a heap of this context's world.
    #[inline(always)]
    pub unsafe fn heap_bytes(&self, offset: u64, len: usize) -> crate::Slice<'a, u8> {
        crate::Slice::new(self.world, offset, len)
    }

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

    /// A [`fence`](Self::fence) if nothing is in flight. Says whether that was so.
    #[inline(always)]
    pub fn try_fence(&self) -> bool {
        // Orders this thread's stores to mapped peers before its later ones, for those peers.
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        self.is_idle()
    }

    /// The same for a [`quiet`](Self::quiet).
    #[inline(always)]
    pub fn try_quiet(&self) -> bool {
        self.is_idle() && self.quiet_locally()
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
        unsafe { self.block_until_started(work, false) }
    }

    /// # Safety
    ///
    /// As for [`Task::start`](super::task::Task::start).
    #[inline(always)]
    pub(super) unsafe fn block_until_started(&self, work: Work, more: bool) -> Result<()> {
        self.block(async |task| {
            task.begin(CallKind::of(&work));
            // SAFETY: the caller's promise is passed on.
            unsafe { task.start(work, more) }.await.map(drop)
        })
    }
}
