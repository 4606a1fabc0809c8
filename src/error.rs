//! Why a job could not start, or a call failed.

use std::fmt::{self, Write as _};
use std::io;
use std::time::Duration;

use farput_core::Loss;

/// A result whose error is farput's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not start, or a call failed. [`Error::loss`] says how much is lost with it.
///
/// ```
/// use farput::{Error, Loss};
///
/// let error = Error::from(farput_core::Error::PeerFailed { pe: 3 });
/// assert_eq!(error.loss(), Loss::Peer(3));
/// ```
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation failed, or a peer has gone.
    #[error(transparent)]
    Core(#[from] farput_core::Error),
    /// A setting has a value that it cannot have.
    #[error("{name}={value:?} {problem}: use {form}")]
    Setting {
        /// The setting, or the variable that gave it.
        name: String,
        /// What was given, unless it is a secret.
        value: String,
        /// What is wrong with that.
        problem: String,
        /// What the setting takes.
        form: &'static str,
    },
    /// An environment variable is nearly the name of a setting.
    #[error("{name:?} is not a setting: did you mean {meant}, which takes {form}?")]
    Misspelt {
        /// The name that was given.
        name: String,
        /// The setting that is nearest to it.
        meant: &'static str,
        /// What that setting takes.
        form: &'static str,
    },
    /// Some PEs had not arrived at the start-up deadline.
    #[error(
        "{} did not arrive within {after:?}: see that every rank was started and can reach the \
         others, or raise FARPUT_START_TIMEOUT",
        name_pes(pes)
    )]
    Missing {
        /// Their numbers, in ascending order.
        pes: Vec<usize>,
        /// How long they were waited for.
        after: Duration,
    },
    /// Two PEs differ in something that they must share.
    #[error(
        "{what} must be the same on every PE, but PE {} has {} and PE {} has {}",
        one.0, one.1, other.0, other.1
    )]
    Disagreement {
        /// What they must share.
        what: String,
        /// One PE's number and value.
        one: (usize, String),
        /// The other's.
        other: (usize, String),
    },
    /// The job cannot start, for the reason in the text.
    #[error("{0}")]
    Start(String),
    /// A device context has stopped, after a kernel's bad call or a timeout that it could not undo.
    #[error(transparent)]
    DeviceStopped(farput_gpu::DeviceStop),
    /// Kernels of farput's own could not be compiled.
    #[error(transparent)]
    Compile(farput_gpu::CompileError),
    /// A kernel that was built against NVSHMEM asked for the job to end.
    #[error("a kernel of this job called nvshmem_global_exit({status}): exit with that status")]
    GlobalExit {
        /// The exit status that it gave.
        status: i32,
    },
    /// The operating system refused.
    #[error("could not {action}: {cause}")]
    Os {
        /// What farput tried, such as "open a local socket".
        action: String,
        /// The system's error.
        cause: io::Error,
    },
}

/// The message, since this is what `unwrap` and a `main` that returns the error show.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// What is lost with this error. [`Loss::Peer`] names a PE that has gone.
    pub fn loss(&self) -> Loss {
        match self {
            Self::Core(error) => error.loss(),
            Self::DeviceStopped(stop) if stop.cause.loss() != Loss::Instance => Loss::Context,
            Self::Compile(_) => Loss::Call,
            _ => Loss::Instance,
        }
    }

    /// The other PE whose failure is all that this error tells of.
    pub(crate) fn failed_peer(&self) -> Option<usize> {
        use farput_core::Error::{FailedElsewhere, PeerFailed};
        match *self {
            Self::Core(PeerFailed { pe } | FailedElsewhere { pe }) => Some(pe),
            _ => None,
        }
    }

    /// For `map_err`: the operating system refused to do `action`, such as "open a socket".
    pub(crate) fn os<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Os { action: action.into(), cause: cause.into() }
    }
}

/// Has the core's messages name the settings that mend them.
pub(crate) fn name_settings_in_advice() {
    farput_core::Topic::HeapSize.advise(&"FARPUT_HEAP_SIZE sets the size");
    farput_core::Topic::HostHeap.advise(&"for that, set FARPUT_HEAP=host");
}

/// "PE 3", or "PEs 1, 4-6", from ascending numbers.
fn name_pes(pes: &[usize]) -> String {
    let mut text = String::from(if pes.len() == 1 { "PE" } else { "PEs" });
    for (index, run) in pes.chunk_by(|a, b| a + 1 == *b).enumerate() {
        let comma = if index == 0 { "" } else { "," };
        let _ = match run {
            [first, .., last] => write!(text, "{comma} {first}-{last}"),
            _ => write!(text, "{comma} {}", run[0]),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use super::name_pes;

    #[test]
    fn a_failed_compilation_loses_only_the_call() {
        use farput_gpu::CompileError::{NoCompiler, Rejected};
        for failure in [NoCompiler, Rejected(String::new())] {
            assert_eq!(super::Error::Compile(failure).loss(), super::Loss::Call);
        }
    }

    #[test]
    fn runs_of_pes_are_folded() {
        assert_eq!(name_pes(&[3]), "PE 3");
        assert_eq!(name_pes(&[1, 4, 5, 6, 9]), "PEs 1, 4-6, 9");
    }
}
