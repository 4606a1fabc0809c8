//! Running a [`Task`]'s future under an executor: what `Task::block_on` is to a thread.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{self, Poll};
use core::time::Duration;

use crate::context::lookout::Lookout;
use crate::context::task::{Obstacle, Task};
use crate::reactor::Watch;
use crate::{Cause, Context, Error, Peers, Result};

/// A pending future is polled now and then though nothing has happened, to see deadlines and peers
/// that have gone. That is after half of the time that it has waited, within these bounds.
const SOONEST_CHECK: Duration = Duration::from_millis(50);
const LATEST_CHECK: Duration = Duration::from_secs(1);

/// The latest for a collective or a lock, which take several polls to look into a silent peer.
const LATEST_INQUIRY: Duration = Duration::from_millis(100);

/// No more of the time between two polls counts as waiting, since the job may have been suspended.
const LONGEST_GAP: Duration = Duration::from_secs(2);

impl<'a> Context<'a> {
    /// `body` as a future that keeps the deadline, makes progress and has its task woken.
    pub(crate) fn drive<T: Send>(
        self,
        body: impl AsyncFnOnce(&Task<'a>) -> Result<T> + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        self.drive_blaming(body, Self::blame_transfer)
    }

    /// The same, with what makes an error say how much is lost with it.
    pub(crate) fn drive_blaming<T: Send>(
        self,
        body: impl AsyncFnOnce(&Task<'a>) -> Result<T> + Send,
        blame: impl FnOnce(&Self, Error) -> Error + Send,
    ) -> impl Future<Output = Result<T>> + Send {
        Sendable(async move {
            let task = Task::new(self);
            let mut waiter = Waiter {
                task: &task,
                lookout: Lookout::new(&task),
                last_poll: None,
                waited: Duration::ZERO,
                has_asked: false,
            };
            let outcome = {
                let mut future = pin!(body(&task));
                poll_fn(|cx| waiter.poll(future.as_mut(), cx)).await
            };
            outcome.map_err(|error| blame(&self, self.world.report(error)))
        })
    }
}

/// The future of [`Context::drive`].
struct Sendable<F>(F);

// SAFETY: it holds what `drive`'s body has captured, which is `Send`, and the core's own state.
// That has cells and raw pointers, but they lead only into this future, to buffers that it owns, or
// to symmetric memory, and nothing in it is tied to a thread.
unsafe impl<F> Send for Sendable<F> {}

impl<F: Future> Future for Sendable<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        // SAFETY: the field is pinned with `self`: nothing moves it out.
        unsafe { self.map_unchecked_mut(|this| &mut this.0) }.poll(cx)
    }
}

/// One future's dealings with the reactor.
struct Waiter<'t> {
    task: &'t Task<'t>,
    lookout: Lookout<'t>,
    last_poll: Option<Duration>,
    waited: Duration,
    has_asked: bool,
}

impl Waiter<'_> {
    fn poll<T>(
        &mut self,
        mut future: Pin<&mut impl Future<Output = Result<T>>>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<T>> {
        let (task, world) = (self.task, self.task.context.world);
        if let ready @ Poll::Ready(_) = future.as_mut().poll(cx) {
            return ready;
        }
        task.context.progress()?;
        // The memory is read before the second poll, so a change that this poll misses is a change
        // to the reactor.
        let obstacle = task.obstacle.take();
        let cause = self.cause(obstacle);
        if let ready @ Poll::Ready(_) = future.poll(cx) {
            return ready;
        }
        let now = world.wait.now();
        self.waited +=
            now.saturating_sub(self.last_poll.replace(now).unwrap_or(now)).min(LONGEST_GAP);
        let waited = self.waited;
        let time_left = match task.context.timeout {
            Some(after) if waited >= after => {
                return Poll::Ready(Err(self.lookout.time_out(after)));
            }
            timeout => timeout.map_or(Duration::MAX, |after| after - waited),
        };
        self.lookout.look(now);
        let is_stuck = task.obstacle.take() == obstacle;
        match world.reactor.filter(|_| is_stuck) {
            Some(reactor) => {
                let inquires = matches!(obstacle, Obstacle::Message(_) | Obstacle::Lock { .. });
                let latest = if inquires { LATEST_INQUIRY } else { LATEST_CHECK };
                let limit = (waited / 2).clamp(SOONEST_CHECK, latest).min(time_left);
                self.has_asked = true;
                reactor.wake_later(task.id(), cause, limit, cx.waker());
            }
            None => cx.waker().wake_by_ref(),
        }
        Poll::Pending
    }

    fn cause(&self, obstacle: Obstacle) -> Cause {
        let Context { world, state, .. } = self.task.context;
        let context = core::ptr::from_ref(state).addr() as u64;
        let alone = Cause::Turn { line: [0, self.task.id() as u64, 0], place: 0 };
        let (line, place) = match obstacle {
            Obstacle::Unknown => return alone,
            Obstacle::Variables(words) | Obstacle::Message(words) => {
                return Watch::new(world, words).map_or(alone, Cause::Change);
            }
            Obstacle::Room { pe } => ([1, context, pe as u64], 0),
            Obstacle::Completion { peers: Peers::One(pe), ticket } => {
                ([2, context, pe as u64], ticket)
            }
            Obstacle::Completion { peers: Peers::All, ticket } => ([3, context, 0], ticket),
            Obstacle::Lock { offset, ticket } => ([4, offset, 0], ticket),
        };
        Cause::Turn { line, place }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if let Some(reactor) = self.task.context.world.reactor.filter(|_| self.has_asked) {
            reactor.forget(self.task.id());
        }
    }
}
