//! Ending the process when the program's last thread has ended.
//!
//! After `pthread_exit` in `main`, the C library calls `exit(0)` when the last thread ends. The
//! library's threads would prevent that forever. So when a program thread that has started any of
//! them ends, a watcher thread starts, and exits the process once only the library's threads are
//! left.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread::{self, Builder, JoinHandle, Thread};
use std::time::Duration;
use std::{fs, io, ptr};

use crate::sanitizer::Checkers;
use crate::signals::{unblock_signals, with_signals_blocked};
use crate::{PerProcess, descriptor};

/// The stack size of a main thread. A thread that runs the program's exit handlers needs as much.
pub(crate) const LARGEST_STACK: usize = 8 << 20;

const PERIOD: Duration = Duration::from_millis(100);

/// The lock is taken only with signals blocked, so a handler that exits never finds it held.
static THREADS: PerProcess<Threads> = PerProcess::new();

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
struct Threads {
    /// How many of the library's own threads have been started and have not ended.
    running: usize,
    /// The folders in `/proc` of those threads, and of the ones that appeared during calls into
    /// other libraries.
    tasks: BTreeSet<PathBuf>,
    watcher: Option<Thread>,
    /// The watcher's folder. It is kept out of `tasks`, since the watcher runs until `tasks` is
    /// empty.
    watchers_task: Option<PathBuf>,
}

impl Threads {
    fn all_tasks(&self) -> BTreeSet<PathBuf> {
        self.tasks.iter().chain(&self.watchers_task).cloned().collect()
    }

    fn is_empty(&mut self) -> bool {
        self.tasks.retain(|task| task.exists());
        self.running == 0 && self.tasks.is_empty()
    }

    /// Whether every thread but the caller has ended or is the library's.
    fn are_all_but_the_caller(&self) -> bool {
        let status = status(Path::new("/proc/self"));
        // A main thread that has ended is still counted in `Threads:`.
        let has_main_ended = field(&status, "State:").is_some_and(|state| state.starts_with('Z'));
        // The signal mask tells the library's threads from one that the program happened to start
        // during a call into another library. They are counted after the total is read, so a thread
        // that ends in between makes the answer false.
        let mut ours = self.all_tasks();
        ours.retain(|task| blocks_all_signals(task));
        ours.extend(this_task());
        field(&status, "Threads:") == Some(&(ours.len() + usize::from(has_main_ended)).to_string())
    }
}

pub(crate) fn is_programs_only_thread() -> bool {
    !IS_OURS.get() && THREADS.lock().are_all_but_the_caller()
}

pub(crate) fn this_task() -> Option<PathBuf> {
    Some(Path::new("/proc/self/task").join(fs::read_link("/proc/thread-self").ok()?.file_name()?))
}

pub(crate) fn status(task: &Path) -> String {
    descriptor::read_to_string(task.join("status")).unwrap_or_default()
}

pub(crate) fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()))
}

fn blocks_all_signals(task: &Path) -> bool {
    let status = status(task);
    let mask = field(&status, "SigBlk:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    // Nobody can block SIGKILL, SIGSTOP, or the two signals that the C library keeps for itself.
    mask.is_some_and(|mask| mask.count_zeros() <= 4)
}

fn tasks() -> Vec<PathBuf> {
    let _held = descriptor::hold_standard();
    fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten()
        .map(|task| task.path())
        .collect()
}

/// The threads of this process that are not the library's, in a fixed order.
pub(crate) fn program_tasks() -> Vec<PathBuf> {
    let ours = with_signals_blocked(|| THREADS.lock().all_tasks());
    let mut tasks = tasks();
    tasks.retain(|task| !(ours.contains(task) && blocks_all_signals(task)));
    tasks.sort_unstable();
    tasks
}

/// Removes its thread from the count when dropped, even after a panic.
struct Running(Option<PathBuf>);

impl Drop for Running {
    fn drop(&mut self) {
        let mut threads = THREADS.lock();
        threads.running -= 1;
        self.0.iter().for_each(|task| _ = threads.tasks.remove(task));
        threads.watcher.iter().for_each(Thread::unpark);
    }
}

pub(crate) fn spawn_counted<T: Send + 'static>(
    builder: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    watch_after_this_thread();
    let checkers = Checkers::find();
    let mut threads = THREADS.lock();
    let counted = || {
        let running = Running(this_task());
        THREADS.lock().tasks.extend(running.0.clone());
        IS_OURS.set(true);
        work()
    };
    let thread = builder.spawn(move || checkers.run(counted))?;
    threads.running += 1;
    Ok(thread)
}

pub(crate) fn count_started_by<T>(call: impl FnOnce() -> T) -> T {
    watch_after_this_thread();
    let before = tasks();
    let outcome = call();
    let after = tasks();
    THREADS.lock().tasks.extend(after.into_iter().filter(|task| !before.contains(task)));
    outcome
}

/// Arranges for the watcher to start when the calling thread ends, if that is a program thread.
fn watch_after_this_thread() {
    // Unlike a `thread_local!`, a key has its destructor run when `main` calls `pthread_exit`.
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: the destructor does not unwind, and its code stays loaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(start_watcher)) } == 0).then_some(key)
    };
    if let Some(key) = KEY.get_or_init(create).filter(|_| !IS_OURS.get()) {
        // SAFETY: the key exists. The value only has to differ from null.
        unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
    }
}

extern "C" fn start_watcher(_: *mut c_void) {
    with_signals_blocked(|| {
        let mut threads = THREADS.lock();
        if threads.watcher.is_none() && !threads.is_empty() {
            let builder = Builder::new().name("farput-last".into()).stack_size(LARGEST_STACK);
            threads.watcher = builder.spawn(watch).ok().map(|watcher| watcher.thread().clone());
        }
    });
}

fn watch() {
    IS_OURS.set(true);
    THREADS.lock().watchers_task = this_task();
    loop {
        let mut threads = THREADS.lock();
        if threads.is_empty() {
            (threads.watcher, threads.watchers_task) = (None, None);
            return;
        }
        if threads.are_all_but_the_caller() {
            break;
        }
        drop(threads);
        thread::park_timeout(PERIOD);
    }
    // This thread now stands in for the program's last thread, so it must let signals end the
    // process.
    unblock_signals();
    // SAFETY: it is what the C library does when a process's last thread ends.
    unsafe { libc::exit(0) }
}
