//! What a job's PEs are waiting for, and where this one's time has gone.

use pyo3::prelude::*;

use crate::job::Job;

#[pymethods]
impl Job {
    /// What every PE is waiting for, as `farput status` prints it.
    ///
    /// The others make no call for this, and may be stuck. Any thread may call it, also while
    /// others of this PE wait.
    fn status(&self, py: Python<'_>) -> String {
        py.detach(|| self.hold().status().to_string())
    }

    /// The tables of this PE's calls and traffic so far, or None without the setting `profile`.
    fn profile(&self) -> Option<String> {
        self.hold().profile().as_ref().map(ToString::to_string)
    }
}
