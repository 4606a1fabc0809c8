"""Wrong calls raise, name their cause, and leave the buffer usable."""

import farput
import pytest
import torch
from ep_ranks import DEVICE, Rank, needs_gpu, on_ranks
from ep_reference import draw
from ep_steps import LowLatency, Normal
from farput.ep import Buffer

SHAPES = {"max_tokens": 4, "hidden": 256, "local_experts": 4, "top_k": 2}
WRONG = (TypeError, ValueError, farput.Error)


@on_ranks(1)
def test_wrong_low_latency_arguments(me: Rank) -> None:
    buffer = me.buffer()
    step = LowLatency(buffer, draw(0, 1, tokens=[4], **SHAPES))
    right = {"x": step.x, "topk_idx": step.ids, "num_max_dispatch_tokens_per_rank": 4}
    for words, wrong in [
        ("'x' must hold bfloat16", {"x": step.x.float()}),
        ("'x' must be contiguous", {"x": step.x.T.contiguous().T}),
        ("'x' must have the shape", {"x": step.x[0]}),
        ("'x'", {"x": step.x.to("meta")}),
        ("128", {"x": step.x[:, :64].contiguous()}),
        ("align", {"x": step.x.new_zeros(1025)[1:].view(4, 256)}),
        ("'topk_idx' must hold int64", {"topk_idx": step.ids.int()}),
        (r"'topk_idx' must have the shape \[4, any\]", {"topk_idx": step.ids[:3]}),
        ("16", {"topk_idx": step.ids.new_zeros(4, 17)}),
        ("tokens", {"num_max_dispatch_tokens_per_rank": 3}),
        ("'use_ue8m0' needs round_scale", {"use_ue8m0": True}),
        ("choose one", {"async_finish": True, "return_recv_hook": True}),
        ("recv_stats", {"cumulative_local_expert_recv_stats": step.ids.new_zeros(3).int()}),
        ("use_nvfp4", {"use_nvfp4": True}),
    ]:
        with pytest.raises(WRONG, match=words):
            buffer.low_latency_dispatch(**right | wrong, num_experts=4)

    step.dispatch()
    right = {"x": step.experts(), "topk_idx": step.ids, "topk_weights": step.weights}
    for words, wrong in [
        ("'x' must have the shape", {"x": step.x}),
        ("'topk_weights' must hold float32", {"topk_weights": step.weights.bfloat16()}),
        ("'out' must have the shape", {"out": step.x[:3]}),
        ("'handle'", {"handle": tuple(step.handle)}),
        ("overlap", {"overlap": True}),
    ]:
        with pytest.raises(WRONG, match=words):
            buffer.low_latency_combine(**right | {"handle": step.handle} | wrong)
    with pytest.raises(NotImplementedError, match="LogFMT"):
        step.combine(use_logfmt=True)
    with pytest.raises(ValueError, match="another buffer"):
        me.buffer().low_latency_combine(**right, handle=step.handle)
    step.run()


@on_ranks(1)
def test_wrong_normal_arguments(me: Rank) -> None:
    buffer = me.buffer()
    step = Normal(buffer, draw(0, 1, tokens=[4], **SHAPES))
    step.dispatch()
    for words, call in [
        ("num_tokens_per_expert", lambda: buffer.dispatch(step.x)),
        ("'is_token_in_rank' must have the shape", lambda: step.dispatch(step.x[:3])),
        ("expert_alignment", lambda: step.dispatch(expert_alignment=0)),
        ("with a handle", lambda: step.dispatch(handle=step.handle)),
        ("'x' must have the shape", lambda: buffer.dispatch(step.x[:3], step.handle)),
        ("'x' must hold bfloat16", lambda: buffer.combine(step.rows.float(), step.handle)),
        ("'bias' must have the shape", lambda: step.combine(bias=step.x[:3])),
    ]:
        with pytest.raises(WRONG, match=words):
            call()
    step.run()


@pytest.mark.parametrize("mode", [LowLatency, Normal])
@on_ranks(1)
def test_an_expert_out_of_range_is_an_error(me: Rank, mode: type[LowLatency | Normal]) -> None:
    buffer = me.buffer()
    for expert in (4, -2, 1 << 32):
        step = mode(buffer, draw(0, 1, tokens=[4], **SHAPES))
        step.ids[2, 1] = expert
        with pytest.raises(farput.Error, match="expert"):
            step.dispatch()
            me.synchronize()
            buffer.check()
    mode(buffer, draw(0, 1, tokens=[4], **SHAPES)).run()


@on_ranks(1)
def test_too_little_room_is_an_error(me: Rank) -> None:
    problem = draw(0, 1, tokens=[4], **SHAPES)
    problem.ids[0][:] = torch.arange(2)
    buffer = me.buffer(num_rdma_bytes=Buffer.get_low_latency_rdma_size_hint(4, 256, 1, 4))
    with pytest.raises(farput.Error):
        LowLatency(buffer, draw(0, 1, max_tokens=2000, hidden=1024)).run()
    with pytest.raises(farput.Error):
        Normal(buffer, problem).dispatch(num_worst_tokens=3)
        me.synchronize()
        buffer.check()


@on_ranks(1)
def test_hooks_are_called_once_and_two_at_most_are_due(me: Rank) -> None:
    step = LowLatency(me.buffer(), draw(0, 1, **SHAPES))
    hooks = [step.dispatch(return_recv_hook=True)[1] for _ in range(2)]
    with pytest.raises(ValueError):
        step.dispatch(return_recv_hook=True)
    hooks[0]()
    with pytest.raises(ValueError, match="call the hook"):
        step.buffer.low_latency_combine(step.rows, step.ids, step.weights, step.handle)
    hooks[1]()
    with pytest.raises(ValueError, match="once"):
        hooks[0]()
    step.run()


@on_ranks(1)
def test_a_view_outlives_its_buffer(me: Rank) -> None:
    buffer = me.buffer()
    step = LowLatency(buffer, draw(0, 1, **SHAPES))
    view = buffer.get_local_buffer_tensor(torch.float32, (2, 3), offset=5)
    buffer.destroy()
    assert (view.fill_(2).sum(), view.shape, view.device.type) == (12, (2, 3), DEVICE)
    with pytest.raises(farput.LeftError, match="destroyed"):
        step.dispatch()


@needs_gpu
@on_ranks(1)
def test_a_graph_cannot_wait_for_counts(me: Rank) -> None:
    step = Normal(me.buffer(), draw(0, 1, **SHAPES))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(ValueError, match="num_worst_tokens"):
            step.dispatch()
