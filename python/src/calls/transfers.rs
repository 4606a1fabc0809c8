//! Puts, gets and signals, and completing them.

use farput::SignalOp;
use farput::untyped::{Returns, Signal};
use pyo3::prelude::*;

use super::{Call, check_match};
use crate::arguments::{signal_op, to_bits};
use crate::blocking::{blocking, locked};
use crate::dtype::Dtype;
use crate::error::{Result, wrong_type};
use crate::job::Job;
use crate::tensor::Tensor;

/// A copy of up to this many bytes to a mapped peer keeps the GIL. It takes a few microseconds.
const BRIEF: usize = 64 << 10;

/// A signal's variable, what is done to it, and the value.
struct Update(Tensor, SignalOp, u64);

impl Call<'_, '_> {
    #[inline(always)]
    fn update(
        &self,
        signal: &Bound<'_, PyAny>,
        op: &str,
        value: &Bound<'_, PyAny>,
    ) -> Result<Update> {
        let signal = self.element("signal", signal)?;
        if !matches!(signal.dtype, Dtype { code: Dtype::INT | Dtype::UINT, bits: 64, .. }) {
            return Err(wrong_type(
                "signal",
                format!("must be uint64 or int64, not {}", signal.dtype),
            ));
        }
        let value = to_bits("value", value, signal.dtype)?;
        Ok(Update(signal, signal_op(op)?, value))
    }

    fn put(
        &self,
        [to, source]: [&Bound<'_, PyAny>; 2],
        update: Option<Update>,
        pe: i64,
        wait: bool,
    ) -> Result<()> {
        let (host, pe) = (self.job.host(), self.job.peer(pe)?);
        let (to, source) = (self.input("to", to)?, self.input("source", source)?);
        check_match(&to, &source, 1)?;
        let remote = self.symmetric(&to)?;
        let signal = match &update {
            Some(Update(signal, op, value)) => {
                Some(Signal { variable: self.symmetric(signal)?, op: *op, value: *value })
            }
            None => None,
        };
        if let Some(stream) = self.stream {
            let source = self.for_kernels(&source)?;
            return self.queue(stream, |on| match signal {
                Some(Signal { variable, op, value }) => {
                    on.put_signal(remote, source, variable.cast()?.at(0), op, value, pe)
                }
                None => on.put(remote, source, pe),
            });
        }
        let copy = (to.address, source.pointer().as_ptr().cast_const(), to.bytes());
        let flag = update.as_ref().map(|Update(signal, op, value)| (signal.address, *op, *value));
        // SAFETY: both arrays are borrowed, and have that many bytes.
        if to.bytes() <= BRIEF && unsafe { host.put_at_once(copy, flag, pe) }.is_some() {
            return Ok(());
        }
        // SAFETY: the same, and `transfer` keeps the source for as long as `returns` says.
        self.transfer(source, wait, |source, returns| unsafe {
            host.put(remote, source.pointer(), signal, pe, returns)
        })
    }

    /// Runs a put or a get. Unless it waits, its `local` side is kept until a quiet has succeeded.
    fn transfer(
        &self,
        local: Tensor,
        wait: bool,
        call: impl FnOnce(&Tensor, Returns) -> farput::Result<()> + Send,
    ) -> Result<()> {
        let returns = if wait { Returns::WhenDone } else { Returns::WhenStarted };
        let outcome = blocking(self.py, || call(&local, returns));
        if !wait {
            locked(&self.job.lent).push(local);
        }
        outcome
    }
}

#[pymethods]
impl Job {
    /// Copies the local array `source` to the symmetric array `to` on `pe`. The two have the same
    /// type and shape.
    ///
    /// The data has arrived after the next `quiet` or `barrier`. The call returns once `source` may
    /// be changed. With `wait=False` it may return sooner, and `source` is in use until that quiet.
    #[pyo3(signature = (to, source, pe, *, wait = true, stream = None))]
    fn put(
        &self,
        to: &Bound<'_, PyAny>,
        source: &Bound<'_, PyAny>,
        pe: i64,
        wait: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        self.call(to.py(), stream)?.put([to, source], None, pe, wait)
    }

    /// A `put`, and then a `signal` to the same PE. Whoever sees the signal sees the data.
    #[pyo3(signature = (to, source, signal, value, pe, *, op = "set", wait = true, stream = None))]
    #[expect(clippy::too_many_arguments, reason = "the last three are keywords")]
    fn put_signal(
        &self,
        to: &Bound<'_, PyAny>,
        source: &Bound<'_, PyAny>,
        signal: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        pe: i64,
        op: &str,
        wait: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let call = self.call(to.py(), stream)?;
        call.put([to, source], Some(call.update(signal, op, value)?), pe, wait)
    }

    /// Sets `signal` on `pe` to `value`, or with `op="add"` adds that to it, after this PE's earlier
    /// puts to `pe`. `signal` is one symmetric element of uint64 or int64.
    #[pyo3(signature = (signal, value, pe, *, op = "set", stream = None))]
    fn signal(
        &self,
        signal: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
        pe: i64,
        op: &str,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let (call, pe) = (self.call(signal.py(), stream)?, self.peer(pe)?);
        let Update(signal, op, value) = call.update(signal, op, value)?;
        let variable = call.symmetric(&signal)?.cast::<u64>()?;
        let nothing = (signal.address, signal.pointer().as_ptr().cast_const(), 0);
        // SAFETY: the signal is borrowed, and no bytes are copied.
        let at_once =
            || unsafe { self.host().put_at_once(nothing, Some((signal.address, op, value)), pe) };
        match call.stream {
            Some(stream) => call.queue(stream, |on| on.signal(variable.at(0), op, value, pe)),
            None if self.context().try_fence() && at_once().is_some() => Ok(()),
            None => blocking(call.py, || {
                self.context().fence()?;
                self.context().put_signal(variable.slice(..0)?, &[], variable.at(0), op, value, pe)
            }),
        }
    }

    /// Fills the local array `into` from the symmetric array `source` on `pe`. The two have the same
    /// type and shape.
    ///
    /// With `wait=False` it may return at once, and `into` is filled by the next `quiet` or `barrier`.
    #[pyo3(signature = (into, source, pe, *, wait = true, stream = None))]
    fn get(
        &self,
        into: &Bound<'_, PyAny>,
        source: &Bound<'_, PyAny>,
        pe: i64,
        wait: bool,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        let (call, host, pe) = (self.call(into.py(), stream)?, self.host(), self.peer(pe)?);
        let (into, source) = (call.output("into", into)?, call.input("source", source)?);
        check_match(&source, &into, 1)?;
        let remote = call.symmetric(&source)?;
        if let Some(stream) = call.stream {
            let into = call.for_kernels(&into)?;
            return call.queue(stream, |on| on.get(into, remote, pe));
        }
        let copy = (into.pointer().as_ptr(), source.address, into.bytes());
        // SAFETY: both arrays are borrowed, and have that many bytes.
        if into.bytes() <= BRIEF && unsafe { host.get_at_once(copy, pe) }.is_some() {
            return Ok(());
        }
        // SAFETY: the same, and `transfer` keeps the destination for as long as `returns` says.
        call.transfer(into, wait, |into, returns| unsafe {
            host.get(into.pointer(), remote, pe, returns)
        })
    }

    /// Delivers this PE's earlier puts and atomics to each PE before its later ones to that PE.
    fn fence(&self, py: Python<'_>) -> Result<()> {
        let context = self.context();
        if context.try_fence() { Ok(()) } else { blocking(py, || context.fence()) }
    }

    /// Waits until the puts, gets and atomics that this PE's host has started are complete. On a
    /// stream, it completes what the stream's earlier kernels have left in flight.
    #[pyo3(signature = (*, stream = None))]
    fn quiet(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        let call = self.call(py, stream)?;
        match call.stream {
            Some(stream) => call.queue(stream, |on| on.quiet()),
            None if locked(&self.lent).is_empty() && self.context().try_quiet() => Ok(()),
            None => self.complete(py, || self.context().quiet()),
        }
    }
}
