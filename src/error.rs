//! What this crate adds to the one [`Error`] that all of farput's crates share.

use farput_core::Topic;
pub use farput_core::{Error, Result};
pub(crate) use farput_os::error::{cannot_start, could_not};

/// The setting `name` cannot have `value`, which has this `problem`. It takes values of this `form`.
pub(crate) fn bad_setting(name: &str, value: &str, problem: String, form: &'static str) -> Error {
    let (name, value) = (name.into(), value.into());
    farput_rendezvous::Error::Setting { name, value, problem, form }.into()
}

/// The other PE whose failure is all that `error` tells of.
pub(crate) fn failed_peer(error: Error) -> Option<usize> {
    match error {
        Error::PeerFailed { pe } | Error::FailedElsewhere { pe } => Some(pe),
        _ => None,
    }
}

/// Has the core's messages name the settings that mend them.
pub(crate) fn name_settings_in_advice() {
    Topic::HeapSize.advise(&"FARPUT_HEAP_SIZE sets the size");
    Topic::HostHeap.advise(&"for that, set FARPUT_HEAP=host");
}
