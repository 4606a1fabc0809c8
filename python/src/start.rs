//! The ways to start a job. `farput/_start.py` chooses among them.

use std::sync::{Arc, Mutex, OnceLock};

use farput::command::{builder_for_c, with_setting};
use farput::farput_core::MAX_PES;
use farput::{Bootstrap, Builder, ThreadSeat};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::number_below;
use crate::blocking::{blocking, locked};
use crate::error::{Result, wrong_value};
use crate::job::Job;

/// Each setting's name and its value as text.
type Settings = Vec<(String, String)>;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(start_from_launcher, module)?)?;
    module.add_class::<Seat>()?;
    module.add_function(wrap_pyfunction!(seats, module)?)?;
    module.add_function(wrap_pyfunction!(start_through, module)?)
}

fn builder(settings: &Settings) -> farput::Result<Builder> {
    // Like C, Python has no way to pause farput's MPI calls for those of mpi4py.
    settings.iter().try_fold(builder_for_c(), |it, (name, text)| with_setting(it, name, text))
}

#[pyfunction]
fn start_from_launcher(py: Python<'_>, settings: Settings) -> Result<Job> {
    let builder = builder(&settings)?;
    Job::new(blocking(py, || builder.start())?)
}

/// One thread's place in a job of threads.
#[pyclass(frozen, module = "farput._farput")]
struct Seat(Mutex<Option<ThreadSeat>>);

#[pyfunction]
fn seats(count: i64) -> Result<Vec<Seat>> {
    if !(1..=MAX_PES as i64).contains(&count) {
        return Err(wrong_value("count", format!("must be from 1 to {MAX_PES}, not {count}")));
    }
    let seats = ThreadSeat::group(count as usize);
    Ok(seats.into_iter().map(|seat| Seat(Mutex::new(Some(seat)))).collect())
}

#[pymethods]
impl Seat {
    fn start(&self, py: Python<'_>, settings: Settings) -> Result<Job> {
        // If the settings are wrong, dropping the seat tells the other threads.
        let seat = locked(&self.0).take().ok_or_else(|| wrong_value("self", "has been taken"))?;
        let builder = builder(&settings)?;
        Job::new(blocking(py, || builder.start_in_seat(seat))?)
    }
}

/// Starts through a function that takes this PE's bytes, and returns those of all PEs joined.
#[pyfunction]
fn start_through(
    py: Python<'_>,
    all_gather: Py<PyAny>,
    rank: i64,
    size: usize,
    settings: Settings,
) -> Result<Job> {
    let (builder, raised) = (builder(&settings)?, Arc::new(OnceLock::new()));
    let rank = number_below("rank", rank, size.max(1))?;
    let bootstrap = Gatherer { all_gather, rank, size, raised: raised.clone() };
    let job = blocking(py, || builder.start_with_bootstrap(bootstrap));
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
