//! Lets a language's runtime end a wait, as Python does on Ctrl-C. farput handles no signal itself.

use std::sync::OnceLock;

static CHECK: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every wait that lasts call `check` on the waiting thread, again and again. Once that returns
/// true, the wait ends as it would at its deadline. Only the first call of a process counts.
pub fn interrupt_when(check: fn() -> bool) {
    CHECK.get_or_init(|| check);
}

/// The function that [`interrupt_when`] was given.
pub fn check() -> Option<fn() -> bool> {
    CHECK.get().copied()
}

/// Whether the calling thread's wait should end.
#[inline]
pub fn is_interrupted() -> bool {
    check().is_some_and(|check| check())
}
