"""Dispatch and combine as differentiable operators, in normal mode.

Each is the other's gradient. An operator takes no Python objects, so it finds its buffer by
a key. Its numbers are `num_worst_tokens`, the experts, the multiprocessors, and the bytes of a row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import _ep
from ._buffer import Buffer, buffers

Handle = tuple[list[Tensor], list[int], str]


class Dispatched(NamedTuple):
    """What `dispatch` brings to a rank, which has L experts. Its N rows are in order of source."""

    x: Tensor
    """bfloat16 [N, H]: each token that has an expert here, once."""
    topk_idx: Tensor
    """int64 [N, K]: this rank's experts counted from 0, and -1 for the others."""
    topk_weights: Tensor
    """float32 [N, K], which is 0 where the choice is -1."""
    tokens_per_expert: Tensor
    """int64 [L], on the CPU. With `num_worst_tokens` it is empty."""
    handle: Handle
    """For `combine`."""


def dispatch(
    buffer: Buffer,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    num_worst_tokens: int = 0,
) -> Dispatched:
    """Sends each token to the ranks of its experts. Gradients flow to `x` and `topk_weights`.

    The backward pass is collective too, so all ranks must need the same gradients.

    Args:
        x: bfloat16 [T, H].
        topk_idx: int64 [T, K], in which -1 is no expert.
        topk_weights: float32 [T, K].
        num_worst_tokens: If it is not 0, N is this number and the host does not wait. Spare rows
            are 0, and their choices are -1.
    """
    numbers, key = [num_worst_tokens, num_experts, Buffer.num_sms, 2 * x.shape[1]], buffer._key
    total, counts, *plan = _plan(x.detach(), topk_idx, numbers, key)
    # Inductor cannot learn a size from the results of an ordered operator, so N is read here.
    room = num_worst_tokens or total.item()
    torch._check(room >= 0)
    rows, ids, weights, sources = _dispatch(x, topk_idx, topk_weights, plan, room, numbers, key)
    return Dispatched(rows, ids, weights, counts, ([*plan, sources], numbers, key))


def combine(x: Tensor, handle: Handle) -> Tensor:
    """Sums the rows `x`, bfloat16 [N, H], into their tokens, bfloat16 [T, H], without weights."""
    combined: Tensor = _combine(x, None, *handle)[0]
    return combined


def _buffer(key: str) -> Buffer:
    if key not in buffers:
        raise RuntimeError("the buffer is gone: keep it until the backward pass has ended")
    return buffers[key]


def _for_buffer(tensors: list[Tensor], numbers: list[int]) -> tuple[Any, ...]:
    """The handle as `Buffer` takes it."""
    _, experts, multiprocessors, row_bytes = numbers
    return (*tensors, (experts, row_bytes, multiprocessors))


def _zero_spare(rows: Tensor, rank_prefix: Tensor, numbers: list[int], key: str) -> None:
    """Stale memory may hold NaN, which would spread to the gradients of the experts' weights."""
    if numbers[0]:
        count = rank_prefix[-1, _buffer(key).rank]
        rows.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= count, 0)


@torch.library.custom_op("farput_ep::plan", mutates_args=())  # type: ignore[misc]
def _plan(
    x: Tensor, ids: Tensor, numbers: list[int], key: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns N, each expert's rows, and the first three tensors of a handle."""
    buffer, (worst, experts, multiprocessors, _) = _buffer(key), numbers
    if x.dtype != torch.bfloat16:
        raise TypeError(f"argument 'x' must hold bfloat16, not {x.dtype}")
    buffer._refuse_to_wait_in_a_graph(worst)
    stream, native = buffer._streams.current(), buffer._native
    layout = _ep.layout(stream, native, ids.contiguous(), experts)
    handle, counts = _ep.plan(stream, native, x.contiguous(), layout, worst, multiprocessors)
    total = torch.tensor(len(handle[3]), device="cpu")
    return total, total.new_tensor(counts), *handle[:3]


@_plan.register_fake  # type: ignore[misc]
def _(x: Tensor, ids: Tensor, numbers: list[int], key: str) -> tuple[Tensor, ...]:
    buffer, (worst, experts, _, _) = _buffer(key), numbers
    ranks = buffer.group_size
    return (
        ids.new_empty((), device="cpu"),
        ids.new_empty(0 if worst else experts // ranks, device="cpu"),
        x.new_empty(ranks, ranks, dtype=torch.int32),
        x.new_empty(x.shape[0], ranks, dtype=torch.bool),
        x.new_empty(buffer._native.route_words(), dtype=torch.int32),
    )


@torch.library.custom_op("farput_ep::dispatch", mutates_args=())  # type: ignore[misc]
def _dispatch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    plan: list[Tensor],
    room: int,
    numbers: list[int],
    key: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows, their choices, their weights, and the last tensor of the handle."""
    buffer, sources = _buffer(key), x.new_empty(room, dtype=torch.int32)
    handle, stream = _for_buffer([*plan, sources], numbers), buffer._streams.current()
    inputs = x.contiguous(), None, ids.contiguous(), weights.contiguous()
    rows, _, ids, weights = _ep.dispatch(stream, buffer._native, handle, *inputs)
    _zero_spare(rows, plan[0], numbers, key)
    return rows, ids, weights, sources


@_dispatch.register_fake  # type: ignore[misc]
def _(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    plan: list[Tensor],
    room: int,
    numbers: list[int],
    key: str,
) -> tuple[Tensor, ...]:
    sources = x.new_empty(room, dtype=torch.int32)
    return *(each.new_empty(room, each.shape[1]) for each in (x, ids, weights)), sources


@torch.library.custom_op("farput_ep::dispatch_again", mutates_args=())  # type: ignore[misc]
def _dispatch_again(x: Tensor, tensors: list[Tensor], numbers: list[int], key: str) -> Tensor:
    rows = _buffer(key).dispatch(x.contiguous(), _for_buffer(tensors, numbers))[0]
    assert isinstance(rows, Tensor)
    _zero_spare(rows, tensors[0], numbers, key)
    return rows


@_dispatch_again.register_fake  # type: ignore[misc]
def _(x: Tensor, tensors: list[Tensor], numbers: list[int], key: str) -> Tensor:
    return x.new_empty(tensors[3].shape[0], x.shape[1])


@torch.library.custom_op("farput_ep::combine", mutates_args=())  # type: ignore[misc]
def _combine(
    x: Tensor, weights: Tensor | None, tensors: list[Tensor], numbers: list[int], key: str
) -> tuple[Tensor, Tensor]:
    weights = None if weights is None else weights.contiguous()
    x, weights, _ = _buffer(key).combine(x.contiguous(), _for_buffer(tensors, numbers), weights)
    return x, x.new_empty(0) if weights is None else weights


@_combine.register_fake  # type: ignore[misc]
def _(
    x: Tensor, weights: Tensor | None, tensors: list[Tensor], numbers: list[int], key: str
) -> tuple[Tensor, Tensor]:
    tokens = tensors[1].shape[0]
    sums = x.new_empty(0) if weights is None else weights.new_empty(tokens, weights.shape[1])
    return x.new_empty(tokens, x.shape[1]), sums


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:  # noqa: ANN401
    ctx.route = inputs[5:]
    ctx.save_for_backward(output[1], *inputs[3], output[3])


def _dispatch_backward(ctx: Any, *gradients: Tensor) -> tuple[object, ...]:  # noqa: ANN401
    ids, *tensors = ctx.saved_tensors
    # The weight of another rank's expert arrived as a constant 0.
    x, weights = _combine(gradients[0], gradients[2].where(ids >= 0, 0), tensors, *ctx.route)
    return x, None, weights, [None] * 3, None, None, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
    ctx.route = inputs[3:]
    ctx.save_for_backward(*inputs[2])


def _combine_backward(ctx: Any, *gradients: Tensor) -> tuple[object, ...]:  # noqa: ANN401
    tensors = list(ctx.saved_tensors)
    return (
        _dispatch_again(gradients[0], tensors, *ctx.route),
        None,
        [None] * len(tensors),
        None,
        None,
    )


_dispatch.register_autograd(_dispatch_backward, setup_context=_keep_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_keep_combine)
# A compiler that dropped or reordered these on one rank would put the ranks out of step.
for _operator in (_plan, _dispatch, _dispatch_again, _combine):
    _operator.register_effect(EffectType.ORDERED)
