//! Stopping in a debugger, for a process that is about to end because of a mistake.

use std::mem::zeroed;
use std::ptr;

use crate::signals::{unblock_signal, with_signals_blocked};

/// Stops the calling thread with `SIGTRAP` if a debugger is attached, and otherwise does nothing.
///
/// The signal is ignored meanwhile. The kernel still reports it to a tracer, but it cannot end the
/// process, not even under a tracer such as `strace` that passes it on.
pub fn stop_if_attached() {
    with_signals_blocked(|| {
        // SAFETY: zeros are a valid action, no handler is installed, and the old action is put back.
        unsafe {
            let (mut ignore, mut before) = (zeroed::<libc::sigaction>(), zeroed());
            ignore.sa_sigaction = libc::SIG_IGN;
            libc::sigaction(libc::SIGTRAP, &ignore, &mut before);
            unblock_signal(libc::SIGTRAP);
            libc::raise(libc::SIGTRAP);
            libc::sigaction(libc::SIGTRAP, &before, ptr::null_mut());
        }
    });
}
