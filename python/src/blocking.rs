//! Calls that may wait: they release the GIL, and Ctrl-C ends them.
//!
//! Python's own signal handler only sets a flag. So each long wait of farput's asks
//! [`is_interrupted`], which runs the program's handlers. If one raises, the wait ends as it would
//! at its deadline, and [`blocking`] raises that exception in place of the timeout.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::error::{Error, Result};

/// How often a wait takes the GIL to run signal handlers.
const PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum State {
    /// The thread is not in [`blocking`].
    Outside,
    /// It is, and has not waited for long yet.
    Entered,
    /// It last looked for signals at this time.
    Looked(Instant),
    /// A handler has raised, and the exception is in `RAISED`.
    Interrupted,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Outside) };
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `call` without the GIL. A signal handler that raises ends any of farput's waits in it.
pub fn blocking<T: Send, E: Into<Error> + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T> {
    let outer = STATE.replace(State::Entered);
    let outcome = py.detach(call);
    match STATE.replace(outer) {
        State::Interrupted => RAISED.take().map_or(outcome.map_err(Into::into), |e| Err(e.into())),
        _ => outcome.map_err(Into::into),
    }
}

/// Whether this thread's [`blocking`] call should end, because a signal handler has raised.
pub fn is_interrupted() -> bool {
    match STATE.get() {
        State::Outside => return false,
        State::Interrupted => return true,
        State::Looked(then) if then.elapsed() < PERIOD => return false,
        // Python runs handlers on its main thread alone.
        State::Looked(_) if rustix::thread::gettid() == rustix::process::getpid() => {
            // A handler may make calls of its own.
            STATE.set(State::Outside);
            if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
                RAISED.set(Some(raised));
                STATE.set(State::Interrupted);
                return true;
            }
        }
        _ => {}
    }
    STATE.set(State::Looked(Instant::now()));
    false
}

/// A value that is dropped without the GIL. Dropping a job or a GPU's memory may wait for other PEs,
/// which may be threads that need the GIL.
#[derive(Debug)]
pub struct Detached<T: Send>(Option<T>);

impl<T: Send> Detached<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes it")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| py.detach(|| self.0 = None));
    }
}

/// Takes a lock whose data a panic cannot leave half changed.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
