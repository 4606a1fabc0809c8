//! The class `Job`: what it is, and how it ends. Its other calls are in `calls/`.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use farput::untyped::Host;
use farput::{Context, Owned};
use pyo3::prelude::*;

use crate::arguments::number_below;
use crate::blocking::{Detached, blocking, locked};
use crate::device::Device;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::team::Team;
use crate::tensor::Tensor;

/// What a PE needs in order to leave its job. Dropping it does so.
#[derive(Debug)]
struct Membership {
    /// The job itself, until the PE has left.
    job: Mutex<Option<farput::Job>>,
    device: OnceLock<Py<Device>>,
    process: u32,
}

impl Membership {
    /// Completes what kernels have left in flight, and gives the job to `end`, unless the PE has left.
    fn end(&self, end: impl FnOnce(farput::Job) -> farput::Result<()>) -> farput::Result<()> {
        let Some(job) = locked(&self.job).take() else { return Ok(()) };
        // A forked child has none of the device's threads.
        if let Some(device) = self.device.get().filter(|_| self.process == std::process::id()) {
            device.get().rings().quiet()?;
        }
        end(job)
    }

    fn fail(&self) {
        let job = locked(&self.job).take();
        job.inspect(farput::Job::fail);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // There is no caller to tell of an error. The peers hear that this PE has left early.
        let _ = self.end(|_| Ok(()));
    }
}

/// The jobs of this process, so that it can leave them as it exits.
static JOBS: Mutex<Vec<Weak<Membership>>> = Mutex::new(Vec::new());

/// One PE's part in a job. `farput.start` and `farput.spawn` make it. Threads may share it.
///
/// End it with `finish`. As a context manager it finishes at the end of the block, or fails if
/// that raised.
///
/// A *symmetric* argument is an `Array` of this job, or any library's contiguous view of one. A
/// *local* argument is any contiguous array on the host or on this PE's GPU.
///
/// With `stream=`, a call is queued on that CUDA or HIP stream and returns at once. That needs an
/// earlier call of `device`, and local arguments that are symmetric or on the GPU.
#[pyclass(frozen, weakref, module = "farput")]
#[derive(Debug)]
pub struct Job {
    // The PE leaves before the lent arrays are given back.
    membership: Detached<Arc<Membership>>,
    /// The local sides of puts and gets that no quiet has completed yet.
    pub(crate) lent: Mutex<Vec<Tensor>>,
    pub(crate) world: Team,
    gpu: OnceLock<Arc<Gpu>>,
    host: Detached<Owned<Host<'static>, farput::Job>>,
}

impl Job {
    /// The Python object for a job that has just started.
    pub fn new(job: farput::Job) -> Result<Self> {
        let host = job.own::<Host>(|job| Ok(Host::new(job, job.context())))?;
        let world = Team::new(host.owner(), job.context().team_world())?;
        let membership = Arc::new(Membership {
            job: Mutex::new(Some(job)),
            device: OnceLock::new(),
            process: std::process::id(),
        });
        let mut jobs = locked(&JOBS);
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&membership));
        Ok(Self {
            membership: Detached::new(membership),
            lent: Mutex::default(),
            world,
            gpu: OnceLock::new(),
            host: Detached::new(host),
        })
    }

    /// A hold on the job, for owned handles. Its calls fail once the Python object has left the job.
    pub fn hold(&self) -> &Arc<farput::Job> {
        self.host.owner()
    }

    pub(crate) fn host(&self) -> &Host<'_> {
        self.host.get()
    }

    pub(crate) fn context(&self) -> Context<'_> {
        self.host().context()
    }

    /// This PE's GPU, which the first call opens.
    pub(crate) fn open_gpu(&self, py: Python<'_>) -> Result<&Arc<Gpu>> {
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu);
        }
        let gpu = blocking(py, || Gpu::of(self.hold()))?;
        Ok(self.gpu.get_or_init(|| Arc::new(gpu)))
    }

    /// Its context for kernels, once that is open.
    pub(crate) fn opened_device(&self) -> &OnceLock<Py<Device>> {
        &self.membership.device
    }
}

#[pymethods]
impl Job {
    /// This PE's number, from 0.
    #[getter]
    pub fn pe(&self) -> usize {
        self.context().pe()
    }

    /// How many PEs the job has.
    #[getter]
    pub fn size(&self) -> usize {
        self.context().size()
    }

    /// This PE's number among those on its machine.
    #[getter]
    fn local_rank(&self) -> usize {
        self.hold().local_rank()
    }

    /// The name of what carries data between the PEs, such as "ipc" or "tcp".
    #[getter]
    fn backend(&self) -> Option<&'static str> {
        self.hold().backend().map(farput::Backend::name)
    }

    /// The number of this PE's GPU, for `torch.cuda.set_device` or `cupy.cuda.Device`. It is None
    /// with `platform="cpu"`.
    #[getter]
    pub fn gpu(&self, py: Python<'_>) -> Result<Option<usize>> {
        Ok(self.open_gpu(py)?.ordinal())
    }

    /// Why the job uses TCP though this machine has an active RDMA port, if it does.
    #[getter]
    fn _network_warning(&self) -> Option<&str> {
        self.hold().network_warning()
    }

    /// The team of all PEs, on which collectives run by default.
    #[getter(world)]
    fn world_team(&self) -> Team {
        self.world.clone()
    }

    /// The team of the PEs whose heaps this process has mapped.
    #[getter]
    fn shared(&self) -> Result<Team> {
        Ok(Team::new(self.hold(), self.context().team_shared())?)
    }

    /// This PE's context for kernels, which calls with `stream=` also need.
    ///
    /// All PEs make the first call together, before any launches a kernel that waits. It compiles
    /// the kernels of those calls, which takes some seconds until they are cached.
    fn device(&self, py: Python<'_>) -> Result<Py<Device>> {
        if let Some(device) = self.opened_device().get() {
            return Ok(device.clone_ref(py));
        }
        let gpu = self.together(py, &self.world, || self.open_gpu(py))?;
        let device = blocking(py, || {
            let opened = Device::open(self.hold(), gpu);
            // Opening may wait for running kernels, so no PE goes on to launch one until all are done.
            farput::gpu::fail_together(&mut self.context().bootstrap(self.world.get()), opened)
        })?;
        let device = Py::new(py, device)?;
        Ok(self.opened_device().get_or_init(|| device).clone_ref(py))
    }

    /// The PEs that are known to have failed, in rising order.
    #[getter]
    fn failed_pes(&self) -> Vec<usize> {
        self.context().failed_pes().collect()
    }

    /// Says that this PE expects nothing more from `pe`, which has failed or left. Until then,
    /// every wait on a variable raises.
    fn acknowledge_failure(&self, pe: i64) -> Result<()> {
        Ok(self.context().acknowledge_failure(number_below("pe", pe, self.size())?)?)
    }

    /// Starts a new job of the survivors, who all call this.
    ///
    /// It leaves out the PEs in `left_out`, or by default those known to have failed or left. It
    /// returns the new job, whose heap is empty, and for each old PE its new number or None. This
    /// job stays open, so that its arrays can be copied.
    #[pyo3(signature = (left_out = None))]
    fn shrink(
        &self,
        py: Python<'_>,
        left_out: Option<Vec<usize>>,
    ) -> Result<(Self, Vec<Option<usize>>)> {
        let shrunk = blocking(py, || self.hold().shrink(left_out.as_deref()))?;
        Ok((Self::new(shrunk.job)?, shrunk.new_ranks))
    }

    /// Completes this PE's operations, and leaves once every other PE is finishing too. It raises
    /// if a peer has failed or a kernel has had an error, and leaves even so. A second call does
    /// nothing.
    pub fn finish(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.membership.end(farput::Job::finish))
    }

    /// Completes this PE's operations, and leaves without waiting for the others. Its work counts
    /// as done, so this ends none of their waits on variables.
    fn leave(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || {
            self.membership.end(|job| {
                job.leave();
                Ok(())
            })
        })
    }

    /// Leaves as a failed PE, so that the others' waits on it raise. So do this PE's own threads'.
    pub fn fail(&self, py: Python<'_>) {
        py.detach(|| {
            // Another thread may have taken the job, and be waiting to finish it.
            self.hold().fail();
            self.membership.fail();
        });
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, raised, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: &Bound<'_, PyAny>,
        raised: Option<&Bound<'_, PyAny>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Result<()> {
        if raised.map_or(Ok(true), is_plain_exit)? {
            return self.finish(py);
        }
        self.fail(py);
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("<farput.Job: PE {} of {}>", self.pe(), self.size())
    }
}

/// Whether `raised` comes from `sys.exit()` or `sys.exit(0)`.
fn is_plain_exit(raised: &Bound<'_, PyAny>) -> PyResult<bool> {
    let is_exit = raised.is_instance_of::<pyo3::exceptions::PySystemExit>();
    Ok(is_exit && !raised.getattr("code")?.is_truthy()?)
}

/// Leaves every job that the program has left open. Python does not promise to drop them, and
/// their puts would be lost.
#[pyfunction]
pub(crate) fn leave_all(py: Python<'_>, has_failed: bool) {
    py.detach(|| {
        let jobs = std::mem::take(&mut *locked(&JOBS));
        for membership in jobs.iter().filter_map(Weak::upgrade) {
            if has_failed {
                membership.fail();
            }
            let _ = membership.end(|_| Ok(()));
        }
    });
}
