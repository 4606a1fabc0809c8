//! All that exists once the PEs have their GPUs, and the checks of addresses that calls share.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use farput::gpu::cuda::Cuda;
use farput::gpu::{Buffer, DeviceStop, Platform};
use farput::nvshmem::format::attach::Module;
use farput::nvshmem::{Options, Runtime};
use farput::untyped::Host;
use farput::{Context, Device, Error, Job, Owned, OwnedArray, Result, Slice, StreamKernels};

use super::environment;
use super::split::{self, TeamState};
use crate::shared_job::SharedJob;
use crate::shmem::call::Call;
use crate::shmem::ending;

/// Host memory that the GPU reaches until this is dropped.
pub(super) struct Registration(pub Arc<dyn Platform>, pub NonNull<u8>);

// SAFETY: the address is only given to the platform, which any thread may call.
unsafe impl Send for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the program has unregistered the buffer or finalised, so no kernel uses it.
        unsafe { self.0.unregister(self.1) }
    }
}

/// What operations on streams need.
pub(super) struct Streams {
    pub kernels: StreamKernels,
    /// Every 16-bit number. A put from here stores a scalar that is too narrow for an atomic.
    pub numbers: Buffer<u16>,
    pub device: Owned<Device<'static>, Job>,
}

impl Streams {
    pub fn open(job: &SharedJob) -> Result<Self> {
        let device = job.own::<Device>(|job| job.device())?;
        let numbers = Buffer::from_slice(&job.gpu()?, &Vec::from_iter(0..=u16::MAX))?;
        Ok(Self { kernels: device.get().stream_kernels()?, numbers, device })
    }

    pub fn check(&self) -> Result<()> {
        self.device.get().check()
    }
}

pub(super) struct Library {
    pub streams: OnceLock<Result<Streams>>,
    /// By handle.
    pub teams: Mutex<BTreeMap<c_int, Arc<TeamState>>>,
    /// The live objects and the registered buffers, by address.
    pub objects: Mutex<BTreeMap<usize, OwnedArray<u8>>>,
    pub buffers: Mutex<BTreeMap<usize, Option<Registration>>>,
    runtime: Owned<Runtime<'static>, Job>,
    /// It is `None` if the CPU stands in for the GPU.
    pub cuda: Option<Arc<Cuda>>,
    pub job: SharedJob,
}

impl Library {
    /// All PEs call it together. `first` is the first module that will be attached, if there is one.
    pub fn open(
        call: Call,
        job: SharedJob,
        cuda: Option<Arc<Cuda>>,
        first: Option<&Module>,
    ) -> Result<Self> {
        if job.heap_kind() == farput::HeapKind::Host && !job.gpu()?.keeps_host_addresses() {
            let what =
                "NVSHMEM's host heap, on a GPU that has addresses of its own for host memory,";
            return Err(Error::Unsupported {
                what,
                remedy: "use a GPU and driver that share them",
            });
        }
        let mut options = Options::following_settings(&job);
        options.teams = environment::teams(call);
        let runtime = job.own::<Runtime>(|job| Runtime::new(job, options, first))?;
        let teams = Mutex::new(split::predefined(&job, runtime.get())?);
        let (streams, objects, buffers) = Default::default();
        Ok(Self { streams, teams, objects, buffers, runtime, cuda, job })
    }

    pub fn context(&self) -> Context<'_> {
        self.job.context()
    }

    pub fn host(&self) -> Host<'_> {
        Host::new(&self.job, self.context())
    }

    pub fn runtime(&self) -> &Runtime<'_> {
        self.runtime.get()
    }

    /// Why this PE's kernels or operations on streams have failed, if they have.
    pub fn check(&self) -> Result<()> {
        let streams = self.streams.get().and_then(|streams| streams.as_ref().ok());
        of_kernels(self.runtime().check().and_then(|()| streams.map_or(Ok(()), Streams::check)))
    }

    /// Completes what kernels that have ended have sent.
    pub fn quiet_kernels(&self) -> Result<()> {
        // If the proxy has stopped, the check knows better why.
        self.runtime().quiet().or_else(|error| self.check().and(Err(error)))
    }

    /// Completes that, and what the host has sent.
    pub fn quiet(&self) -> Result<()> {
        self.quiet_kernels()?;
        self.context().quiet()?;
        self.check()
    }

    /// The `bytes` symmetric bytes of the argument called `name`.
    pub fn symmetric(
        &self,
        call: Call,
        name: &str,
        address: *const c_void,
        bytes: usize,
    ) -> Slice<'_, u8> {
        // SAFETY: NVSHMEM asks the program to name objects, and not to free them during a call.
        unsafe { self.host().bytes_at(address.addr(), bytes) }.unwrap_or_else(|| {
            call.fail(format_args!(
                "{name} ({bytes} bytes at {address:p}) is not symmetric: use memory from nvshmem_malloc"
            ))
        })
    }

    pub fn pe(&self, call: Call, pe: c_int) -> usize {
        call.pe(&self.context().team_world(), pe)
    }
}

/// Carries out a kernel's `nvshmem_global_exit`. Of any other stop it keeps only the cause, since the
/// advice to open another module or device is not for NVSHMEM's programs.
fn of_kernels(outcome: Result<()>) -> Result<()> {
    outcome.map_err(|error| match error {
        Error::GlobalExit { status } => ending::exit_at_once(status),
        _ => error.details::<DeviceStop>().map_or(error, |stop| stop.cause),
    })
}
