//! A job's operations. Each checks its arguments, and then runs on the host or on a stream.

mod atomics;
mod collectives;
mod memory;
mod reports;
mod transfers;

use std::cell::Cell;

use farput::{GpuArray, OnStream, Slice};
use pyo3::prelude::*;

use crate::arguments::{self, number_below, show_shape};
use crate::array::Array;
use crate::blocking::{blocking, locked};
use crate::error::{Result, wrong_value};
use crate::job::Job;
use crate::team::Team;
use crate::tensor::Tensor;

/// Refuses `other` unless it has the type of `first`, and `times` as many elements. For the same
/// number, it also needs the same shape, unless one of the two is flat.
fn check_match(first: &Tensor, other: &Tensor, times: usize) -> Result<()> {
    other.check_type(first.dtype)?;
    let (ours, theirs) = (first.shape(), other.shape());
    let is_alike = times > 1 || ours.len() < 2 || theirs.len() < 2 || ours == theirs;
    if is_alike && Some(other.len) == first.len.checked_mul(times) {
        return Ok(());
    }
    let [ours, theirs] = [ours, theirs].map(show_shape);
    let need = if times == 1 { "match".into() } else { format!("be {times} times as large as") };
    Err(wrong_value(
        other.name,
        format!("has shape {theirs}, but must {need} '{}': {ours}", first.name),
    ))
}

/// One call, while its arguments are checked.
struct Call<'a, 'py> {
    job: &'a Job,
    py: Python<'py>,
    /// The stream that the program has named, if any.
    stream: Option<usize>,
}

impl Job {
    fn call<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> Result<Call<'_, 'py>> {
        Ok(Call { job: self, py, stream: stream.map(arguments::stream).transpose()? })
    }

    fn peer(&self, pe: i64) -> Result<usize> {
        number_below("pe", pe, self.size())
    }

    /// Checks a collective's arguments. If they are wrong, the others' calls fail too, and do not wait.
    pub(crate) fn together<T>(
        &self,
        py: Python<'_>,
        team: &Team,
        check: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        check().or_else(|error| {
            blocking(py, || self.host().fail_together(team.get(), Err::<(), _>(error)))?;
            unreachable!("it passes the error on")
        })
    }

    /// Runs a call that includes a quiet, and then gives back the arrays that this has set free.
    pub(crate) fn complete(
        &self,
        py: Python<'_>,
        quiet: impl FnOnce() -> farput::Result<()> + Send,
    ) -> Result<()> {
        let lent = std::mem::take(&mut *locked(&self.lent));
        blocking(py, quiet).inspect_err(|_| locked(&self.lent).extend(lent))
    }
}

impl<'a> Call<'a, '_> {
    /// Borrows a contiguous array. It is inlined, since copying the result costs as much as making it.
    #[inline(always)]
    fn input(&self, name: &'static str, array: &Bound<'_, PyAny>) -> Result<Tensor> {
        match array.cast_exact::<Array>() {
            Ok(own) if !own.get().device().is_gpu() => Tensor::of_array(name, own),
            _ => self.any_input(name, array),
        }
    }

    /// If the array is another library's and on the GPU, the call comes after what that library has
    /// queued on its current stream.
    fn any_input(&self, name: &'static str, array: &Bound<'_, PyAny>) -> Result<Tensor> {
        let awaited = Cell::new(None);
        let stream = || match self.stream {
            Some(stream) => Ok(Some(stream)),
            None => {
                awaited.set(
                    self.job.open_gpu(self.py)?.own_stream().map_err(crate::error::Error::from)?,
                );
                Ok(awaited.get())
            }
        };
        let tensor = Tensor::borrow(name, array, stream)?.contiguous()?;
        if tensor.device.is_gpu() {
            let gpu = self.job.open_gpu(self.py)?;
            if gpu.ordinal() != Some(tensor.device.id as usize) {
                let problem = format!("is on GPU {}, which is not this PE's", tensor.device.id);
                return Err(wrong_value(name, problem));
            }
            if let Some(stream) = awaited.get() {
                // SAFETY: it is the GPU's own stream.
                blocking(self.py, || unsafe { gpu.synchronize(stream) })?;
            }
        }
        Ok(tensor)
    }

    #[inline(always)]
    fn output(&self, name: &'static str, array: &Bound<'_, PyAny>) -> Result<Tensor> {
        self.input(name, array)?.writable()
    }

    fn symmetric<'t>(&self, tensor: &'t Tensor) -> Result<Slice<'t, u8>>
    where
        'a: 't,
    {
        tensor.symmetric(self.job.host())
    }

    /// The local side of a call on a stream.
    fn for_kernels<'t>(&self, tensor: &'t Tensor) -> Result<GpuArray<'t, u8>>
    where
        'a: 't,
    {
        match self.job.host().heap_at(tensor.address) {
            Some(_) => self.symmetric(tensor).map(Into::into),
            None => tensor.on_gpu(self.job.open_gpu(self.py)?.device.id as usize),
        }
    }

    /// The job's context, with a deadline of `timeout` seconds if that is given.
    fn within(&self, timeout: Option<f64>) -> Result<farput::Context<'a>> {
        match (timeout, self.stream) {
            (None, _) => Ok(self.job.context()),
            (Some(seconds), None) => Ok(self.job.context().within(arguments::deadline(seconds)?)),
            _ => Err(wrong_value("timeout", "is for the host: a stream has the job's timeout")),
        }
    }

    /// Queues a call on the stream. A launch may wait for another PE's, so it releases the GIL.
    fn queue(
        &self,
        stream: usize,
        call: impl FnOnce(&OnStream<'_>) -> farput::Result<()> + Send,
    ) -> Result<()> {
        let unopened = || wrong_value("stream", "needs a call of job.device() first, on every PE");
        let device = self.job.opened_device().get().ok_or_else(unopened)?.get();
        blocking(self.py, || Result::<()>::Ok(call(&device.on_stream(stream)?)?))
    }
}
