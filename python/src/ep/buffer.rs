//! The class `Buffer`, and the calls that both modes share.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use farput::{Owned, OwnedTeam};
use farput_ep::{Address, Options, Sizes};
use pyo3::prelude::*;

use super::tensors::{Kind, Object, Tensors};
use crate::blocking::{Detached, blocking};
use crate::error::{Result, wrong_value};
use crate::job::Job;

/// One rank's buffer, over all PEs of a job. Its memory lasts as long as this object.
#[pyclass(frozen, module = "farput._ep")]
pub struct Buffer {
    pub inner: Detached<Owned<farput_ep::Buffer<'static>, OwnedTeam>>,
    pub tensors: Tensors,
    /// Dropping it leaves the job, so it follows the buffer.
    #[pyo3(get)]
    job: Py<Job>,
}

impl Buffer {
    pub fn ranks(&self) -> usize {
        self.inner.get().size()
    }

    /// Makes a call without the GIL, since on the CPU it lasts until the peers have made theirs.
    pub fn launch<T: Send>(
        &self,
        py: Python<'_>,
        stream: usize,
        call: impl FnOnce(&farput_ep::Buffer<'_>, *mut c_void) -> farput::Result<T> + Send,
    ) -> Result<T> {
        blocking(py, || call(self.inner.get(), std::ptr::with_exposed_provenance_mut(stream)))
    }
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(
        job: Bound<'_, Job>,
        device: &Object<'_>,
        sizes: (usize, usize),
        low_latency: bool,
        shrink: bool,
        timeout: Option<f64>,
        multiprocessors: Option<usize>,
    ) -> Result<Self> {
        let (tensors, hold) = (Tensors::on(device)?, job.get().hold());
        let (ranks, (normal_bytes, low_latency_bytes)) = (hold.context().size(), sizes);
        let sizes = Sizes::within(low_latency_bytes, ranks, low_latency);
        let mut options = Options::new(sizes.max(Sizes::within(normal_bytes, ranks, false)));
        (options.shrink, options.multiprocessors) = (shrink, multiprocessors);
        let timeout = timeout.map(Duration::try_from_secs_f64).transpose();
        options.timeout =
            timeout.map_err(|_| wrong_value("timeout", "must be a number of seconds"))?;
        let inner = blocking(job.py(), || {
            let world = Arc::new(hold.own_team(hold.context().team_world())?);
            Owned::new(world, |team| farput_ep::Buffer::new(team.owner(), team.get(), &options))
        })?;
        Ok(Self { inner: Detached::new(inner), tensors, job: job.unbind() })
    }

    fn check(&self) -> Result<()> {
        Ok(self.inner.get().check()?)
    }

    /// Completes the sends that kernels which have ended left to the proxy.
    fn quiet(&self, py: Python<'_>) -> Result<()> {
        blocking(py, || self.inner.get().quiet())
    }

    /// The raw buffer's address and length.
    pub fn raw(&self) -> (Address, usize) {
        self.inner.get().raw()
    }

    pub fn route_words(&self) -> usize {
        self.inner.get().route_words()
    }

    fn barrier(&self, py: Python<'_>, stream: usize) -> Result<()> {
        // SAFETY: the stream is this GPU's.
        self.launch(py, stream, |buffer, stream| unsafe { buffer.barrier(stream) })
    }

    fn set_mask(&self, py: Python<'_>, stream: usize, rank: usize, mask: bool) -> Result<()> {
        // SAFETY: the stream is this GPU's.
        self.launch(py, stream, |buffer, stream| unsafe { buffer.set_mask(rank, mask, stream) })
    }

    fn query_masks(&self, stream: usize, status: &Object<'_>) -> Result<()> {
        let masks = self.tensors.given("mask_status", status, Kind::I32, [self.ranks()])?.address;
        // SAFETY: the stream is this GPU's, and the tensor has been checked.
        self.launch(status.py(), stream, |buffer, stream| unsafe {
            buffer.query_masks(masks, stream)
        })
    }

    fn clear_masks(&self, py: Python<'_>, stream: usize) -> Result<()> {
        // SAFETY: the stream is this GPU's.
        self.launch(py, stream, |buffer, stream| unsafe { buffer.clear_masks(stream) })
    }
}
