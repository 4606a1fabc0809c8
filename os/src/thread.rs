//! The library's threads. They take none of the program's signals, and do not keep its process
//! alive.

use std::io;
use std::thread::{Builder, JoinHandle};

use crate::last_thread::LARGEST_STACK;
pub use crate::signals::with_signals_blocked;
use crate::{address_space, last_thread};

pub use crate::stuck::{are_others_stuck, note_waiting};

/// Starts a thread of the library's, with all signals blocked.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    spawn_with(Builder::new().name(name.into()), work)
}

/// As [`spawn`], with the name and stack size of `builder`.
pub fn spawn_with<T: Send + 'static>(
    builder: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    crate::stay_loaded();
    with_signals_blocked(|| last_thread::spawn_counted(builder, work)).map_err(name_limit)
}

/// Names the limit that kept a thread from starting, since the system only says "try again".
fn name_limit(error: io::Error) -> io::Error {
    match (error.raw_os_error(), address_space::check_room(LARGEST_STACK)) {
        (Some(libc::EAGAIN | libc::ENOMEM), Err(limit)) => io::Error::other(limit),
        (Some(libc::EAGAIN), _) => io::Error::other(format!(
            "{error}: one more thread is needed; raise `ulimit -u`, or the cgroup's pids.max"
        )),
        _ => error,
    }
}

/// Whether the caller is the program's only thread, beside those of the library.
pub fn is_programs_only_thread() -> bool {
    with_signals_blocked(last_thread::is_programs_only_thread)
}

/// Calls into another library, and treats the threads that it starts as this library's own.
/// The caller takes no signal meanwhile.
pub fn adopting<T>(call: impl FnOnce() -> T) -> T {
    crate::stay_loaded();
    with_signals_blocked(|| last_thread::count_started_by(call))
}
