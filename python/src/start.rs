//! The ways to start a job. `farput/_start.py` chooses among them.

use std::sync::{Arc, OnceLock};

use farput::{Bootstrap, Builder};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::blocking::blocking;
use crate::error::Result;
use crate::job::Job;

/// Each setting's name and its value as text.
type Settings = Vec<(String, String)>;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(start_from_launcher, module)?)?;
    module.add_function(wrap_pyfunction!(start_through, module)?)
}

fn builder(settings: Settings) -> farput::Result<Builder> {
    settings.iter().try_fold(Builder::new(), |builder, (name, text)| builder.setting(name, text))
}

#[pyfunction]
fn start_from_launcher(py: Python<'_>, settings: Settings) -> Result<Job> {
    Job::new(blocking(py, || builder(settings)?.start())?)
}

/// Starts through a function that takes this PE's bytes, and returns those of all PEs joined.
#[pyfunction]
fn start_through(
    py: Python<'_>,
    all_gather: Py<PyAny>,
    rank: usize,
    size: usize,
    settings: Settings,
) -> Result<Job> {
    let raised = Arc::new(OnceLock::new());
    let bootstrap = Gatherer { all_gather, rank, size, raised: raised.clone() };
    let job = blocking(py, || builder(settings)?.start_with_bootstrap(bootstrap));
    match raised.get() {
        Some(error) => Err(error.clone_ref(py).into()),
        None => Job::new(job?),
    }
}

struct Gatherer {
    all_gather: Py<PyAny>,
    rank: usize,
    size: usize,
    raised: Arc<OnceLock<PyErr>>,
}

impl Bootstrap for Gatherer {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> farput::Result<()> {
        let gathered = Python::attach(|py| {
            self.all_gather.call1(py, (PyBytes::new(py, mine),))?.extract::<Vec<u8>>(py)
        });
        match gathered.map_err(|error| self.raised.set(error)) {
            Ok(gathered) if gathered.len() == all.len() => {
                all.copy_from_slice(&gathered);
                Ok(())
            }
            _ => {
                Err(farput::Error::Invalid { rule: "all PEs must run the same version of farput" })
            }
        }
    }
}
