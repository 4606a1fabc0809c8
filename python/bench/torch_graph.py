"""Times an all-reduce in a CUDA graph, beside the same from C++. The ranks are threads on one GPU.

nvcc -Icapi/include python/bench/graph_peer.cpp -lfarput -o graph_peer
python python/bench/torch_graph.py ./graph_peer
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import farput.torch
import torch
import torch.distributed as dist

SIZES = [8 << 10, 256 << 10, 4 << 20, 64 << 20]
REPLAYS = 20


def calls_for(size: int) -> int:
    return min(max((1 << 28) // size, 4), 200)


def microseconds(
    groups: list[farput.torch.ProcessGroup], streams: list[torch.cuda.Stream], size: int
) -> float:
    """One call on `size` bytes of bfloat16, as graph_peer.cpp times it."""
    tensors = [torch.ones(size // 2, dtype=torch.bfloat16, device="cuda") for _ in groups]
    graphs = [torch.cuda.CUDAGraph() for _ in groups]
    for group, stream, tensor, graph in zip(groups, streams, tensors, graphs, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for nth in range(calls_for(size)):
                # Only one sum, so that the numbers do not overflow.
                dist.all_reduce(tensor, dist.ReduceOp.MAX if nth else dist.ReduceOp.SUM, group)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for replays, event in [(2, start), (REPLAYS, end)]:
        for _ in range(replays):
            for stream, graph in zip(streams, graphs, strict=True):
                with stream:
                    graph.replay()
        event.record(streams[0])
    torch.cuda.synchronize()
    if not all((tensor == float(len(groups)) ** (2 + REPLAYS)).all() for tensor in tensors):
        raise SystemExit("the sums are wrong")
    return float(start.elapsed_time(end)) * 1e3 / REPLAYS / calls_for(size)


def from_pytorch(ranks: int) -> list[float]:
    store, streams = dist.HashStore(), [torch.cuda.Stream() for _ in range(ranks)]
    first = torch.ones(ranks, 4, device="cuda")
    for stream in streams:
        # Streams that threads first use at the same moment may get one hardware queue.
        with stream:
            first.fill_(1)
        stream.synchronize()

    def join(rank: int) -> farput.torch.ProcessGroup:
        group = farput.torch.ProcessGroup(store, rank, ranks, timedelta(seconds=30))
        with streams[rank]:
            dist.all_reduce(first[rank], group=group)
        return group

    with ThreadPoolExecutor(ranks) as threads:
        groups = list(threads.map(join, range(ranks)))
        times = [microseconds(groups, streams, size) for size in SIZES]
        list(threads.map(farput.torch.ProcessGroup.shutdown, groups))
    return times


def main() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    print("| µs: PyTorch / C++ |", " | ".join(f"{size >> 10:,} KiB" for size in SIZES), "|")
    for ranks in (2, 4, 8):
        peer = subprocess.check_output([sys.argv[1], *map(str, [ranks, *SIZES])], text=True)
        cells = zip(from_pytorch(ranks), map(float, peer.split()), strict=True)
        print(
            f"| {ranks} ranks |", " | ".join(f"{ours:.2f} / {cpp:.2f}" for ours, cpp in cells), "|"
        )


if __name__ == "__main__":
    main()
