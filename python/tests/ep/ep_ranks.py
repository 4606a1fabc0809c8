"""Runs a test on several ranks, which are processes with a Gloo group, as in an engine.

They share GPU 0. Where PyTorch has no GPU, the kernels run on CPU threads.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, NoReturn

import pytest
import torch
import torch.distributed as dist
from farput.ep import Buffer

# Unlike `is_available`, this leaves the driver alone, so the process can still fork.
ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")

# Only a hang takes this many seconds.
PATIENCE = 600

# Before Python 3.12.8, a fork server does not get this process's `sys.path` for its imports.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)


@dataclass
class Rank:
    """What a test gets on each rank."""

    rank: int
    size: int
    group: dist.ProcessGroup
    _barrier: Barrier
    _parent: Connection
    _buffers: list[Buffer] = field(default_factory=list)

    def buffer(self, **options: Any) -> Buffer:  # noqa: ANN401
        """A buffer for both modes, which is destroyed after the test."""
        sizes = {"num_nvl_bytes": 1 << 20, "num_rdma_bytes": 32 << 20, "low_latency_mode": True}
        self._buffers.append(Buffer(self.group, **sizes | options))
        return self._buffers[-1]

    def synchronize(self) -> None:
        torch.get_device_module(DEVICE).synchronize()

    def meet(self) -> None:
        """Waits for every rank and its kernels. It uses no socket, so a rank may die next."""
        self.synchronize()
        self._barrier.wait(PATIENCE)

    def die(self) -> NoReturn:
        self._parent.send(None)
        os.kill(os.getpid(), signal.SIGKILL)
        raise AssertionError


def _serve(rank: int, size: int, store: str, barrier: Barrier, parent: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        module, name, arguments = parent.recv()
        me = Rank(rank, size, dist.group.WORLD, barrier, parent)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(me, **arguments)
            for buffer in me._buffers:
                buffer.destroy()
            parent.send(None)
        except BaseException:
            parent.send(f"rank {rank} of {size}: {traceback.format_exc()}")


class _Ranks:
    """Processes that run one test after another, since a GPU's are slow to start."""

    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__] if ON_GPU else ["ep_compiled"])
        self.folder, self.barrier = tempfile.TemporaryDirectory(), context.Barrier(size)
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, f"{self.folder.name}/store", self.barrier, theirs)
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, *test: object) -> None:
        for pipe in self.pipes:
            pipe.send(test)
        running = set(self.pipes)
        while running:
            ready = wait(running, PATIENCE)
            assert ready, f"ranks {sorted(map(self.pipes.index, running))} hang"
            failures = [failure for pipe in ready if (failure := pipe.recv())]
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)
            running -= set(ready)

    def end(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_idle: dict[int, _Ranks] = {}


def on_ranks(size: int, *, deadly: bool = False) -> Callable[[Callable[..., None]], Any]:
    """Makes a test of a function whose first argument is a `Rank`. In a `deadly` one, some die."""

    def decorate(case: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(case)
        def test(**arguments: object) -> None:
            ranks = _idle.pop(size, None) or _Ranks(size)
            try:
                ranks.run(case.__module__, case.__name__, arguments)
                if not deadly:
                    _idle[size] = ranks
            finally:
                if size not in _idle:
                    ranks.end()

        test.__signature__ = inspect.Signature([*inspect.signature(case).parameters.values()][1:])
        return test

    return decorate
