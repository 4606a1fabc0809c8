"""Times the package's calls beside the same calls from Rust.

    cargo build --release --package farput-python --example python_floor
    python python/bench/calls.py target/release/examples/python_floor [--gpu]

It needs NumPy and PyTorch. The host's calls are between two processes. With --gpu, it times how
long one PE takes to queue a call on a stream.
"""

import itertools
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable

import farput
import numpy as np
import torch


def time(
    job: farput.Job,
    name: str,
    repeats: int,
    call: Callable[[], object],
    after: Callable[[], object] = lambda: None,
) -> None:
    """Prints the median time of a call. `after` follows each batch, outside the timing."""
    times = []
    for _ in range(9):
        job.barrier()
        times.append(timeit.timeit(call, number=repeats) / repeats)
        after()
    if job.pe == 0:
        print(f"{name}\t{statistics.median(times) * 1e9:.0f}")


def copies(job: farput.Job, size: str, count: int, repeats: int) -> None:
    array, total, other = job.zeros(count, "float32"), job.zeros(count, "float32"), 1 - job.pe
    local, tensor = np.ones(count, "float32"), torch.full([count], 2.0)
    time(job, f"put, {size}", repeats, lambda: job.put(array, local, other))
    time(job, f"put, {size}: from PyTorch", repeats, lambda: job.put(array, tensor, other))
    time(job, f"get, {size}", repeats, lambda: job.get(local, array, other))
    time(job, f"all_reduce, {size}", repeats, lambda: job.all_reduce(total, array))
    assert (local == 2).all() and (np.asarray(total) == 4).all()


def on_host(job: farput.Job) -> None:
    copies(job, "8 B", 2, 10_000)
    copies(job, "16 MiB", 4 << 20, 3)
    words, other, turns = job.zeros(2, "uint64"), 1 - job.pe, itertools.count(1)
    counter, flag = words[0], words[1]

    def exchange() -> None:
        job.signal(flag, turn := next(turns), other)
        job.wait_until(flag, ">=", turn)

    time(job, "fetch_atomic", 10_000, lambda: job.fetch_atomic(counter, "add", 1, other))
    time(job, "quiet", 10_000, job.quiet)
    time(job, "barrier", 10_000, job.barrier)
    time(job, "signal and wait_until", 10_000, exchange)
    assert np.asarray(words).tolist() == [90_000, 90_000]


def on_stream(job: farput.Job) -> None:
    device, stream, name = job.device(), torch.cuda.Stream(), "put on a stream, 8 B"
    to, source = job.zeros(2, "float32"), job.zeros(2, "float32")

    def wait() -> None:
        device.synchronize(stream)

    with torch.cuda.stream(stream):
        tensor = torch.ones(2, device="cuda")
        time(job, name, 200, lambda: job.put(to, source, 0, stream=stream), wait)
        time(job, f"{name}: from PyTorch", 200, lambda: job.put(to, tensor, 0, stream=stream), wait)
        assert torch.from_dlpack(to).tolist() == [1, 1]


def measure(*program: str) -> dict[str, int]:
    count, heap = ("1", "device") if "--gpu" in sys.argv else ("2", "host")
    command, environment = ["farput", "run", "-n", count, *program], {"FARPUT_HEAP": heap}
    lines = subprocess.check_output(command, text=True, env=os.environ | environment).splitlines()
    return {name: int(ns) for name, ns in (line.split("\t") for line in lines)}


if sys.argv[1] == "--as-pe":
    with farput.start() as job:
        (on_host if job.size == 2 else on_stream)(job)
else:
    rust = measure(sys.argv[1])
    print(f"{'ns for each call':36}{'Python':>10}{'Rust':>10}{'Added':>10}")
    for name, ns in measure(sys.executable, __file__, "--as-pe").items():
        floor = rust[name.partition(":")[0]]
        print(f"{name:36}{ns:10}{floor:10}{ns - floor:10}")
