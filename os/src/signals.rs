//! A thread's signal mask.

use std::mem::MaybeUninit;

/// Runs `work` with all signals blocked. A thread that it starts inherits that.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set.
    let all = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        all.assume_init()
    };
    let _restore = RestoreMask(swap_mask(&all));
    work()
}

/// Sets this thread's signal mask, and gives the one that it had.
fn swap_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut before = MaybeUninit::zeroed();
    // SAFETY: both sets are valid, and zeros are an empty one.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, mask, before.as_mut_ptr());
        before.assume_init()
    }
}

/// Lets this thread take every signal.
pub(crate) fn unblock_signals() {
    // SAFETY: zeros are an empty set.
    swap_mask(&unsafe { std::mem::zeroed() });
}

/// Lets this thread take `signal`.
pub(crate) fn unblock_signal(signal: libc::c_int) {
    // SAFETY: zeros are an empty set.
    unsafe {
        let mut only = std::mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
    }
}

struct RestoreMask(libc::sigset_t);

impl Drop for RestoreMask {
    fn drop(&mut self) {
        swap_mask(&self.0);
    }
}
