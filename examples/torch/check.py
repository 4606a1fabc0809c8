"""Checks farput_moe against PyTorch alone: `torchrun --nproc-per-node 2 check.py`."""

import os
from collections.abc import Callable

import torch
from farput_moe import EXPERTS_PER_PE, TOKENS, TOP_K, Layer

HIDDEN = 7168

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def make_batch(layer: Layer) -> Batch:
    """Random tokens, and the routes and weights of a gate that favours some experts."""
    experts = layer.size * EXPERTS_PER_PE
    scores = torch.randn(TOKENS, experts, device="cuda") + torch.linspace(0, 2, experts).cuda()
    scores[:, ::4] = -torch.inf
    best, routes = scores.topk(TOP_K)
    routes[-1] = -1
    return torch.randn(TOKENS, HIDDEN, device="cuda").bfloat16(), routes, best.softmax(-1)


def with_farput(layer: Layer, gains: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Each expert multiplies its rows by its own vector of gains."""
    tokens, routes, weights = batch
    rows, starts = layer.dispatch(tokens, routes)
    numbers = torch.arange(len(rows), device="cuda", dtype=torch.int32)
    experts = torch.bucketize(numbers, starts[1:-1], right=True) + layer.rank * EXPERTS_PER_PE
    return layer.combine(rows * gains[experts], weights)


def expect_same(output: torch.Tensor, gains: torch.Tensor, batch: Batch) -> None:
    tokens, routes, weights = batch
    rows = (tokens[:, None] * gains[routes]).float()
    expected = (rows * (weights * (routes >= 0))[..., None]).sum(1).bfloat16()
    torch.testing.assert_close(output, expected)


def expect_refusal(words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except (RuntimeError, ValueError) as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error said: {words}")


def check(heap: str) -> None:
    layer = Layer(HIDDEN, heap)
    torch.manual_seed(0)
    gains = torch.randn(layer.size * EXPERTS_PER_PE, HIDDEN, device="cuda").bfloat16()
    torch.manual_seed(1 + layer.rank)

    # On a stream that is not the default, with no wait between the layers.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        batches = [make_batch(layer) for _ in range(3)]
        outputs = [with_farput(layer, gains, batch) for batch in batches]
        for output, batch in zip(outputs, batches, strict=True):
            expect_same(output, gains, batch)

    # One capture, replayed on new tokens and new routes.
    graph, captured = torch.cuda.CUDAGraph(), make_batch(layer)
    with torch.cuda.graph(graph):
        output = with_farput(layer, gains, captured)
    for _ in range(5):
        for old, new in zip(captured, make_batch(layer), strict=True):
            old.copy_(new)
        graph.replay()
        expect_same(output, gains, captured)

    tokens, routes, weights = captured
    rows = tokens.repeat(layer.size * TOP_K, 1)
    expect_refusal("must be torch.bfloat16", lambda: layer.dispatch(tokens.float(), routes))
    expect_refusal("routes is torch.int32 (127, 8)", lambda: layer.dispatch(tokens, routes[1:]))
    expect_refusal("on cpu", lambda: layer.dispatch(tokens.cpu(), routes))
    expect_refusal("dispatch is next", lambda: layer.combine(rows, weights))
    layer.close()
    expect_refusal("closed", lambda: layer.dispatch(tokens, routes))
    if layer.rank == 0:
        print(f"verified: {layer.size} PEs, {heap} heap, by kernels on a stream and in a graph")


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    check("device")
    check("host")
