//! The class `Device`: what kernels and calls on a stream need.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use farput::{OnStream, Owned, OwnedDevice, OwnedTeam, StreamKernels};
use pyo3::prelude::*;

use crate::arguments;
use crate::blocking::{Detached, blocking, locked};
use crate::error::Result;
use crate::gpu::Gpu;
use crate::team::Team;
use crate::tensor::Tensor;

/// A PE's context for kernels. `Job.device` gives it. Keep it or its job until they have ended.
#[pyclass(frozen, module = "farput")]
#[derive(Debug)]
pub struct Device {
    rings: Detached<OwnedDevice>,
    kernels: Detached<farput::Result<Arc<StreamKernels>>>,
    /// The teams that kernels have been given. A graph may use one at any later time.
    teams: Mutex<Vec<Arc<OwnedTeam>>>,
    gpu: Arc<Gpu>,
}

impl Device {
    pub(crate) fn open(job: &Arc<farput::Job>, gpu: &Arc<Gpu>) -> farput::Result<Self> {
        let rings: OwnedDevice = Owned::new(job.clone(), |job| job.device())?;
        // Making a stream may wait for running kernels, so it is not left to the first host call.
        gpu.own_stream()?;
        Ok(Self {
            // A program that only runs kernels of its own needs no compiler.
            kernels: Detached::new(shared_kernels(rings.get(), gpu)),
            rings: Detached::new(rings),
            teams: Mutex::default(),
            gpu: gpu.clone(),
        })
    }

    pub(crate) fn rings(&self) -> &farput::Device<'_> {
        self.rings.get()
    }

    /// The calls on a stream that the program has named.
    pub(crate) fn on_stream(&self, stream: usize) -> Result<OnStream<'_>> {
        let kernels = self.kernels.as_ref().map_err(|error| *error)?;
        // SAFETY: as with any GPU library, the program vouches for its stream, and keeps the device and
        // the arrays until its calls have run. Teams are kept here.
        Ok(unsafe {
            self.rings().on_stream(kernels, std::ptr::with_exposed_provenance_mut(stream))
        })
    }

    pub(crate) fn keep(&self, team: &Team) {
        let mut teams = locked(&self.teams);
        if !teams.iter().any(|kept| Arc::ptr_eq(kept, team.owned())) {
            teams.push(team.owned().clone());
        }
    }
}

/// PEs that are threads on one GPU share the kernels of calls on a stream.
fn shared_kernels(rings: &farput::Device<'_>, gpu: &Gpu) -> farput::Result<Arc<StreamKernels>> {
    type Key = (Option<usize>, &'static [&'static str]);
    static LOADED: Mutex<BTreeMap<Key, Weak<StreamKernels>>> = Mutex::new(BTreeMap::new());
    let mut loaded = locked(&LOADED);
    let place = loaded.entry((gpu.ordinal(), rings.compiler_options())).or_default();
    let kernels = place.upgrade().map_or_else(|| rings.stream_kernels().map(Arc::new), Ok)?;
    *place = Arc::downgrade(&kernels);
    Ok(kernels)
}

#[pymethods]
impl Device {
    /// The 256 bytes that a kernel takes by value as `farput::Context`. For CuPy, pass
    /// `numpy.frombuffer(device.handle, "V256")`.
    #[getter]
    fn handle(&self) -> Vec<u8> {
        self.rings().handle().as_bytes().into()
    }

    /// The options with which NVRTC, nvcc or hipcc compiles a kernel that includes
    /// `farput/device.hpp` for this device.
    #[getter]
    fn compiler_options<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, pyo3::types::PyTuple>> {
        let include = py.import("farput")?.call_method0("get_include")?;
        let mut options = vec!["-std=c++17".into(), format!("-I{include}")];
        options.extend(self.rings().compiler_options().iter().map(ToString::to_string));
        pyo3::types::PyTuple::new(py, options)
    }

    /// The pointer by which kernels name a symmetric `array`, on either heap.
    fn address(&self, py: Python<'_>, array: &Bound<'_, PyAny>) -> Result<u64> {
        let (job, array) = (self.rings.owner(), Tensor::input("array", array)?);
        let host = farput::untyped::Host::new(job, job.context());
        let bytes = array.symmetric(&host)?;
        blocking(py, || self.rings().address(bytes))
    }

    /// The bytes that a kernel takes by value as `farput::TeamId`. The team then lasts as long as
    /// this device.
    fn team(&self, team: &Team) -> Result<Vec<u8>> {
        let id = self.rings().team(team.of(self.rings.owner())?)?;
        self.keep(team);
        Ok(id.to_words().iter().flat_map(|word| word.to_ne_bytes()).collect())
    }

    /// Completes what kernels that have ended left in flight, and raises what went wrong in them.
    fn quiet(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.rings().quiet())
    }

    /// Waits for all that is queued on `stream`, and then does a `quiet`. Call it before you trust
    /// the stream's results.
    fn synchronize(&self, py: Python<'_>, stream: &Bound<'_, PyAny>) -> Result<()> {
        let stream = arguments::stream(stream)?;
        // SAFETY: the program vouches for its stream.
        blocking(py, || unsafe { self.gpu.synchronize(stream) }.and_then(|()| self.rings().quiet()))
    }
}
