"""Times each collective on CPU tensors beside Gloo's, in turns and in the same processes.

torchrun --standalone --nproc-per-node 2 python/bench/torch_cpu.py

With FARPUT_BACKEND=tcp FARPUT_SHARED_MEMORY=off, farput uses TCP on loopback, as Gloo always does.
"""

import argparse
import os
import time
from collections.abc import Callable

import farput.torch  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist
from torch import Tensor

ROUNDS = 15
SECONDS_A_ROUND = 0.004

Run = Callable[[dist.ProcessGroup], object]


def cases(length: int) -> dict[str, tuple[Run, Tensor]]:
    """Each collective, and the tensor that holds its result. The longest has `length` floats."""
    rank, size = dist.get_rank(), dist.get_world_size()
    block = max(length // size, 1)
    whole, source, part = (
        torch.empty(size * block),
        torch.arange(size * block) % 7.0 + rank,
        torch.empty(block),
    )
    blocks, sources = list(whole.chunk(size)), list(source.chunk(size))

    def ping_pong(group: dist.ProcessGroup) -> None:
        for call in [dist.send, dist.recv][:: 1 - 2 * rank] if rank < 2 else []:
            call(whole, 1 - rank, group)

    def coalesced(group: dist.ProcessGroup) -> None:
        with dist._coalescing_manager(group):
            for each in blocks:
                dist.all_reduce(each, group=group)

    return {
        "all_reduce": (lambda g: dist.all_reduce(whole, group=g), whole),
        "all_reduce, asynchronous": (
            lambda g: dist.all_reduce(whole, group=g, async_op=True).wait(),
            whole,
        ),
        "all_reduce, coalesced": (coalesced, whole),
        "reduce": (lambda g: dist.reduce(whole, 0, group=g), whole if rank == 0 else part),
        "broadcast": (lambda g: dist.broadcast(whole, 0, g), whole),
        "gather": (lambda g: dist.gather(sources[0], None if rank else blocks, 0, g), whole),
        "scatter": (lambda g: dist.scatter(part, None if rank else sources, 0, g), part),
        "all_gather": (lambda g: dist.all_gather(blocks, sources[0], g), whole),
        "all_gather_into_tensor": (
            lambda g: dist.all_gather_into_tensor(whole, sources[0], g),
            whole,
        ),
        "reduce_scatter": (lambda g: dist.reduce_scatter(part, sources, group=g), part),
        "reduce_scatter_tensor": (
            lambda g: dist.reduce_scatter_tensor(part, source, group=g),
            part,
        ),
        "all_to_all_single": (lambda g: dist.all_to_all_single(whole, source, group=g), whole),
        "send, there and back": (ping_pong, whole),
        "barrier": (dist.barrier, part),
    }


def slowest(run: Run, group: dist.ProcessGroup, calls: int) -> float:
    """The seconds of one call, on the rank that takes longest."""
    dist.barrier(group)
    began = time.perf_counter()
    for _ in range(calls):
        run(group)
    seconds = torch.tensor((time.perf_counter() - began) / calls)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def compare(run: Run, result: Tensor, groups: list[dist.ProcessGroup]) -> list[float]:
    """Checks that the groups give the same result, and gives each one's best time."""
    results = []
    for group in groups:
        result.copy_(torch.arange(len(result)) % 5 + dist.get_rank())
        run(group)
        results.append(result.clone())
    if not torch.equal(*results):
        raise SystemExit("farput's result differs from Gloo's")
    result.zero_()
    calls = [int(SECONDS_A_ROUND / slowest(run, group, 2)) + 2 for group in groups]
    rounds = [
        [slowest(run, *each) for each in zip(groups, calls, strict=True)] for _ in range(ROUNDS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bytes", type=int, nargs="+", default=[8, 8 << 10, 128 << 10, 1 << 20, 16 << 20]
    )
    parser.add_argument("--only", default="", help="a part of the collectives' names")
    options = parser.parse_args()
    # Otherwise the figures depend on whether the kernel happens to put two ranks on one core.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"]) % len(cores)]])
    dist.init_process_group("farput")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    table: dict[str, list[str]] = {}
    for size in options.bytes:
        for name, (run, result) in cases(size // 4).items():
            if options.only in name and not (name == "barrier" and name in table):
                ours, gloo = compare(run, result, groups)
                table.setdefault(name, []).append(f"{ours * 1e6:,.1f} / {gloo * 1e6:,.0f}")
    if dist.get_rank() == 0:
        print("| µs: farput / Gloo |", " | ".join(f"{size:,} B" for size in options.bytes), "|")
        for name, cells in table.items():
            print(f"| `{name}` |", " | ".join(cells), "|")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
