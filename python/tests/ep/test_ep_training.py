"""The gradients of dispatch and combine, beside those of a layer in plain PyTorch."""

from collections.abc import Callable

import farput.ep
import pytest
import torch
from ep_ranks import DEVICE, ON_GPU, Rank, on_ranks
from ep_reference import Problem, draw
from torch import Tensor

SHAPES = {"hidden": 128, "local_experts": 3, "top_k": 4}


def experts(x: Tensor, ids: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    """Each row's weighted sum over its experts, of which expert `e` gives tanh(x * gains[e])."""
    outputs = (x.float()[:, None] * gains[ids.clamp(min=0)]).tanh()
    return (outputs * weights.where(ids >= 0, 0)[..., None]).sum(1)


def check_gradients(me: Rank, layer: Callable[..., Tensor], problem: Problem) -> None:
    generator = torch.Generator().manual_seed(problem.max_tokens)
    gains = torch.randn(problem.experts, problem.hidden, generator=generator).requires_grad_()
    x = [torch.randn(each.shape, generator=generator).bfloat16() for each in problem.x]
    targets = [torch.randn(each.shape, generator=generator).bfloat16() for each in x]
    mine, ids = problem.experts_of(me.rank), problem.ids[me.rank].to(DEVICE)
    inputs = [x[me.rank], problem.weights[me.rank], gains[mine.start : mine.stop]]
    inputs = [each.detach().to(DEVICE, copy=True).requires_grad_() for each in inputs]
    output = layer(inputs[0], ids, *inputs[1:])
    output.backward(targets[me.rank].to(DEVICE))

    # One process does the whole layer, with every rank's tokens.
    x = [each.float().requires_grad_() for each in x]
    weights = [each.clone().requires_grad_() for each in problem.weights]
    whole = [experts(*each, gains) for each in zip(x, problem.ids, weights, strict=True)]
    torch.autograd.backward(whole, [each.float() for each in targets])
    right = [x[me.rank].grad, weights[me.rank].grad, gains.grad[mine.start : mine.stop]]
    torch.testing.assert_close(output.float().cpu(), whole[me.rank], rtol=2**-7, atol=0.03)
    torch.testing.assert_close(inputs[0].grad.float().cpu(), right[0], rtol=2**-7, atol=0.06)
    for ours, theirs in zip(inputs[1:], right[1:], strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs, rtol=1e-4, atol=1e-4)


def layer_on(me: Rank, worst: int) -> Callable[..., Tensor]:
    buffer = me.buffer()

    def layer(x: Tensor, ids: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
        got = farput.ep.dispatch(buffer, x, ids, weights, len(gains) * me.size, worst)
        outputs = experts(got.x, got.topk_idx, got.topk_weights, gains)
        return farput.ep.combine(outputs.bfloat16(), got.handle)

    return layer


@pytest.mark.parametrize("worst", [0, 60])
@on_ranks(3)
def test_gradients(me: Rank, worst: int) -> None:
    layer = layer_on(me, worst)
    for seed in range(6):
        check_gradients(me, layer, draw(seed, me.size, **SHAPES))


@pytest.mark.parametrize("worst", [0, 60])
@on_ranks(3)
def test_gradients_under_torch_compile(me: Rank, worst: int) -> None:
    # Inductor would spend most of a minute in the CPU's C++ compiler.
    backend = "inductor" if ON_GPU else "aot_eager"
    layer = torch.compile(layer_on(me, worst), fullgraph=True, backend=backend)
    for seed in range(3):
        check_gradients(me, layer, draw(seed, me.size, tokens=[12, 0, 7], **SHAPES))
