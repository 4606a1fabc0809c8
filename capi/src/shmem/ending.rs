//! How a job ends early: by misuse, by a peer's failure, or by `shmem_global_exit`.
//!
//! The PE that decides tells all the others, whose monitor threads hear of it whatever the program
//! is doing. In each process one thread carries the end out, and any other that comes to it stops.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use farput::command::{self, End, Ending};
use farput::{CoreError, Job};

use super::library::Library;
use crate::locked;

/// How long an error that another PE caused waits for that PE's own word.
const NEWS: Duration = Duration::from_secs(1);

/// How long flushing may take, and then ending MPI. A thread of the program can block either.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// How long a thread that has given way waits for the end.
const PATIENCE: Duration = Duration::from_secs(20);

static JOB: Mutex<Option<(usize, Ending)>> = Mutex::new(None);
/// Set by the thread that ends the process.
static ENDS_WITH: OnceLock<c_int> = OnceLock::new();

thread_local! {
    /// The status with which this thread is ending the process, if it is.
    static STATUS: Cell<Option<c_int>> = const { Cell::new(None) };
}

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

/// One write, so that the lines of several PEs do not mingle.
pub(super) fn say(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("farput: {text}\n").as_bytes());
}

fn job() -> Option<(usize, Ending)> {
    locked(&JOB).clone()
}

/// This PE's number, also before it has joined a job.
pub(super) fn this_pe() -> usize {
    job().map(|(pe, _)| pe).or_else(|| command::launched_rank().ok()?).unwrap_or(0)
}

/// From now on, this process ends as soon as `job` cannot go on.
pub(super) fn watch(job: &Job) {
    let ending = Ending::of(job);
    *locked(&JOB) = Some((job.context().pe(), ending.clone()));
    ending.watch(|end| {
        // Without a thread, the program's next wait ends it.
        let _ = thread::Builder::new().name("farput-exit".into()).spawn(move || follow(end));
    });
}

pub(super) fn forget_job() {
    locked(&JOB).take();
}

/// Whether the caller is an exit handler, run by `shmem_global_exit`.
pub(super) fn is_exiting() -> bool {
    STATUS.get().is_some()
}

/// Stops the caller for good if another thread is ending the process.
pub(super) fn give_way() {
    if let Some(&status) = ENDS_WITH.get().filter(|_| !is_exiting()) {
        thread::sleep(PATIENCE);
        say(
            "exit handlers were cut short: they may be waiting for a thread that called the library",
        );
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(status) }
    }
}

/// Returns in the first thread that calls it, and only once.
fn claim(status: c_int) {
    if let Some(status) = STATUS.get() {
        halt(status);
    }
    if ENDS_WITH.set(status).is_err() {
        give_way();
    }
    STATUS.set(Some(status));
}

/// Asks the peers to exit. Output comes first: a launcher may kill all as soon as one has.
fn announce(status: c_int) {
    // SAFETY: the stream is the C library's own.
    with_limit(|| _ = unsafe { libc::fflush(stdout) });
    if let Some((_, ending)) = job() {
        ending.announce(status);
    }
}

/// Ends the job with status 1, after `explain` has said why.
pub(super) fn fail(explain: impl FnOnce()) -> ! {
    // An exit handler's mistake is explained too, but leaves the status as it is.
    let status = STATUS.get().unwrap_or_else(|| {
        claim(1);
        1
    });
    explain();
    halt(status)
}

/// If `error` may come from another PE's end, ends this one for that reason instead.
pub(super) fn await_explanation(error: &CoreError) {
    let Some((_, ending)) = job() else { return };
    let is_second_hand = matches!(
        error,
        CoreError::PeerFailed { .. } | CoreError::FailedElsewhere { .. } | CoreError::System { .. }
    );
    let began = Instant::now();
    while is_second_hand && ending.news().is_none() && began.elapsed() < NEWS {
        thread::sleep(NEWS / 1000);
    }
    if let Some(end) = ending.news() {
        follow(end);
    }
}

fn follow(end: End) -> ! {
    match end {
        End::Exit(status) => {
            claim(status);
            halt(status)
        }
        End::Failure(pe) => {
            fail(|| say(format_args!("PE {} ends because PE {pe} has failed", this_pe())))
        }
    }
}

/// Ends all PEs. This one's exit handlers do not run, since its other threads may still use what
/// they free.
fn halt(status: c_int) -> ! {
    announce(status);
    // SAFETY: null means every stream.
    with_limit(|| _ = unsafe { libc::fflush(ptr::null_mut()) });
    // An MPI launcher takes an exit without this for a failure, whatever the status.
    with_limit(command::end_mpi);
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

fn with_limit(step: fn()) {
    let (done, wait) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || {
        step();
        drop(done);
    });
    let _ = wait.recv_timeout(LAST_WORDS);
}

#[unsafe(no_mangle)]
extern "C" fn farputi_global_exit(status: c_int) -> ! {
    claim(status);
    // Nobody would answer a call that an exit handler makes.
    Library::withdraw();
    announce(status);
    // SAFETY: this is the end that the program asked for.
    unsafe { libc::exit(status) }
}
