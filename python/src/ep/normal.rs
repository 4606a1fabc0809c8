//! The calls of normal mode.

use farput_ep::{Address, Combine, Dispatch, Layout, Plan, Route};
use pyo3::prelude::*;

use super::buffer::Buffer;
use super::tensors::{ANY, Kind, Made, Object};
use crate::error::{Result, wrong_value};

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(layout, module)?)?;
    module.add_function(wrap_pyfunction!(plan, module)?)?;
    module.add_function(wrap_pyfunction!(dispatch, module)?)?;
    module.add_function(wrap_pyfunction!(combine, module)?)
}

/// A [`Plan`] and its results. It has only tensors and numbers, so that a compiled graph can pass it on.
#[derive(FromPyObject, IntoPyObject)]
struct Handle<'py>(
    /// `rank_prefix`.
    Object<'py>,
    /// `token_in_rank`.
    Object<'py>,
    /// `handle`.
    Object<'py>,
    /// `source_tokens`, whose length is the capacity.
    Object<'py>,
    /// `experts`, `row_bytes` and `multiprocessors`.
    (usize, usize, usize),
);

/// A handle that has been checked.
struct Routed {
    route: Route,
    tokens: usize,
    capacity: usize,
    source_tokens: Address,
}

impl Handle<'_> {
    fn check(&self, buffer: &Buffer) -> Result<Routed> {
        let Self(_, in_rank, words, sources, (experts, row_bytes, multiprocessors)) = self;
        let in_rank = buffer.tensors.given("handle", in_rank, Kind::Bool, [ANY, buffer.ranks()])?;
        let sources = buffer.tensors.given("handle", sources, Kind::I32, [ANY])?;
        let plan = Plan {
            tokens: in_rank.shape[0],
            experts: *experts,
            row_bytes: *row_bytes,
            multiprocessors: *multiprocessors,
            token_in_rank: in_rank.address,
            handle: buffer
                .tensors
                .given("handle", words, Kind::I32, [buffer.route_words()])?
                .address,
            ..Plan::default()
        };
        Ok(Routed {
            route: buffer.inner.get().route(&plan)?,
            tokens: plan.tokens,
            capacity: sources.shape[0],
            source_tokens: sources.address,
        })
    }
}

/// Returns the tokens for each rank and for each expert, and the ranks of each token.
#[pyfunction]
fn layout<'py>(
    stream: usize,
    buffer: &Buffer,
    topk_idx: &Object<'py>,
    experts: usize,
) -> Result<(Object<'py>, Object<'py>, Object<'py>)> {
    let (py, tensors, ranks) = (topk_idx.py(), &buffer.tensors, buffer.ranks());
    let choices = tensors.given("topk_idx", topk_idx, Kind::I64, [ANY, ANY])?;
    let [tokens, top_k] = choices.shape;
    let per_rank = tensors.make(py, Kind::I32, [ranks])?;
    let per_expert = tensors.make(py, Kind::I32, [experts])?;
    let in_rank = tensors.make(py, Kind::Bool, [tokens, ranks])?;
    let call = Layout {
        tokens,
        top_k,
        experts,
        choices: choices.address,
        tokens_per_rank: per_rank.address,
        tokens_per_expert: per_expert.address,
        token_in_rank: in_rank.address,
    };
    // SAFETY: every array has been checked, or allocated for this call.
    buffer.launch(py, stream, |buffer, stream| unsafe { buffer.layout(&call, stream) })?;
    Ok((per_rank.tensor, per_expert.tensor, in_rank.tensor))
}

/// Returns a handle for rows like those of `x`, and the rows of each local expert. With `worst`, the
/// handle has room for that many rows and the host waits for no count.
#[pyfunction]
fn plan<'py>(
    stream: usize,
    buffer: &Buffer,
    x: &Object<'py>,
    layout: (Object<'py>, Object<'py>, Object<'py>),
    worst: usize,
    multiprocessors: usize,
) -> Result<(Handle<'py>, Vec<usize>)> {
    let (py, tensors, ranks) = (x.py(), &buffer.tensors, buffer.ranks());
    let (per_rank, per_expert, in_rank) = layout;
    let x = tensors.given("x", x, None, [ANY, ANY])?;
    let [tokens, hidden] = x.shape;
    let per_expert = tensors.given("num_tokens_per_expert", &per_expert, Kind::I32, [ANY])?;
    let rank_prefix = tensors.make(py, Kind::I32, [ranks, ranks])?;
    let words = tensors.make(py, Kind::I32, [buffer.route_words()])?;
    let call = Plan {
        tokens,
        experts: per_expert.shape[0],
        // Rows that go out as FP8 come back as bfloat16.
        row_bytes: hidden * x.element_bytes.max(2),
        multiprocessors,
        tokens_per_rank: tensors
            .given("num_tokens_per_rank", &per_rank, Kind::I32, [ranks])?
            .address,
        tokens_per_expert: per_expert.address,
        token_in_rank: tensors
            .given("is_token_in_rank", &in_rank, Kind::Bool, [tokens, ranks])?
            .address,
        rank_prefix: rank_prefix.address,
        handle: words.address,
    };
    let counts = buffer.launch(py, stream, |buffer, stream| {
        // SAFETY: every array has been checked, or allocated for this call.
        unsafe { buffer.plan(&call, stream) }?;
        (worst == 0).then(|| buffer.counts()).transpose()
    })?;
    let (capacity, per_expert) =
        counts.map_or((worst, Vec::new()), |got| (got.rows, got.per_expert));
    let sources = tensors.make(py, Kind::I32, [capacity])?;
    let numbers = (call.experts, call.row_bytes, multiprocessors);
    Ok((Handle(rank_prefix.tensor, in_rank, words.tensor, sources.tensor, numbers), per_expert))
}

/// The rows, their scales, their choices and their weights.
type Received<'py> = (Object<'py>, Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>);

#[pyfunction]
fn dispatch<'py>(
    stream: usize,
    buffer: &Buffer,
    handle: Handle<'py>,
    x: &Object<'py>,
    x_scales: Option<&Object<'py>>,
    topk_idx: Option<&Object<'py>>,
    topk_weights: Option<&Object<'py>>,
) -> Result<Received<'py>> {
    let (py, tensors) = (x.py(), &buffer.tensors);
    let Routed { route, tokens, capacity, source_tokens } = handle.check(buffer)?;
    let given = tensors.given("x", x, None, [tokens, ANY])?;
    let rows = Made::like(x, [capacity, given.shape[1]])?;
    let mut call = Dispatch {
        row_bytes: given.shape[1] * given.element_bytes,
        capacity,
        x: given.address,
        rows: rows.address,
        source_tokens,
        ..Dispatch::default()
    };
    let (mut scales, mut row_choices, mut row_weights) = (None, None, None);
    if let Some(x_scales) = x_scales {
        let (given, strides) = tensors.scales(x_scales, tokens)?;
        (call.x_scales, call.scale_words, call.scale_strides) =
            (given.address, given.shape[1], strides);
        (call.scales, scales) =
            Made::split(Some(Made::like(x_scales, [capacity, call.scale_words])?));
    }
    match (topk_idx, topk_weights) {
        (None, None) => {}
        (Some(choices), Some(weights)) => {
            let given = tensors.given("topk_idx", choices, Kind::I64, [tokens, ANY])?;
            (call.choices, call.top_k) = (given.address, given.shape[1]);
            call.weights = tensors.given("topk_weights", weights, Kind::F32, given.shape)?.address;
            let like = |model| Made::like(model, [capacity, given.shape[1]]).map(Some);
            (call.row_choices, row_choices) = Made::split(like(choices)?);
            (call.row_weights, row_weights) = Made::split(like(weights)?);
        }
        _ => return Err(wrong_value("topk_idx", "goes with 'topk_weights': give both or neither")),
    }
    buffer.launch(py, stream, |buffer, stream| {
        // SAFETY: every array has been checked, or allocated for this call.
        unsafe { buffer.dispatch(&route, &call, stream) }
    })?;
    Ok((rows.tensor, scales, row_choices, row_weights))
}

/// Returns the sums of the rows, and of the weights.
#[pyfunction]
fn combine<'py>(
    stream: usize,
    buffer: &Buffer,
    handle: Handle<'py>,
    x: &Object<'py>,
    topk_weights: Option<&Object<'py>>,
    biases: (Option<Object<'py>>, Option<Object<'py>>),
) -> Result<(Object<'py>, Option<Object<'py>>)> {
    let (py, tensors) = (x.py(), &buffer.tensors);
    let Routed { route, tokens, capacity, source_tokens } = handle.check(buffer)?;
    let rows = tensors.given("x", x, Kind::Bf16, [capacity, ANY])?;
    let hidden = rows.shape[1];
    let bias = |bias| tensors.optional("bias", bias, Kind::Bf16, [tokens, hidden]);
    let combined = tensors.make(py, Kind::Bf16, [tokens, hidden])?;
    let mut call = Combine {
        hidden,
        capacity,
        rows: rows.address,
        source_tokens,
        biases: [bias(biases.0.as_ref())?, bias(biases.1.as_ref())?],
        combined: combined.address,
        ..Combine::default()
    };
    let mut combined_weights = None;
    if let Some(weights) = topk_weights {
        let given = tensors.given("topk_weights", weights, Kind::F32, [capacity, ANY])?;
        (call.row_weights, call.top_k) = (given.address, given.shape[1]);
        let made = tensors.make(py, Kind::F32, [tokens, call.top_k])?;
        (call.combined_weights, combined_weights) = Made::split(Some(made));
    }
    // SAFETY: every array has been checked, or allocated for this call.
    buffer.launch(py, stream, |buffer, stream| unsafe { buffer.combine(&route, &call, stream) })?;
    Ok((combined.tensor, combined_weights))
}
