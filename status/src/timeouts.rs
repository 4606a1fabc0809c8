//! The line that a timeout's message has beside what its error holds.
//!
//! An error is a small value that is copied, so the lines are kept here. Its message finds the right
//! one by what was awaited, the deadline and the thread.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use farput_core::{Awaited, TimeoutDetail};
use farput_os::PerProcess;
use farput_os::thread::with_signals_blocked;
use rustix::thread::{Pid, gettid};

const KEPT: usize = 256;

/// The newest lines, oldest first.
static LINES: PerProcess<VecDeque<(Key, Pid, Option<String>)>> = PerProcess::new();

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key(Awaited, Duration);

impl Key {
    /// On its way to the program, an error may change how it speaks of a peer, but not the peer.
    fn new(awaited: Awaited, after: Duration) -> Self {
        Self(awaited.peer().map_or(awaited, |pe| Awaited::Completion { pe }), after)
    }
}

/// Keeps `line` for the timeout that the calling thread is about to return.
pub(crate) fn note(awaited: Awaited, after: Duration, line: Option<String>) {
    static DETAIL: TimeoutDetail = detail;
    farput_core::detail_timeouts(&DETAIL);
    let (key, thread, mut lines) = (Key::new(awaited, after), gettid(), LINES.lock());
    lines.retain(|known| (known.0, known.1) != (key, thread));
    if lines.len() == KEPT {
        lines.pop_front();
    }
    lines.push_back((key, thread, line));
}

/// An error that has moved to another thread gets the newest line that fits. Each line names its
/// PE, so it is true even if several PEs of this process have had the same timeout.
fn detail(awaited: Awaited, after: Duration, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (key, thread) = (Key::new(awaited, after), gettid());
    let line = with_signals_blocked(|| {
        let lines = LINES.lock();
        let fitting = lines.iter().filter(|known| known.0 == key);
        fitting.max_by_key(|known| known.1 == thread).and_then(|known| known.2.clone())
    });
    line.map_or(Ok(()), |line| write!(f, " ({line})"))
}
