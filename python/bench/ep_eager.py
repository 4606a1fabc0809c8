"""Times the host's part of each call of `farput.ep.Buffer`, on a GPU.

python python/bench/ep_eager.py

There is one rank, so no time goes into waiting. The floor is what PyTorch takes to allocate as many
results as the call has, and to launch as many kernels of its own.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from farput.ep import Buffer

TOKENS, HIDDEN, EXPERTS, TOP_K = 16, 7168, 32, 8
# Few enough that a stream's queue never fills.
CALLS = 100


def microseconds(call: Callable[[], object]) -> float:
    def one_round() -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) / CALLS * 1e6

    return statistics.median(one_round() for _ in range(15))


def main() -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    hint = Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 1, EXPERTS)
    buffer: Any = Buffer(dist.group.WORLD, 1 << 26, hint, low_latency_mode=True)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=buffer.device)
    ids = torch.rand(TOKENS, EXPERTS, device=buffer.device).topk(TOP_K).indices
    weights = torch.full(ids.shape, 1 / TOP_K, device=buffer.device)
    sent, scratch = (x, ids, TOKENS, EXPERTS), x.new_empty(1)

    rows, _, handle, _, _ = buffer.low_latency_dispatch(*sent, use_fp8=False)
    back = (rows, ids, weights, handle)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    routed = (x, None, per_rank, None, in_rank, per_expert, ids, weights)
    wide_rows, _, _, _, route, _ = buffer.dispatch(*routed)

    def floor(results: int, kernels: int) -> None:
        for _ in range(results):
            torch.empty(TOKENS, dtype=x.dtype, device=buffer.device)
        for _ in range(kernels):
            scratch.neg_()

    dispatch, combine = buffer.low_latency_dispatch, buffer.low_latency_combine
    calls = [
        ("Low-latency FP8 dispatch", 6, 1, lambda: dispatch(*sent)),
        ("with a hook", 6, 2, lambda: dispatch(*sent, return_recv_hook=True)[4]()),
        (
            "with an event",
            6,
            1,
            lambda: dispatch(*sent, async_finish=True)[3].current_stream_wait(),
        ),
        ("Low-latency combine", 1, 1, lambda: combine(*back)),
        ("with a hook", 1, 2, lambda: combine(*back, return_recv_hook=True)[2]()),
        ("Layout", 3, 1, lambda: buffer.get_dispatch_layout(ids, EXPERTS)),
        ("Dispatch, with no wait", 6, 2, lambda: buffer.dispatch(*routed, num_worst_tokens=TOKENS)),
        ("Combine", 1, 1, lambda: buffer.combine(wide_rows, route)),
    ]
    print("| µs | farput | Floor |")
    for name, results, kernels, call in calls:
        least = microseconds(partial(floor, results, kernels))
        print(f"| {name} | {microseconds(call):.1f} | {least:.1f} |")
    if not (
        torch.equal(combine(*back)[0], x) and torch.equal(buffer.combine(wide_rows, route)[0], x)
    ):
        raise SystemExit("the tokens did not come back")
    buffer.destroy()


if __name__ == "__main__":
    main()
