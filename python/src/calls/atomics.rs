//! Atomics, and waits on a variable.

use farput::untyped::{self, Atomic, AtomicOp, DataType, Host, Width};
use pyo3::prelude::*;

use super::{Call, check_match};
use crate::arguments::{comparison, from_bits, one_of, show_shape, to_bits};
use crate::blocking::blocking;
use crate::dtype::Dtype;
use crate::error::{Result, wrong_type, wrong_value};
use crate::job::Job;
use crate::tensor::Tensor;

type Any<'py> = Bound<'py, PyAny>;

/// The atomic that `op` names on a word of this type.
fn operation(op: &str, dtype: Dtype) -> Result<AtomicOp> {
    use AtomicOp::*;
    let (min, max) = match dtype.code {
        Dtype::FLOAT => {
            let ops = [("add", FloatAdd), ("set", Swap), ("min", FloatMin), ("max", FloatMax)];
            return one_of("op", op, &ops);
        }
        Dtype::INT => (("min", SignedMin), ("max", SignedMax)),
        _ => (("min", UnsignedMin), ("max", UnsignedMax)),
    };
    one_of(
        "op",
        op,
        &[("add", Add), ("set", Swap), ("and", And), ("or", Or), ("xor", Xor), min, max],
    )
}

/// The type of a variable that can be waited on.
fn scalar_type(variable: &Tensor) -> Result<DataType> {
    let number = variable.dtype.number().filter(|it| !matches!(it, DataType::F16 | DataType::Bf16));
    let problem = || format!("must be an integer, float32 or float64, not {}", variable.dtype);
    number.ok_or_else(|| wrong_type(variable.name, problem()))
}

impl<'py> Call<'_, 'py> {
    /// Borrows an array of one element.
    #[inline(always)]
    pub(super) fn element(&self, name: &'static str, array: &Any<'_>) -> Result<Tensor> {
        let element = self.input(name, array)?;
        if element.len != 1 {
            let shape = show_shape(element.shape());
            let problem = format!("must be one element, such as array[0], not of shape {shape}");
            return Err(wrong_value(name, problem));
        }
        Ok(element)
    }

    /// Borrows the word of an atomic.
    #[inline(always)]
    fn word(&self, word: &Any<'_>) -> Result<(Tensor, Width)> {
        let word = self.element("word", word)?;
        match word.dtype.number().map(DataType::size) {
            Some(4) => Ok((word, Width::Bits32)),
            Some(8) => Ok((word, Width::Bits64)),
            _ => {
                let problem =
                    format!("must be an integer or float of 4 or 8 bytes, not {}", word.dtype);
                Err(wrong_type("word", problem))
            }
        }
    }

    #[inline(always)]
    fn update_word(&self, word: &Any<'_>, op: &str, value: &Any<'_>) -> Result<(Tensor, Atomic)> {
        let (word, width) = self.word(word)?;
        let (op, operand) = (operation(op, word.dtype)?, to_bits("value", value, word.dtype)?);
        Ok((word, Atomic::new(op, width, operand)))
    }

    /// Runs an atomic whose old value is wanted: as the result, or on a stream in `out`.
    fn fetch(
        &self,
        (word, atomic): (Tensor, Atomic),
        pe: i64,
        out: Option<&Any<'_>>,
    ) -> Result<Option<Any<'py>>> {
        let (host, pe, bytes) = (self.job.host(), self.job.peer(pe)?, self.symmetric(&word)?);
        match (self.stream, out) {
            (None, None) => {
                // SAFETY: the word is borrowed.
                let old = match unsafe { host.fetch_atomic_at_once(word.address, atomic, pe) } {
                    Some(old) => old,
                    None => blocking(self.py, || host.fetch_atomic(bytes, atomic, pe))?,
                };
                Ok(Some(from_bits(self.py, old, word.dtype)))
            }
            (Some(stream), Some(out)) => {
                let out = self.output("out", out)?;
                check_match(&word, &out, 1)?;
                let old = Some(self.for_kernels(&out)?);
                self.queue(stream, |on| untyped::stream::atomic(on, old, bytes, atomic, pe))?;
                Ok(None)
            }
            _ => Err(wrong_type("out", "must be given with 'stream', and only then")),
        }
    }
}

#[pymethods]
impl Job {
    /// Combines `value` with `word` on `pe`, atomically. It is complete after the next `quiet`.
    ///
    /// `word` is one symmetric element: an integer or a float of 4 or 8 bytes. `op` is "add", "set",
    /// "min" or "max", and for integers also "and", "or" or "xor". A stream has no "min" or "max".
    #[pyo3(signature = (word, op, value, pe, *, stream = None))]
    fn atomic(
        &self,
        word: &Any<'_>,
        op: &str,
        value: &Any<'_>,
        pe: i64,
        stream: Option<&Any<'_>>,
    ) -> Result<()> {
        let (call, host, pe) = (self.call(word.py(), stream)?, self.host(), self.peer(pe)?);
        let (word, atomic) = call.update_word(word, op, value)?;
        let bytes = call.symmetric(&word)?;
        match call.stream {
            Some(stream) => {
                call.queue(stream, |on| untyped::stream::atomic(on, None, bytes, atomic, pe))
            }
            // SAFETY: the word is borrowed.
            None if unsafe { host.atomic_at_once(word.address, atomic, pe) }.is_some() => Ok(()),
            None => blocking(call.py, || host.atomic(bytes, atomic, pe)),
        }
    }

    /// An `atomic` that returns the word's old value. On a stream that goes to `out`, a local element
    /// of the word's type.
    #[pyo3(signature = (word, op, value, pe, *, out = None, stream = None))]
    fn fetch_atomic<'py>(
        &self,
        word: &Any<'py>,
        op: &str,
        value: &Any<'py>,
        pe: i64,
        out: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
    ) -> Result<Option<Any<'py>>> {
        let call = self.call(word.py(), stream)?;
        call.fetch(call.update_word(word, op, value)?, pe, out)
    }

    /// Sets `word` on `pe` to `value` if it has the bits of `expected`. It gives the old value as
    /// `fetch_atomic` does.
    #[pyo3(signature = (word, expected, value, pe, *, out = None, stream = None))]
    fn compare_swap<'py>(
        &self,
        word: &Any<'py>,
        expected: &Any<'py>,
        value: &Any<'py>,
        pe: i64,
        out: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
    ) -> Result<Option<Any<'py>>> {
        let call = self.call(word.py(), stream)?;
        let (word, width) = call.word(word)?;
        let swap = Atomic::new(AtomicOp::CompareSwap, width, to_bits("value", value, word.dtype)?);
        let swap = swap.expecting(to_bits("expected", expected, word.dtype)?);
        call.fetch((word, swap), pe, out)
    }

    /// Reads `word` on `pe` atomically. It gives the value as `fetch_atomic` does.
    #[pyo3(signature = (word, pe, *, out = None, stream = None))]
    fn fetch<'py>(
        &self,
        word: &Any<'py>,
        pe: i64,
        out: Option<&Any<'py>>,
        stream: Option<&Any<'py>>,
    ) -> Result<Option<Any<'py>>> {
        let call = self.call(word.py(), stream)?;
        let (word, width) = call.word(word)?;
        call.fetch((word, Atomic::new(AtomicOp::Fetch, width, 0)), pe, out)
    }

    /// Waits until this PE's `variable` satisfies the comparison with `value`, and returns what it saw.
    /// On a stream it blocks the stream, and returns None.
    ///
    /// `variable` is one symmetric element: an integer, float32 or float64. `compare` is "==", "!=",
    /// "<", "<=", ">" or ">=". On the host, `timeout` replaces the job's, in seconds.
    #[pyo3(signature = (variable, compare, value, *, timeout = None, stream = None))]
    fn wait_until<'py>(
        &self,
        variable: &Any<'py>,
        compare: &str,
        value: &Any<'py>,
        timeout: Option<f64>,
        stream: Option<&Any<'py>>,
    ) -> Result<Option<Any<'py>>> {
        let call = self.call(variable.py(), stream)?;
        let (variable, compare) = (call.element("variable", variable)?, comparison(compare)?);
        let (kind, bytes) = (scalar_type(&variable)?, call.symmetric(&variable)?);
        let (value, context) = (to_bits("value", value, variable.dtype)?, call.within(timeout)?);
        if let Some(stream) = call.stream {
            let wait = untyped::stream::wait_until_all;
            return call.queue(stream, |on| wait(on, bytes, kind, compare, value)).map(|()| None);
        }
        let at_once = || self.host().wait_at_once(variable.address, compare, value);
        let wait = || Host::new(self.hold(), context).wait_until(bytes, kind, compare, value);
        let seen = (kind == DataType::U64).then(at_once).flatten();
        let seen = seen.map_or_else(|| blocking(call.py, wait), Ok)?;
        Ok(Some(from_bits(call.py, seen, variable.dtype)))
    }

    /// Whether this PE's `variable` satisfies the comparison now. The arguments are `wait_until`'s.
    fn test(&self, variable: &Any<'_>, compare: &str, value: &Any<'_>) -> Result<bool> {
        let call = self.call(variable.py(), None)?;
        let (variable, compare) = (call.element("variable", variable)?, comparison(compare)?);
        let (kind, bytes) = (scalar_type(&variable)?, call.symmetric(&variable)?);
        let value = to_bits("value", value, variable.dtype)?;
        blocking(call.py, || self.host().test(bytes, kind, compare, value))
    }
}
