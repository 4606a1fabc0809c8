//! The thread that polls for all of a PE's pending futures, and wakes their tasks.
//!
//! It starts when a future first has to wait, and sleeps while none does.

mod thread;
mod waiters;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use farput_core::Cause;

pub(crate) use thread::ReactorGuard;
use waiters::Waiters;

type StartThread = dyn Fn() -> Option<JoinHandle<()>> + Send;

#[derive(Default)]
pub(crate) struct Reactor(Mutex<State>);

#[derive(Default)]
struct State {
    waiters: Waiters,
    /// It is set from the start of the job until the PE leaves.
    start_thread: Option<Box<StartThread>>,
    thread: Option<JoinHandle<()>>,
    /// When the thread's present pause ends, or `None` if it has no end.
    next_tick: Option<Instant>,
}

impl Reactor {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Has the thread tick in time for the newest waiter, and says whether there is a thread.
    fn schedule(&mut self, now: Instant) -> bool {
        let Some(pause) = self.waiters.pause(now) else { return true };
        let Some(thread) = &self.thread else {
            self.thread = self.start_thread.as_ref().and_then(|start| start());
            return self.thread.is_some();
        };
        // Ending a short pause early would cost more than it saves.
        if self.next_tick.is_none_or(|next_tick| next_tick > now + 4 * pause) {
            self.next_tick = Some(now);
            thread.thread().unpark();
        }
        true
    }
}

impl farput_core::Reactor for Reactor {
    fn wake_later(&self, id: usize, cause: Cause, limit: Duration, waker: &Waker) {
        let (waker, mut state) = (waker.clone(), self.lock());
        let now = Instant::now();
        let wakers = state.waiters.insert(id, cause, limit, waker, now);
        // With no thread, tasks have to poll for themselves.
        let unattended = (!state.schedule(now)).then(|| state.waiters.wake_all());
        drop(state);
        wakers.wake();
        unattended.unwrap_or_default().wake();
    }

    fn forget(&self, id: usize) {
        let wakers = self.lock().waiters.remove(id, Instant::now());
        wakers.wake();
    }
}
