//! Why a job could not start.

use std::fmt::Write as _;
use std::io;
use std::time::Duration;

use farput_core::{Loss, MAX_PES};

/// A result whose error is this crate's [`Error`](enum@Error).
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A peer has gone, or a limit is too low.
    #[error(transparent)]
    Core(#[from] farput_core::Error),
    /// A setting or a launcher's variable has a value that it cannot have.
    #[error("{name}={value:?} {problem}: use {form}")]
    Setting {
        /// The variable.
        name: String,
        /// What was given.
        value: String,
        /// What is wrong with that.
        problem: String,
        /// What the variable takes.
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
    /// The operating system refused.
    #[error("could not {action}: {cause}")]
    Os {
        /// What farput tried, such as "open a local socket".
        action: String,
        /// The system's error.
        cause: io::Error,
    },
}

/// The error that farput's users see. Its details are this one.
impl From<Error> for farput_core::Error {
    fn from(error: Error) -> Self {
        let variant = match error {
            Error::Core(error) => return error,
            Error::Setting { .. } => Self::Setting,
            Error::Missing { .. } => Self::Missing,
            Error::Disagreement { .. } => Self::Disagreement,
            Error::Start(_) => Self::Start,
            Error::Os { .. } => Self::Os,
        };
        variant(farput_os::details(error, Loss::Instance))
    }
}

impl Error {
    /// For `map_err`: the operating system refused to do `action`, such as "open a socket".
    pub(crate) fn os<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Os { action: action.into(), cause: cause.into() }
    }
}

/// Refuses a number of PEs that no job can have.
pub fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_PES => Ok(()),
        _ => Err(Error::Start(format!("a job cannot have {size} PEs: use from 1 to {MAX_PES}"))),
    }
}

/// Refuses `values`, one for each PE in rank order, unless they are all the same.
pub fn require_same(what: &str, values: impl IntoIterator<Item = String>) -> Result<()> {
    let mut values = values.into_iter().enumerate();
    let Some(one) = values.next() else { return Ok(()) };
    match values.find(|(_, value)| *value != one.1) {
        Some(other) => Err(Error::Disagreement { what: what.into(), one, other }),
        None => Ok(()),
    }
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

#[test]
fn runs_of_pes_are_folded() {
    assert_eq!(name_pes(&[3]), "PE 3");
    assert_eq!(name_pes(&[1, 4, 5, 6, 9]), "PEs 1, 4-6, 9");
}
