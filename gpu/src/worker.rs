//! A thread that makes driver calls for callers who cannot wait for them without a limit.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use farput_core::{Error, Result};

/// How long the worker polls before it sleeps. Calls come in bursts, and waking a thread costs more
/// than a small copy.
const POLL_FOR: Duration = Duration::from_micros(50);

fn next<T>(queue: &Receiver<T>) -> Option<T> {
    let since = Instant::now();
    while since.elapsed() < POLL_FOR {
        if let Ok(task) = queue.try_recv() {
            return Some(task);
        }
        std::thread::yield_now();
    }
    queue.recv().ok()
}

/// Runs tasks in order. Its thread ends after the last task, once this is dropped.
#[derive(Debug)]
pub(crate) struct Worker {
    tasks: Sender<Box<dyn FnOnce() + Send>>,
    process: u32,
}

impl Worker {
    pub fn start(name: &str) -> Result<Self> {
        let (tasks, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let started = farput_os::thread::spawn(name, move || {
            while let Some(task) = next(&queue) {
                task();
            }
        });
        let refused = |error: std::io::Error| {
            Error::os("starting a thread for GPU calls", error.raw_os_error().unwrap_or(0))
        };
        started.map(|_| Self { tasks, process: std::process::id() }).map_err(refused)
    }

    /// Queues `task`, and returns a receiver for its result. The receiver may be dropped early.
    pub fn run<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
        let (answer, result) = mpsc::channel();
        // In a forked child, which has no such thread, or after a task has panicked, the receiver
        // reports that nothing will come.
        if self.process == std::process::id() {
            let _ = self.tasks.send(Box::new(move || drop(answer.send(task()))));
        }
        result
    }
}
