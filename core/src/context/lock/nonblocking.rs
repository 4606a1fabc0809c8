//! Locks under an executor.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::Poll;

use super::word::passing_on;
use super::{Lock, LockGuard, SLOWEST_ATOMIC};
use crate::context::atomic::atomic;
use crate::context::task::{Obstacle, Task};
use crate::{AtomicOp, CallKind, Nonblocking, Peers, Result, Var};

impl<'a> Nonblocking<'a> {
    /// [`Context::lock`](crate::Context::lock) as a future. Dropping the guard blocks, and
    /// [`LockGuard::unlock_nonblocking`] does not.
    pub fn lock(self, word: Var<'a, u64>) -> impl Future<Output = Result<LockGuard<'a>>> + Send {
        self.context.drive(async move |task| {
            let lock = Lock::new(&task.context, word)?;
            Attempt { lock: &lock, task, future: pin!(lock.acquire(task)) }.await
        })
    }

    /// [`Context::try_lock`](crate::Context::try_lock) as a future.
    pub fn try_lock(
        self,
        word: Var<'a, u64>,
    ) -> impl Future<Output = Result<Option<LockGuard<'a>>>> + Send {
        self.context.drive(async move |task| {
            let lock = Lock::new(&task.context, word)?;
            Attempt { lock: &lock, task, future: pin!(lock.try_acquire(task)) }.await
        })
    }
}

/// A future that takes a lock under an executor, which may drop it at any moment.
struct Attempt<'t, F: Future> {
    lock: &'t Lock<'t>,
    task: &'t Task<'t>,
    future: Pin<&'t mut F>,
}

impl<F: Future> Future for Attempt<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut core::task::Context<'_>) -> Poll<F::Output> {
        let outcome = self.future.as_mut().poll(cx);
        // Also while it reads the word, so that only the first in line keeps reading.
        if let Some(ticket) = self.lock.ticket.get() {
            self.task.obstacle.set(Obstacle::Lock { offset: self.lock.offset, ticket });
        }
        outcome
    }
}

impl<F: Future> Drop for Attempt<'_, F> {
    /// Only the result of an atomic in flight says what must be undone: a ticket given up, or the
    /// lock released. So this waits for it, and then drops what the future has got.
    fn drop(&mut self) {
        let settled = poll_fn(|cx| {
            let is_settled =
                !self.lock.is_changing.get() || self.future.as_mut().poll(cx).is_ready();
            if is_settled { Poll::Ready(Ok(())) } else { Poll::Pending }
        });
        let _ = Task::blocking(self.lock.patient.within(SLOWEST_ATOMIC)).block_on(pin!(settled));
    }
}

impl LockGuard<'_> {
    /// [`unlock`](Self::unlock) as a future. If that is dropped or times out before it has released
    /// the lock, it drops the guard, which blocks.
    pub fn unlock_nonblocking(self) -> impl Future<Output = Result<()>> + Send {
        self.context.nonblocking().context.drive(async move |task| {
            let (lock, ticket) = (Lock::new(&task.context, self.word)?, self.ticket);
            task.begin(CallKind::Unlock);
            let pass_on = atomic(AtomicOp::Add, passing_on(ticket, task.context.pe()));
            let quiet = task.quiet(Peers::All).await;
            // SAFETY: there is no buffer, and a variable is aligned.
            let started = unsafe {
                task.perform(task.context.atomic_work(self.word, pass_on, None, lock.home)?)
            }
            .await;
            core::mem::forget(self);
            started?;
            task.quiet(Peers::One(lock.home)).await?;
            task.context.world.ring(lock.doorbell(ticket + 1));
            quiet
        })
    }
}
