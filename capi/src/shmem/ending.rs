//! How a job ends early: by misuse, by a peer's failure, or by `shmem_global_exit`.
//!
//! The PE that decides tells all the others, whose monitor threads hear of it whatever the program
//! is doing. In each process one thread carries the end out, and any other that comes to it stops.
//! That may be the *standby* thread, which each job has for when the program's own cannot act.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farput::command::{self, End, Ending};
use farput::{CoreError, Job};

use super::library::Library;
use super::output::{self, STANDARD};
use super::signal_frame::{Interrupted, interrupted};
use super::state::{EXIT, STATUS, is_exiting, is_forked};
use crate::locked;

/// How long an error that another PE caused waits for that PE's own word. It is also how long a
/// slow reader of this PE's output may delay its word to the others.
const NEWS: Duration = Duration::from_secs(1);

/// How long the standby thread leaves an exit to the program's own, which may be in a call.
const FIRST_CHOICE: Duration = Duration::from_millis(250);

/// How long a signal handler waits for the standby thread.
const FROM_HANDLER: Duration = Duration::from_secs(3);

/// How long exit handlers may take, not counting the time for which a reader holds them up.
const PATIENCE: Duration = Duration::from_secs(20);

/// The jobs that end with this process: OpenSHMEM's and NVSHMEM's.
static JOBS: Mutex<Vec<Watched>> = Mutex::new(Vec::new());
static STANDBY: Mutex<Option<(SyncSender<Task>, JoinHandle<()>)>> = Mutex::new(None);
/// Set by the thread that ends the process.
static ENDS_WITH: OnceLock<c_int> = OnceLock::new();
/// Whether exit handlers run at another PE's request.
static IS_FOLLOWING: AtomicBool = AtomicBool::new(false);
/// Held by a thread that flushes the program's streams.
static FLUSHING: Mutex<()> = Mutex::new(());

#[derive(Clone)]
struct Watched {
    name: &'static str,
    pe: usize,
    ending: Ending,
}

/// What the standby thread is asked to do.
enum Task {
    /// End this PE, since the job cannot go on.
    Follow(End),
    /// Stand by while another thread ends this PE with this status.
    Attend(c_int),
    /// Run a step for a signal handler, and then set the flag.
    Run(fn(), &'static AtomicBool),
}

/// One write, so that the lines of several PEs do not mingle.
pub(crate) fn say(text: impl Display) {
    let _ = std::io::stderr().write_all(format!("farput: {text}\n").as_bytes());
}

fn jobs() -> Vec<Watched> {
    locked(&JOBS).clone()
}

fn news() -> Option<End> {
    jobs().iter().find_map(|job| job.ending.news())
}

/// This PE's number, also before it has joined a job.
pub(super) fn this_pe() -> usize {
    jobs().last().map(|job| job.pe).or_else(|| command::launched_rank().ok()?).unwrap_or(0)
}

/// From now on, this process ends as soon as `job` cannot go on. It takes the place of any earlier
/// job of that `name`.
pub(crate) fn watch(name: &'static str, job: &Job) -> io::Result<()> {
    let mut standby = locked(&STANDBY);
    if standby.is_none() {
        // Its room is allocated now, so that a signal handler can send. Further news adds nothing.
        let (sender, tasks) = mpsc::sync_channel(8);
        let run = || tasks.into_iter().for_each(carry_out);
        *standby = Some((sender, farput_os::thread::spawn("farput-standby", run)?));
    }
    let (ending, mut jobs) = (Ending::of(job), locked(&JOBS));
    jobs.retain(|job| job.name != name);
    jobs.push(Watched { name, pe: job.context().pe(), ending: ending.clone() });
    drop((jobs, standby));
    ending.watch(|end| ask_standby(Task::Follow(end)));
    Ok(())
}

/// Undoes [`watch`]. If the last job's standby thread is ending the process, this does not return.
pub(crate) fn stop_watching(name: &str) {
    let standby = locked(&STANDBY).take_if(|_| jobs().iter().all(|job| job.name == name));
    if let Some((sender, thread)) = standby {
        drop(sender);
        let _ = thread.join();
    }
    locked(&JOBS).retain(|job| job.name != name);
}

fn ask_standby(task: Task) {
    if !is_forked() {
        locked(&STANDBY).as_ref().map(|(sender, _)| sender.try_send(task));
    }
}

fn carry_out(task: Task) {
    match task {
        Task::Follow(end) => {
            if matches!(end, End::Exit(_)) {
                leave_exit_to_program();
            }
            follow(end);
        }
        Task::Attend(status) => {
            let _reprieve = command::Reprieve::ask();
            thread::sleep(NEWS);
            announce(status);
            drop(locked(&FLUSHING));
            output::sleep_beside_readers(&STANDARD, PATIENCE);
        }
        Task::Run(step, is_done) => {
            step();
            is_done.store(true, Release);
        }
    }
}

/// Saves the C streams at once, since some launchers kill all PEs as soon as one has exited. Then
/// gives the program's own thread time to come to the exit.
fn leave_exit_to_program() {
    std::mem::forget(command::Reprieve::ask());
    let flushing = locked(&FLUSHING);
    if ENDS_WITH.get().is_none() {
        output::flush_c();
    }
    drop(flushing);
    thread::sleep(FIRST_CHOICE);
}

/// Has the standby thread run `step` for a signal handler. What the signal interrupted may hold a
/// lock that the step needs, so the handler waits only for a while.
pub(super) fn run_for_handler(step: fn()) {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    ask_standby(Task::Run(step, &IS_DONE));
    let began = Instant::now();
    while !IS_DONE.swap(false, Acquire) && began.elapsed() < FROM_HANDLER {
        thread::sleep(FROM_HANDLER / 1000);
    }
    give_way();
}

/// Stops the caller for good if another thread is ending the process.
pub(crate) fn give_way() {
    if let Some(&status) = ENDS_WITH.get().filter(|_| !is_exiting()) {
        // The flushes before and after the exit handlers have no limit.
        for _ in 0..2 {
            drop(locked(&FLUSHING));
            output::sleep_beside_readers(&STANDARD, PATIENCE / 2);
        }
        drop(locked(&FLUSHING));
        say(
            "exit handlers were cut short: they may be waiting for a thread that called the library",
        );
        flush_all();
        farput_os::sanitizer::prepare_for_exit();
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(status) }
    }
}

/// Returns in the first thread that calls it, and only once.
fn claim(status: c_int) {
    if let Some(status) = STATUS.get() {
        halt(status);
    }
    leave_to_caller(status);
    farput_os::sanitizer::prepare_for_exit();
    STATUS.set(Some(status));
    ask_standby(Task::Attend(status));
}

/// For an exit that has begun: lets no later call into the library, and ends the job soon.
pub(super) fn withdraw_for_exit(status: c_int) {
    claim(status);
    Library::withdraw();
}

/// Keeps every other thread from ending the process, or stops the caller if one is. The flush at the
/// end of `exit` takes no locks, so a second flush beside it would double output.
pub(super) fn leave_to_caller(status: c_int) {
    if ENDS_WITH.set(status).is_err() {
        give_way();
    }
}

/// Asks the peers to exit. Output comes first: a launcher may kill all as soon as one has.
fn announce(status: c_int) {
    // A thread that finds another announcing must not exit before that one has finished.
    static ANNOUNCING: Mutex<()> = Mutex::new(());
    for job in jobs().iter().filter(|_| !is_forked()) {
        let _announcing = locked(&ANNOUNCING);
        job.ending.announce(status);
    }
}

fn flush_all() {
    let _flushing = locked(&FLUSHING);
    output::flush_c();
    output::flush_cxx(super::statics::pieces());
    output::flush_c();
}

/// Ends the job with status 1, after `explain` has said why.
pub(crate) fn fail(explain: impl FnOnce()) -> ! {
    // An exit handler's mistake leaves the status as it is. It is explained too, unless the handler
    // runs only because another PE has asked.
    let status = STATUS.get().unwrap_or_else(|| {
        claim(1);
        1
    });
    if !IS_FOLLOWING.load(Relaxed) {
        explain();
    }
    halt(status)
}

/// If `error` may come from another PE's end, ends this one for that reason instead.
pub(super) fn await_explanation(error: &CoreError) {
    if jobs().is_empty() {
        return;
    }
    let is_second_hand = matches!(
        error,
        CoreError::PeerFailed { .. } | CoreError::FailedElsewhere { .. } | CoreError::System { .. }
    );
    let began = Instant::now();
    while is_second_hand && news().is_none() && began.elapsed() < NEWS {
        thread::sleep(NEWS / 1000);
    }
    if let Some(end) = news() {
        follow(end);
    }
}

fn follow(end: End) -> ! {
    match end {
        End::Exit(status) => {
            claim(status);
            // The program's exit handlers may save output too, but are safe only on its one thread.
            if EXIT.get().is_none()
                && interrupted() == Interrupted::Nothing
                && farput_os::thread::is_programs_only_thread()
            {
                IS_FOLLOWING.store(true, Relaxed);
                run_exit_handlers(status);
            }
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
    std::mem::forget(command::Reprieve::ask());
    flush_all();
    announce(status);
    // An MPI launcher takes an exit without this for a failure, whatever the status.
    output::unless_stuck(&[], command::end_mpi);
    farput_os::sanitizer::prepare_for_exit();
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(status) }
}

/// Ends all PEs at the program's request, and runs no exit handler: CUDA's would wait for a kernel
/// that may never end.
#[cfg(feature = "nvshmem-compat")]
pub(crate) fn exit_at_once(status: c_int) -> ! {
    claim(status);
    halt(status)
}

/// Ends all PEs, and runs this one's exit handlers.
fn run_exit_handlers(status: c_int) -> ! {
    // Nobody would answer a call that an exit handler makes.
    Library::withdraw();
    let flushing = locked(&FLUSHING);
    output::flush_c();
    drop(flushing);
    announce(status);
    // SAFETY: this is the end that the program asked for.
    unsafe { libc::exit(status) }
}

#[unsafe(no_mangle)]
extern "C" fn farputi_global_exit(status: c_int) -> ! {
    claim(status);
    run_exit_handlers(status)
}
