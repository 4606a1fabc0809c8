//! A process group's job and communicators, and its messages.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use farput::gpu::Platform;
use farput::{Communicator, CommunicatorOptions, HostCommunicator, Owned, OwnedTeam};
use pyo3::prelude::*;

use super::block::Block;
use crate::blocking::blocking;
use crate::error::{Result, wrong_value};
use crate::job::Job;
use crate::tensor::Tensor;

/// How long a rank that leaves waits for the others' kernels to be done with its workspace.
const PARTING: Duration = Duration::from_secs(10);

/// Each process group is a job of its own, so it can have any ranks, and only they take part.
#[pyclass(frozen, module = "farput._torch")]
#[derive(Debug)]
pub struct Group {
    job: Py<Job>,
    pub(super) on_host: HostCommunicator,
    /// It is made at the first collective on a GPU, whose number is kept with it.
    on_gpu: RwLock<Option<(usize, Owned<Communicator<'static>, OwnedTeam>)>>,
}

fn everyone(job: &farput::Job) -> farput::Result<OwnedTeam> {
    job.own_team(job.context().team_world())
}

/// The GPU with this number, of the vendor that the package was built for.
fn open_gpu(number: usize) -> farput::Result<Arc<dyn Platform>> {
    #[cfg(feature = "hip")]
    return Ok(farput::gpu::hip::Hip::new(number)?);
    #[cfg(all(feature = "cuda", not(feature = "hip")))]
    return Ok(farput::gpu::cuda::Cuda::new(number)?);
    #[cfg(not(any(feature = "cuda", feature = "hip")))]
    {
        let (_, remedy) = (number, "build with the feature \"cuda\" or \"hip\"");
        Err(farput::Error::Unsupported { what: "a GPU in this build", remedy })
    }
}

impl Group {
    /// Lends the communicator, which must be on the GPU with this number.
    pub(super) fn on_gpu(
        &self,
        gpu: usize,
        with: impl FnOnce(&Communicator<'_>) -> farput::Result<()>,
    ) -> farput::Result<()> {
        match &*self.on_gpu.read().unwrap_or_else(PoisonError::into_inner) {
            Some((number, communicator)) if *number == gpu => with(communicator.get()),
            Some(_) => Err(farput::Error::Invalid {
                rule: "a rank must use one GPU in a process group: make a group for each GPU",
            }),
            None => Err(farput::Error::Left),
        }
    }
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, job: Py<Job>) -> Result<Self> {
        let on_host = blocking(py, || HostCommunicator::new(everyone(job.get().hold())?))?;
        Ok(Self { job, on_host, on_gpu: RwLock::new(None) })
    }

    #[getter]
    fn rank(&self) -> usize {
        self.on_host.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.on_host.size()
    }

    fn connect(&self, py: Python<'_>, gpu: usize) -> Result<()> {
        blocking(py, || {
            let team = Arc::new(everyone(self.job.get().hold())?);
            let loaded = open_gpu(gpu).and_then(|gpu| Ok((Communicator::kernels_for(&gpu)?, gpu)));
            let communicator = Owned::new(team, |team| {
                team.owner().communicator_on(team.get(), &CommunicatorOptions::default(), loaded)
            })?;
            *self.on_gpu.write().unwrap_or_else(PoisonError::into_inner) =
                Some((gpu, communicator));
            Ok::<_, farput::Error>(())
        })
    }

    fn check(&self, gpu: usize) -> Result<()> {
        Ok(self.on_gpu(gpu, |communicator| communicator.check())?)
    }

    fn first_failure(&self) -> Option<usize> {
        match self.job.get().hold().context().world().check_acknowledged() {
            Err(farput::Error::PeerFailed { pe }) => Some(pe),
            _ => None,
        }
    }

    fn send(&self, tensor: Bound<'_, PyAny>, rank: usize, tag: i64) -> Result<Request> {
        let (py, memory) = (tensor.py(), Memory::of(Tensor::input("tensor", &tensor)?, tensor)?);
        blocking(py, || self.on_host.send(memory, rank, tag as u64)).map(Request)
    }

    fn receive(&self, tensor: Bound<'_, PyAny>, rank: Option<usize>, tag: i64) -> Result<Request> {
        let (py, memory) = (tensor.py(), Memory::of(Tensor::output("tensor", &tensor)?, tensor)?);
        blocking(py, || self.on_host.receive(memory, rank, tag as u64)).map(Request)
    }

    fn disconnect(&self, py: Python<'_>) {
        py.detach(|| {
            let on_gpu = self.on_gpu.write().unwrap_or_else(PoisonError::into_inner).take();
            // Until the others have come, their kernels may still read this rank's workspace.
            let pe = self.job.get().hold().context().within(PARTING);
            if on_gpu.is_some() && pe.check_active(pe.pe()).and_then(|()| pe.sync_all()).is_err() {
                std::mem::forget(on_gpu);
            }
        });
    }
}

/// The bytes of a contiguous tensor on the host. Any thread may drop it, with or without the GIL.
#[derive(Debug)]
struct Memory {
    block: Block,
    _tensor: Py<PyAny>,
}

impl Memory {
    fn of(borrowed: Tensor, tensor: Bound<'_, PyAny>) -> Result<Self> {
        if !borrowed.device.is_host() {
            return Err(wrong_value(borrowed.name, "must be on the host"));
        }
        Ok(Self { block: Block::of(&borrowed), _tensor: tensor.unbind() })
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the tensor is alive, and PyTorch forbids changing it until its request has ended.
        unsafe { self.block.bytes() }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the tensor is alive, and PyTorch forbids using it until its request has ended.
        unsafe { self.block.bytes_mut() }
    }
}

#[pyclass(frozen, module = "farput._torch")]
#[derive(Debug)]
pub struct Request(farput::Request<Memory>);

#[pymethods]
impl Request {
    fn has_ended(&self) -> bool {
        self.0.outcome().is_some()
    }

    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> Result<usize> {
        blocking(py, || self.0.wait(timeout))
    }
}
