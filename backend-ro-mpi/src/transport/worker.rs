//! The thread that makes MPI's blocking calls for callers that must be able to stop waiting.
//!
//! MPI cannot interrupt a call. A task therefore owns all the memory that it touches, and while one
//! runs, no other thread of farput's calls MPI. There is one worker in a process, which is also
//! MPI's main thread if farput initialised it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farput_core::{Error, Result};
use parking_lot::{Condvar, Mutex};

use super::failure::Failure;

/// How long the caller or the worker yields before it sleeps. Most round trips end within this
/// time.
const EAGER: Duration = Duration::from_micros(200);

/// MPI libraries expect the stack of a main thread.
const STACK: usize = 8 << 20;

struct State {
    thread: Option<Thread>,
    task: Option<Box<dyn FnOnce() + Send>>,
    /// The failure record of the last task's job, and when the task began.
    watched: Option<(Arc<Failure>, Instant)>,
}

static STATE: Mutex<State> = Mutex::new(State { thread: None, task: None, watched: None });
/// Changed only under the lock. A thread that reads false also sees all that the last task did in
/// MPI.
static IS_BUSY: AtomicBool = AtomicBool::new(false);
static DONE: Condvar = Condvar::new();

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// The result of a task that may still be running.
#[derive(Debug)]
pub(super) struct Pending<T>(Arc<Mutex<Option<T>>>);

impl<T> Pending<T> {
    /// The result, if the worker is done within about `limit`. The caller has the turn, so no other
    /// task can begin meanwhile.
    pub(super) fn take_within(&self, limit: Duration) -> Option<T> {
        let began = Instant::now();
        while is_busy() && began.elapsed() < EAGER.min(limit) {
            thread::yield_now();
        }
        let mut state = STATE.lock();
        if is_busy() && DONE.wait_for(&mut state, limit).timed_out() {
            return None;
        }
        self.0.lock().take()
    }
}

/// Starts `task`. The caller has found the worker idle in its present turn.
pub(super) fn start<T: Send + 'static>(
    failure: &Arc<Failure>,
    task: impl FnOnce() -> T + Send + 'static,
) -> Result<Pending<T>> {
    let mut state = STATE.lock();
    if state.thread.is_none() {
        let builder = thread::Builder::new().name("farput-mpi".into()).stack_size(STACK);
        let thread = farput_os::thread::spawn_with(builder, work).map_err(|error| {
            Error::os("starting a thread for MPI", error.raw_os_error().unwrap_or(libc::EAGAIN))
        })?;
        state.thread = Some(thread.thread().clone());
    }
    let result = Arc::new(Mutex::new(None));
    let pending = Pending(result.clone());
    state.task = Some(Box::new(move || {
        let outcome = task();
        *result.lock() = Some(outcome);
    }));
    state.watched = Some((failure.clone(), Instant::now()));
    IS_BUSY.store(true, Release);
    state.thread.iter().for_each(Thread::unpark);
    Ok(pending)
}

#[inline]
pub(super) fn is_busy() -> bool {
    IS_BUSY.load(Acquire)
}

/// Whether the worker's task is still running after the grace period for a failed PE of its job.
pub(super) fn is_stuck() -> bool {
    let state = STATE.lock();
    let watched = state.watched.as_ref().filter(|_| is_busy());
    watched.is_some_and(|(failure, began)| failure.ends_wait(|| *began).is_some())
}

/// Whether the caller is the worker.
pub(super) fn is_current() -> bool {
    IS_WORKER.get()
}

fn work() {
    IS_WORKER.set(true);
    loop {
        let idle = Instant::now();
        while !is_busy() {
            if idle.elapsed() < EAGER { thread::yield_now() } else { thread::park() }
        }
        let task = STATE.lock().task.take();
        task.into_iter().for_each(|task| task());
        let _state = STATE.lock();
        IS_BUSY.store(false, Release);
        DONE.notify_all();
    }
}
