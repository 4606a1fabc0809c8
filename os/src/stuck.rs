//! Detects whether any other thread of the program can still act, for a wait that no peer can end.
//!
//! A thread cannot act if it sleeps until another thread wakes it, or if it is in such a wait
//! itself. If that holds for all threads in several samples in a row, and none has run in between,
//! the process is deadlocked.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::last_thread::{field, program_tasks, status, this_task};
use crate::{PerProcess, descriptor};

/// The time between two samples, and how many in a row must agree.
const PERIOD: Duration = Duration::from_millis(100);
const LOOKS: u32 = 4;

/// A thread that has not polled for this long is no longer in the same wait.
const ENDED: Duration = Duration::from_millis(500);

/// The threads that are in a wait, with the times of its first and of its last poll.
static WAITING: PerProcess<BTreeMap<PathBuf, (Instant, Instant)>> = PerProcess::new();

thread_local! {
    static TASK: Option<PathBuf> = this_task();
    static LAST_LOOK: RefCell<Option<Look>> = const { RefCell::new(None) };
}

/// Why a thread cannot act.
#[derive(Debug)]
enum Idle {
    /// It sleeps. `switches` counts its context switches, so a change shows that it has run.
    Asleep {
        switches: String,
    },
    Waiting {
        since: Instant,
        last_poll: Instant,
    },
}

impl Idle {
    /// Whether the thread has done nothing since it was seen as `before`.
    fn continues(&self, before: &Self) -> bool {
        match (before, self) {
            (Self::Asleep { switches: then }, Self::Asleep { switches: now }) => then == now,
            (
                Self::Waiting { since, last_poll: then },
                Self::Waiting { since: start, last_poll },
            ) => since == start && then < last_poll,
            _ => false,
        }
    }
}

struct Look {
    time: Instant,
    /// The other threads, or `None` if one of them can act.
    idle: Option<Vec<(PathBuf, Idle)>>,
    /// How many samples in a row have found the same threads idle.
    agreeing: u32,
}

/// Records that the caller is polling in a wait, and cannot act until another thread or a peer ends
/// it.
pub fn note_waiting() {
    let (Ok(Some(task)), now) = (TASK.try_with(Clone::clone), Instant::now()) else { return };
    crate::signals::with_signals_blocked(|| {
        let mut waiting = WAITING.lock();
        waiting.retain(|_, (_, last_poll)| now.duration_since(*last_poll) < ENDED);
        waiting.entry(task).or_insert((now, now)).1 = now;
    });
}

/// Whether no thread of the program but the caller can act. The caller is in a wait, and asks
/// at each poll: the answer becomes true only after several tenths of a second.
pub fn are_others_stuck() -> bool {
    let look_again = |last: &RefCell<Option<Look>>| {
        let last = &mut *last.borrow_mut();
        if last.as_ref().is_some_and(|last| last.time.elapsed() < PERIOD) {
            return false;
        }
        let before = last.take().filter(|last| last.time.elapsed() < PERIOD + ENDED);
        let idle = look();
        let agreeing = match (&idle, before) {
            (Some(now), Some(Look { idle: Some(then), agreeing, .. }))
                if now.len() == then.len()
                    && now.iter().zip(&then).all(|(a, b)| a.0 == b.0 && a.1.continues(&b.1)) =>
            {
                agreeing + 1
            }
            _ => 1,
        };
        *last = Some(Look { time: Instant::now(), idle, agreeing });
        agreeing >= LOOKS
    };
    LAST_LOOK.try_with(look_again).unwrap_or(false)
}

/// Why each other thread cannot act, or `None` if one can or if that is not known.
fn look() -> Option<Vec<(PathBuf, Idle)>> {
    let (own, tasks) = (this_task()?, program_tasks());
    let waiting = crate::signals::with_signals_blocked(|| WAITING.lock().clone());
    let idle = |task: &PathBuf| {
        let status = status(task);
        let switches = field(&status, "voluntary_ctxt_switches:")?.to_owned();
        let has_ended = field(&status, "State:")?.starts_with('Z');
        if has_ended || sleeps_until_woken(task, &tasks)? {
            return Some(Idle::Asleep { switches });
        }
        waiting.get(task).map(|&(since, last_poll)| Idle::Waiting { since, last_poll })
    };
    let others = tasks.iter().filter(|task| **task != own);
    // If the caller is not in the list, then the list could not be read.
    tasks.contains(&own).then(|| others.map(|task| Some((task.clone(), idle(task)?))).collect())?
}

/// Whether `task` sleeps on a futex that only one of `tasks` can wake.
fn sleeps_until_woken(task: &Path, tasks: &[PathBuf]) -> Option<bool> {
    // The file holds the system call's number and arguments, or a word if the thread is not in one.
    let text = descriptor::read_to_string(task.join("syscall")).ok()?;
    let mut words = text.split_whitespace();
    if words.next()?.parse() != Ok(libc::SYS_futex) {
        return Some(false);
    }
    let mut argument = || u64::from_str_radix(words.next()?.trim_start_matches("0x"), 16).ok();
    let (_, operation, expected, timeout) = (argument()?, argument()?, argument()?, argument()?);
    // A join waits on a shared futex that holds the other thread's id.
    let is_join = tasks.iter().any(|task| task.ends_with(expected.to_string()));
    let is_private = operation & libc::FUTEX_PRIVATE_FLAG as u64 != 0;
    Some((is_private || is_join) && timeout == 0)
}
