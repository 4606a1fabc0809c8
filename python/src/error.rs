//! Turns errors into the exceptions of `farput/errors.py`.

use std::fmt::Display;

use farput::Loss;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

/// An error of farput's or of Python's, so that `?` works on both.
#[derive(Debug)]
pub enum Error {
    /// It becomes a `farput.Error`.
    Farput(farput::Error),
    /// It is raised as it is.
    Python(PyErr),
}

/// What a function that Python calls returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A `TypeError` that reads "argument 'NAME' PROBLEM".
#[cold]
pub fn wrong_type(name: &str, problem: impl Display) -> Error {
    PyTypeError::new_err(format!("argument '{name}' {problem}")).into()
}

/// A `ValueError` that reads "argument 'NAME' PROBLEM".
#[cold]
pub fn wrong_value(name: &str, problem: impl Display) -> Error {
    PyValueError::new_err(format!("argument '{name}' {problem}")).into()
}

impl From<farput::Error> for Error {
    fn from(error: farput::Error) -> Self {
        Self::Farput(error)
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Error> for PyErr {
    #[cold]
    fn from(error: Error) -> Self {
        match error {
            Error::Python(error) => error,
            Error::Farput(error) => {
                Python::attach(|py| exception(py, error).map_or_else(|e| e, PyErr::from_value))
            }
        }
    }
}

fn exception(py: Python<'_>, error: farput::Error) -> PyResult<Bound<'_, PyAny>> {
    let errors = py.import("farput.errors")?;
    let loss = match error.loss() {
        Loss::Call => "call",
        Loss::Peer(_) => "peer",
        Loss::Team => "team",
        Loss::Context => "context",
        _ => "job",
    };
    errors.call_method1(class_of(error), (error.to_string(), pe_of(error), loss))
}

fn class_of(error: farput::Error) -> &'static str {
    use farput::Error as E;
    match error {
        E::BadPe { .. }
        | E::NotSymmetric { .. }
        | E::OutOfBounds { .. }
        | E::Misaligned { .. }
        | E::Invalid { .. } => "InvalidError",
        E::Unsupported { .. } => "UnsupportedError",
        E::HeapFull { .. } => "HeapFullError",
        E::Mismatch { .. } | E::CallMismatch { .. } | E::Disagreement(_) => "MismatchError",
        E::FailedElsewhere { .. } => "FailedElsewhereError",
        E::PeerFailed { .. } => "PeerFailedError",
        E::PeerFinished { .. } => "PeerFinishedError",
        E::TeamAbandoned { .. } | E::TeamLost => "TeamLostError",
        E::Timeout { .. } => "TimedOutError",
        E::Left => "LeftError",
        E::Setting(_) => "SettingError",
        E::Missing(_) | E::Start(_) => "StartError",
        E::Compile(_) | E::DeviceStopped(_) => "DeviceError",
        _ => "Error",
    }
}

/// The other PE that `error` is about.
fn pe_of(error: farput::Error) -> Option<usize> {
    use farput::Error as E;
    match error {
        E::CallMismatch { pe }
        | E::FailedElsewhere { pe }
        | E::PeerFailed { pe }
        | E::PeerFinished { pe }
        | E::TeamAbandoned { pe } => Some(pe),
        E::Timeout { awaited, .. } => awaited.peer(),
        _ => None,
    }
}
