//! The calls of low-latency mode.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use farput_ep::{Address, Format, LowLatencyCombine, LowLatencyDispatch, Pending, Shape};
use pyo3::intern;
use pyo3::prelude::*;

use super::buffer::Buffer;
use super::tensors::{ANY, Kind, Made, Object};
use crate::error::{Result, wrong_value};

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Dispatched>()?;
    module.add_class::<Sent>()?;
    module.add_function(wrap_pyfunction!(low_latency_dispatch, module)?)?;
    module.add_function(wrap_pyfunction!(low_latency_combine, module)?)?;
    module.add_function(wrap_pyfunction!(next_combine_buffer, module)?)
}

/// What a dispatch leaves for its combines.
#[pyclass(frozen, module = "farput._ep")]
struct Dispatched {
    call: LowLatencyDispatch,
    /// The raw address of the buffer that made it, which tells buffers apart.
    maker: Address,
    /// Whether the receive has been queued. Until then the handle's words are uninitialised.
    is_received: Arc<AtomicBool>,
    /// The tensor at `call.handle`.
    _words: Py<PyAny>,
}

/// A call that has sent, and has yet to receive.
#[pyclass(frozen, module = "farput._ep")]
struct Sent {
    buffer: Py<Buffer>,
    pending: Mutex<Option<Pending>>,
    is_received: Arc<AtomicBool>,
}

impl Sent {
    fn new(buffer: &Bound<'_, Buffer>, pending: Pending, is_received: Arc<AtomicBool>) -> Self {
        Self { buffer: buffer.clone().unbind(), pending: Mutex::new(Some(pending)), is_received }
    }
}

#[pymethods]
impl Sent {
    fn receive(&self, py: Python<'_>, stream: usize) -> Result<()> {
        let pending = self.pending.lock().ok().and_then(|mut pending| pending.take());
        let pending =
            pending.ok_or(farput::Error::Invalid { rule: "a hook is called only once" })?;
        self.buffer.get().launch(py, stream, |buffer, stream| {
            // SAFETY: the hook has kept the call's tensors alive.
            unsafe { buffer.receive(pending, stream) }
        })?;
        self.is_received.store(true, Release);
        Ok(())
    }
}

fn format_of((use_fp8, round_scale, use_ue8m0): (bool, bool, bool)) -> Result<Format> {
    match (use_fp8, round_scale, use_ue8m0) {
        (false, ..) => Ok(Format::Bf16),
        (_, false, false) => Ok(Format::Fp8),
        (_, true, false) => Ok(Format::Fp8PowerOfTwo),
        (_, true, true) => Ok(Format::Fp8Ue8m0),
        (_, false, true) => Err(wrong_value("use_ue8m0", "needs round_scale=True")),
    }
}

/// The shape of the rows on this rank.
fn rows_of(shape: Shape, ranks: usize) -> [usize; 3] {
    [shape.experts / ranks, ranks * shape.max_tokens, shape.hidden]
}

/// The rows, their scales, the counts, the sources' tokens and their ranges.
type Received<'py> = (Object<'py>, Option<Object<'py>>, Object<'py>, Object<'py>, Object<'py>);

#[pyfunction]
fn low_latency_dispatch<'py>(
    stream: usize,
    buffer: &Bound<'py, Buffer>,
    inputs: (Object<'py>, Object<'py>),
    shape: (usize, usize),
    statistics: (Option<Object<'py>>, Option<Object<'py>>),
    format: (bool, bool, bool),
    only_send: bool,
) -> Result<(Received<'py>, Dispatched, Option<Sent>)> {
    let ((x, topk_idx), (max_tokens, experts)) = (inputs, shape);
    let (py, this, format) = (buffer.py(), buffer.get(), format_of(format)?);
    let (tensors, ranks) = (&this.tensors, this.ranks());
    let x = tensors.given("x", &x, Kind::Bf16, [ANY, ANY])?;
    let [tokens, hidden] = x.shape;
    let choices = tensors.given("topk_idx", &topk_idx, Kind::I64, [tokens, ANY])?;
    let (shape, top_k) = (Shape { max_tokens, hidden, experts }, choices.shape[1]);
    // A bad shape is refused before memory is allocated by it.
    farput_ep::Sizes::low_latency(shape, ranks)?;
    let [local, room, _] = rows_of(shape, ranks);

    let is_fp8 = format != Format::Bf16;
    let rows =
        tensors.make(py, if is_fp8 { Kind::Fp8 } else { Kind::Bf16 }, [local, room, hidden])?;
    let word = if format == Format::Fp8Ue8m0 { Kind::I32 } else { Kind::F32 };
    let scales = is_fp8.then(|| tensors.make(py, word, [local, format.scale_words(hidden), room]));
    let (scales_at, scales) = Made::split(scales.transpose()?);
    let counts = tensors.make(py, Kind::I32, [local])?;
    let source_tokens = tensors.make(py, Kind::I32, [local, room])?;
    let source_ranges = tensors.make(py, Kind::I64, [local, ranks])?;
    let words = tensors.make(py, Kind::I32, [shape.handle_words(ranks, top_k)])?;
    let (total_counts, wait_cycles) = (statistics.0.as_ref(), statistics.1.as_ref());
    let call = LowLatencyDispatch {
        shape,
        format,
        tokens,
        top_k,
        x: x.address,
        choices: choices.address,
        rows: rows.address,
        scales: scales_at,
        counts: counts.address,
        source_tokens: source_tokens.address,
        source_ranges: source_ranges.address,
        handle: words.address,
        total_counts: tensors.optional(
            "cumulative_local_expert_recv_stats",
            total_counts,
            Kind::I32,
            [local],
        )?,
        wait_cycles: tensors.optional(
            "dispatch_wait_recv_cost_stats",
            wait_cycles,
            Kind::I64,
            [ranks],
        )?,
    };
    // SAFETY: every array has been checked, or allocated for this call.
    let pending = this.launch(py, stream, |buffer, stream| unsafe {
        match only_send {
            true => buffer.send_dispatch(&call, stream).map(Some),
            false => buffer.low_latency_dispatch(&call, stream).map(|()| None),
        }
    })?;
    let is_received = Arc::new(AtomicBool::new(!only_send));
    let sent = pending.map(|pending| Sent::new(buffer, pending, is_received.clone()));
    let scales = scales.map(|scales| scales.getattr(intern!(py, "mT"))).transpose()?;
    Ok((
        (rows.tensor, scales, counts.tensor, source_tokens.tensor, source_ranges.tensor),
        Dispatched { call, maker: this.raw().0, is_received, _words: words.tensor.unbind() },
        sent,
    ))
}

/// The address of the rows that the next combine need not copy.
#[pyfunction]
fn next_combine_buffer(buffer: &Buffer, handle: &Dispatched) -> Result<Address> {
    Ok(buffer.inner.get().next_combine_buffer(handle.call.shape)?)
}

#[pyfunction]
fn low_latency_combine<'py>(
    stream: usize,
    buffer: &Bound<'py, Buffer>,
    inputs: (Object<'py>, Object<'py>, Object<'py>),
    handle: &Dispatched,
    outputs: (Option<Object<'py>>, Option<Object<'py>>),
    zero_copy: bool,
    only_send: bool,
) -> Result<(Object<'py>, Option<Sent>)> {
    let ((x, topk_idx, topk_weights), (out, wait_cycles)) = (inputs, outputs);
    let (py, this) = (buffer.py(), buffer.get());
    let (tensors, ranks) = (&this.tensors, this.ranks());
    if handle.maker != this.raw().0 {
        return Err(wrong_value("handle", "is from another buffer"));
    }
    if !handle.is_received.load(Acquire) {
        return Err(wrong_value("handle", "is not ready: call the hook of its dispatch first"));
    }
    let LowLatencyDispatch { shape, tokens, top_k, .. } = handle.call;
    let rows = tensors.given("x", &x, Kind::Bf16, rows_of(shape, ranks))?.address;
    let combined = match out {
        Some(tensor) => {
            let address =
                tensors.given("out", &tensor, Kind::Bf16, [tokens, shape.hidden])?.address;
            Made { address, tensor }
        }
        None => tensors.make(py, Kind::Bf16, [tokens, shape.hidden])?,
    };
    let call = LowLatencyCombine {
        shape,
        tokens,
        top_k,
        rows: if zero_copy { next_combine_buffer(this, handle)? } else { rows },
        choices: tensors.given("topk_idx", &topk_idx, Kind::I64, [tokens, top_k])?.address,
        weights: tensors.given("topk_weights", &topk_weights, Kind::F32, [tokens, top_k])?.address,
        handle: handle.call.handle,
        combined: combined.address,
        wait_cycles: tensors.optional(
            "combine_wait_recv_cost_stats",
            wait_cycles.as_ref(),
            Kind::I64,
            [ranks],
        )?,
    };
    // SAFETY: every array has been checked, or allocated for this call or its dispatch.
    let pending = this.launch(py, stream, |buffer, stream| unsafe {
        match only_send {
            true => buffer.send_combine(&call, stream).map(Some),
            false => buffer.low_latency_combine(&call, stream).map(|()| None),
        }
    })?;
    Ok((combined.tensor, pending.map(|pending| Sent::new(buffer, pending, Arc::default()))))
}
