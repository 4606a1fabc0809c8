//! The class `Job`.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;

use crate::blocking::blocking;
use crate::error::Result;

/// One PE's part in a job.
#[pyclass(frozen, weakref, module = "farput")]
#[derive(Debug)]
pub struct Job {
    hold: Arc<farput::Job>,
    /// Dropping it makes the PE leave.
    original: Mutex<Option<farput::Job>>,
}

impl Job {
    /// The Python object for a job that has just started.
    pub fn new(job: farput::Job) -> Result<Self> {
        Ok(Self { hold: job.hold(), original: Mutex::new(Some(job)) })
    }

    /// A hold on the job, for owned handles. Its calls fail once the Python object has left the job.
    pub fn hold(&self) -> &Arc<farput::Job> {
        &self.hold
    }

    fn take(&self) -> Option<farput::Job> {
        self.original.lock().ok()?.take()
    }
}

#[pymethods]
impl Job {
    /// This PE's number.
    #[getter]
    pub fn pe(&self) -> usize {
        self.hold.context().pe()
    }

    /// How many PEs the job has.
    #[getter]
    pub fn size(&self) -> usize {
        self.hold.context().size()
    }

    /// Completes this PE's operations, and leaves once every other PE is finishing too.
    pub fn finish(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.take().map_or(Ok(()), farput::Job::finish))
    }

    /// Leaves the job as a failed PE, so that the others' waits on it raise.
    pub fn fail(&self, py: Python<'_>) {
        py.detach(|| self.take().inspect(farput::Job::fail).map(drop));
    }
}
