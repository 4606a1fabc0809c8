//! Calls as futures. Each runs the same code as its blocking form, under an executor.

mod drive;

use super::Context;
use super::atomic::atomic;
use crate::link::Work;
use crate::{
    Atomic, AtomicInteger, AtomicOp, AtomicScalar, Element, Peers, Result, Scalar, SignalOp, Slice,
    Transfer, Var,
};

/// A [`Context`] whose calls return futures. See [`Context::nonblocking`].
///
/// A call starts when its future is first polled, and then does what the blocking call of the same
/// name does, with the same deadline. The futures allocate nothing, are `Send`, and work on any
/// executor, or in a loop that polls them with [`Waker::noop`](core::task::Waker::noop).
///
/// ```
/// # use farput_core::{Context, Result, Symmetric};
/// async fn next_row(pe: Context<'_>, rows: &Symmetric<'_, [f32; 4]>, turn: &Symmetric<'_, usize>) -> Result<[f32; 4]> {
///     let index = pe.nonblocking().fetch_inc(turn.at(0), 0).await?;
///     let [row] = pe.nonblocking().get([[0.0; 4]], rows.slice(index..)?, 1).await?;
///     Ok(row)
/// }
/// ```
///
/// A transport may use a buffer until the transfer ends, and a future may be leaked before that. So
/// transfers take their buffers by value and give them back: a `Vec`, a `Box`, an array, and for
/// puts an `Arc` too. Any future can be dropped or forgotten safely:
///
/// | Dropped while pending | What is left |
/// |---|---|
/// | A wait or a quiet | Nothing |
/// | A transfer or an atomic | It may still happen. The drop takes its buffer back as a timeout does: at once if the transport can, and else when the transfer ends |
/// | A lock | Its place in line is given up. If it was just taking the lock, the drop waits for that atomic and releases it |
/// | A barrier or a sync | The team's next barrier or sync goes on with it, and other collectives are refused until then |
/// | Another collective | The team is out of step for good, on all members, and the destination holds anything. Split a new team |
///
/// A collective that is forgotten keeps its team busy for good, and a forgotten lock is passed over
/// after 2 s.
#[derive(Clone, Copy, Debug)]
pub struct Nonblocking<'a> {
    pub(crate) context: Context<'a>,
}

impl<'a> Context<'a> {
    /// This context with calls that return futures.
    #[inline]
    pub fn nonblocking(&self) -> Nonblocking<'a> {
        // A transport that may block where calls have no deadlines must not do so in a poll.
        self.world.transports().main.expect_deadlines();
        Nonblocking { context: *self }
    }
}

impl Nonblocking<'_> {
    /// # Safety
    ///
    /// The work's buffer, if it has one, is symmetric memory. A store, atomic or signal is aligned.
    unsafe fn perform(self, work: Result<Work>) -> impl Future<Output = Result<()>> + Send {
        // SAFETY: symmetric memory stays valid while an operation on it is in flight.
        self.context.drive(async move |task| unsafe { task.perform(work?) }.await)
    }

    /// [`Context::p`] as a future.
    pub fn p<T: Scalar>(
        self,
        to: Var<'_, T>,
        value: T,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let store = Transfer::Store { value: value.into_word(), len: size_of::<T>() };
        let work = to.offset_in(self.context.world).map(|offset| Work::new(pe, offset, store));
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.perform(work) }
    }

    /// [`Context::g`] as a future.
    pub fn g<T: Scalar>(
        self,
        from: Var<'_, T>,
        pe: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        self.context
            .drive(async move |task| task.load(from.offset_in(self.context.world)?, pe).await)
    }

    /// [`Context::put`] as a future, which gives `data` back once it may be reused.
    pub fn put<'s, T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        to: impl Into<Slice<'s, T>>,
        data: B,
        pe: usize,
    ) -> impl Future<Output = Result<B>> + Send {
        self.put_and_signal(to.into(), data, None, pe)
    }

    /// [`Context::put_signal`] as a future, which gives `data` back once it may be reused.
    pub fn put_signal<'s, T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        to: impl Into<Slice<'s, T>>,
        data: B,
        signal: Var<'s, u64>,
        op: SignalOp,
        value: u64,
        pe: usize,
    ) -> impl Future<Output = Result<B>> + Send {
        self.put_and_signal(to.into(), data, Some((signal, op, value)), pe)
    }

    fn put_and_signal<'s, T: Element, B: AsRef<[T]> + Send + 'static>(
        self,
        to: Slice<'s, T>,
        data: B,
        signal: Option<(Var<'s, u64>, SignalOp, u64)>,
        pe: usize,
    ) -> impl Future<Output = Result<B>> + Send {
        let context = self.context;
        context.drive(async move |task| {
            let signal = signal.map(|(variable, op, value)| context.signal_on(variable, op, value));
            let work =
                Work { signal: signal.transpose()?, ..context.put_work(to, data.as_ref(), pe)? };
            // SAFETY: this pinned future owns `data`, which borrows nothing, so the buffer is valid
            // until the future is dropped. A variable is aligned.
            unsafe { task.perform(work) }.await?;
            Ok(data)
        })
    }

    /// [`Context::get`] as a future, which gives `into` back filled.
    pub fn get<'s, T: Element, B: AsMut<[T]> + Send + 'static>(
        self,
        mut into: B,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> impl Future<Output = Result<B>> + Send {
        let (context, from) = (self.context, from.into());
        context.drive(async move |task| {
            // SAFETY: this pinned future owns `into`, which borrows nothing, so the buffer is valid
            // until the future is dropped.
            unsafe { task.perform(context.get_work(into.as_mut(), from, pe)?) }.await?;
            Ok(into)
        })
    }

    /// [`Context::put_from`] as a future. A copy from device memory blocks.
    pub fn put_from<'s, T: Element>(
        self,
        to: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (context, to, from) = (self.context, to.into(), from.into());
        context.drive(async move |task| match context.put_from_work(to, from, pe)? {
            // SAFETY: symmetric memory stays valid while an operation on it is in flight.
            Some(work) => unsafe { task.perform(work) }.await,
            None => Ok(()),
        })
    }

    /// [`Context::get_into`] as a future. A copy into device memory blocks.
    pub fn get_into<'s, T: Element>(
        self,
        into: impl Into<Slice<'s, T>>,
        from: impl Into<Slice<'s, T>>,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        let (context, into, from) = (self.context, into.into(), from.into());
        context.drive(async move |task| match context.get_into_work(into, from, pe)? {
            // SAFETY: symmetric memory stays valid while an operation on it is in flight.
            Some(work) => unsafe { task.perform(work) }.await,
            None => Ok(()),
        })
    }

    pub(super) fn post<T: AtomicScalar>(
        self,
        on: Var<'_, T>,
        atomic: Atomic,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        // SAFETY: there is no buffer, and a variable is aligned.
        unsafe { self.perform(self.context.atomic_work(on, atomic, None, pe)) }
    }

    pub(super) fn exchange<T: AtomicScalar>(
        self,
        on: Var<'_, T>,
        atomic: Atomic,
        pe: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        self.context.drive(async move |task| task.exchange(on, atomic, pe).await)
    }

    /// [`Context::fetch`] as a future.
    pub fn fetch<T: AtomicScalar>(
        self,
        on: Var<'_, T>,
        pe: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        self.exchange(on, atomic(AtomicOp::Fetch, T::zeroed()), pe)
    }

    /// [`Context::inc`] as a future.
    pub fn inc<T: AtomicInteger>(
        self,
        on: Var<'_, T>,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.add(on, T::from_word(1), pe)
    }

    /// [`Context::fetch_inc`] as a future.
    pub fn fetch_inc<T: AtomicInteger>(
        self,
        on: Var<'_, T>,
        pe: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        self.fetch_add(on, T::from_word(1), pe)
    }

    /// [`Context::compare_set`] as a future.
    pub fn compare_set<T: AtomicInteger>(
        self,
        on: Var<'_, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> impl Future<Output = Result<()>> + Send {
        self.post(on, atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()), pe)
    }

    /// [`Context::compare_swap`] as a future.
    pub fn compare_swap<T: AtomicInteger>(
        self,
        on: Var<'_, T>,
        expected: T,
        value: T,
        pe: usize,
    ) -> impl Future<Output = Result<T>> + Send {
        self.exchange(on, atomic(AtomicOp::CompareSwap, value).expecting(expected.into_word()), pe)
    }

    /// [`Context::quiet`] as a future. It covers what was started before its first poll.
    pub fn quiet(self) -> impl Future<Output = Result<()>> + Send {
        self.context.drive(async |task| task.quiet(Peers::All).await)
    }

    /// [`Context::quiet_pe`] as a future.
    pub fn quiet_pe(self, pe: usize) -> impl Future<Output = Result<()>> + Send {
        self.context.drive(async move |task| {
            task.context.check_pe(pe)?;
            task.quiet(Peers::One(pe)).await
        })
    }
}
