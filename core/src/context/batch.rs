//! Batches: operations that are started together, on borrowed buffers, and completed together.

use core::marker::PhantomData;

use super::atomic::atomic;
use super::loan::Loan;
use super::{Context, Shared};
use crate::link::Work;
use crate::{
    Atomic, AtomicInteger, AtomicOp, AtomicScalar, Element, Error, Peers, Result, Scalar, SignalOp,
    Slice, Transfer, Var,
};

/// Starts operations without waiting for them. See [`Context::batch`].
#[derive(Debug)]
pub struct Batch<'a, 'env> {
    context: Context<'a>,
    /// Invariant, so that buffers must outlive the whole call of `batch`.
    buffers: PhantomData<&'env mut &'env ()>,
}

impl<'a> Context<'a> {
    /// Runs `body`, which starts non-blocking operations, and then does a [`quiet`](Self::quiet).
    ///
    /// The backend is told that more is coming, so it may send them together, as late as the end.
    ///
    /// Their buffers and symmetric objects stay borrowed until this returns, so none can be freed,
    /// reused or read too early. If `body` panics or the deadline passes, this still waits until
    /// the buffers are free, and a peer that keeps one for five more seconds counts as failed.
    pub fn batch<'env, T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Batch<'a, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (loan, before) = (Loan::new(*self, Peers::All, None), self.state.losses());
        let outcome = body(&Batch { context: *self, buffers: PhantomData });
        let quiet = loan.block(async |task| task.quiet(Peers::All).await);
        // Another thread's quiet may have taken the news that some of ours were lost.
        let quiet = quiet.and(match self.state.losses() {
            now if now == before => Ok(()),
            (_, pe) => Err(self.world.report(self.world.gone_error(pe))),
        });
        outcome.and_then(|value| Ok(quiet.map(|()| value)?))
    }
}

impl<'env> Batch<'_, 'env> {
    /// # Safety
    ///
    /// The work's buffer is borrowed for `'env`, and an atomic or signal is aligned.
    #[inline(always)]
    unsafe fn start(&self, work: Work) -> Result<()> {
        // SAFETY: `Context::batch` completes or abandons the operation before `'env` ends.
        unsafe { if self.context.try_mapped(&work) { Ok(()) } else { self.start_remote(work) } }
    }

    /// # Safety
    ///
    /// As for [`start`](Self::start).
    #[inline(never)]
    unsafe fn start_remote(&self, work: Work) -> Result<()> {
        let Context { world, state, .. } = self.context;
        let post = |shared: &mut Shared| shared.link.try_post_with(world, &work, true);
        if state.try_shortcut(post) == Some(true) {
            return Ok(());
        }
        // A signal leaves at once, since its target may be what the body waits for next.
        let more = work.signal.is_none();
        // SAFETY: the caller's promise is passed on.
        unsafe { self.context.block_until_started(work, more) }
    }

    /// Starts a [`Context::p`].
    #[inline]
    pub fn p<T: Scalar>(&self, to: Var<'env, T>, value: T, pe: usize) -> Result<()> {
        let transfer = Transfer::Store { value: value.into_word(), len: size_of::<T>() };
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.start(Work::new(pe, to.offset_in(self.context.world)?, transfer)) }
    }

    /// Starts a [`Context::put`].
    #[inline]
    pub fn put<T: Element>(
        &self,
        to: impl Into<Slice<'env, T>>,
        data: &'env [T],
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `data` is borrowed for `'env`.
        unsafe { self.start(self.context.put_work(to.into(), data, pe)?) }
    }

    /// Starts a [`Context::get`].
    #[inline]
    pub fn get<T: Element>(
        &self,
        into: &'env mut [T],
        from: impl Into<Slice<'env, T>>,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `into` is borrowed for `'env`.
        unsafe { self.start(self.context.get_work(into, from.into(), pe)?) }
    }

    /// Starts a [`Context::put_from`].
    pub fn put_from<T: Element>(
        &self,
        to: impl Into<Slice<'env, T>>,
        from: impl Into<Slice<'env, T>>,
        pe: usize,
    ) -> Result<()> {
        let work = self.context.put_from_work(to.into(), from.into(), pe)?;
        // SAFETY: `from` is borrowed for `'env`.
        work.map_or(Ok(()), |work| unsafe { self.start(work) })
    }

    /// Starts a [`Context::get_into`].
    pub fn get_into<T: Element>(
        &self,
        into: impl Into<Slice<'env, T>>,
        from: impl Into<Slice<'env, T>>,
        pe: usize,
    ) -> Result<()> {
        let work = self.context.get_into_work(into.into(), from.into(), pe)?;
        // SAFETY: `into` is borrowed for `'env`.
        work.map_or(Ok(()), |work| unsafe { self.start(work) })
    }

    /// Starts a [`Context::put_signal`].
    pub fn put_signal<T: Element>(
        &self,
        to: impl Into<Slice<'env, T>>,
        data: &'env [T],
        signal: Var<'env, u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> Result<()> {
        let signal = Some(self.context.signal_on(signal, op, value)?);
        // SAFETY: `data` is borrowed for `'env`, and a variable is aligned.
        unsafe { self.start(Work { signal, ..self.context.put_work(to.into(), data, pe)? }) }
    }

    #[inline(always)]
    pub(super) fn post<T: AtomicScalar>(
        &self,
        on: Var<'env, T>,
        atomic: Atomic,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.start(self.context.atomic_work(on, atomic, None, pe)?) }
    }

    /// Starts a [`Context::inc`].
    #[inline]
    pub fn inc<T: AtomicInteger>(&self, on: Var<'env, T>, pe: usize) -> Result<()> {
        self.add(on, T::from_word(1), pe)
    }

    /// Starts a [`Context::compare_set`].
    pub fn compare_set<T: AtomicInteger>(
        &self,
        on: Var<'env, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<()> {
        self.post(on, atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()), pe)
    }

    pub(super) fn exchange<T: AtomicScalar>(
        &self,
        old: &'env mut T,
        on: Var<'env, T>,
        atomic: Atomic,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: `old` is borrowed for `'env`, and a variable is aligned.
        unsafe { self.start(self.context.atomic_work(on, atomic, Some(old), pe)?) }
    }

    /// Starts a [`Context::fetch`] into `value`.
    pub fn fetch<T: AtomicScalar>(
        &self,
        value: &'env mut T,
        on: Var<'env, T>,
        pe: usize,
    ) -> Result<()> {
        self.exchange(value, on, atomic(AtomicOp::Fetch, T::zeroed()), pe)
    }

    /// Starts a [`Context::fetch_inc`] into `old`.
    pub fn fetch_inc<T: AtomicInteger>(
        &self,
        old: &'env mut T,
        on: Var<'env, T>,
        pe: usize,
    ) -> Result<()> {
        self.fetch_add(old, on, T::from_word(1), pe)
    }

    /// Starts a [`Context::compare_swap`] into `old`.
    pub fn compare_swap<T: AtomicInteger>(
        &self,
        old: &'env mut T,
        on: Var<'env, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> Result<()> {
        self.exchange(
            old,
            on,
            atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()),
            pe,
        )
    }
}
