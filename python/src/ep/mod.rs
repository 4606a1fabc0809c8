//! `farput._ep`, which `farput.ep.Buffer` is written on.
//!
//! Each call checks the tensors that it is given, has PyTorch allocate its results, and makes one
//! call of [`farput_ep`] on the stream that Python names. Python keeps the tensors alive until that
//! stream has passed the call, which is what every `unsafe` call here relies on.

mod buffer;
mod low_latency;
mod normal;
mod tensors;

use farput_ep::{Shape, Sizes};
use pyo3::prelude::*;

use crate::error::Result;
use buffer::Buffer;

pub(crate) fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let module = PyModule::new(parent.py(), "farput._ep")?;
    module.add_class::<Buffer>()?;
    module.add_function(wrap_pyfunction!(low_latency_bytes, &module)?)?;
    module.add_function(wrap_pyfunction!(normal_bytes, &module)?)?;
    low_latency::register(&module)?;
    normal::register(&module)?;
    parent.py().import("sys")?.getattr("modules")?.set_item("farput._ep", &module)?;
    parent.add("_ep", module)
}

#[pyfunction]
fn low_latency_bytes(
    max_tokens: usize,
    hidden: usize,
    ranks: usize,
    experts: usize,
) -> Result<usize> {
    Ok(Sizes::low_latency_hint(Shape { max_tokens, hidden, experts }, ranks)?)
}

#[pyfunction]
fn normal_bytes(row_bytes: usize, ranks: usize, multiprocessors: usize) -> usize {
    Sizes::normal(row_bytes, multiprocessors).total(ranks)
}
