"""Starting a job."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from . import _farput
from ._farput import Job
from ._installation import warn_of_slow_network
from .errors import FailedElsewhereError, PeerGoneError, StartError

T = TypeVar("T")


def start(
    *,
    group: Any = None,  # noqa: ANN401
    store: Any = None,  # noqa: ANN401
    rank: int | None = None,
    size: int | None = None,
    **settings: object,
) -> Job:
    """Joins a job, and returns this PE's part in it.

    By default the job is the one that a launcher has started, such as `farput run`, `torchrun`,
    `mpirun` or `srun`. With no launcher it has one PE.

    Args:
        group: A PyTorch process group of any backend, whose members all make this call. A PE's
            number is its rank there.
        store: A `torch.distributed.Store` that all PEs reach. It carries the job's secret.
        rank: With `store`, this PE's number.
        size: With `store`, how many PEs there are.
        **settings: Each wins over the environment variable of that name, and takes the same
            values: `heap_size="4 GiB"` is `FARPUT_HEAP_SIZE`. A time may be a number of seconds
            or a `timedelta`. None leaves a setting as it is. `job_name` keeps apart jobs that the
            same processes start at once. With `platform="cpu"`, host memory stands in for a GPU's.
    """
    if group is not None:
        if store is not None or rank is not None or size is not None:
            raise TypeError("argument 'group' gives the store, rank and size: leave those out")
        if not hasattr(group, "get_group_store"):
            raise TypeError("argument 'group' must be a process group that this rank is in")
        store, rank, size = group.get_group_store(), group.rank(), group.size()
    if store is None:
        job = _farput.start_from_launcher(as_text({"rank": rank, "size": size, **settings}))
    elif not hasattr(store, "check"):
        raise TypeError("argument 'store' must be a torch.distributed.Store")
    elif rank is None or size is None:
        raise TypeError("argument 'store' needs the arguments 'rank' and 'size'")
    else:
        job = _farput.start_through(gather_in(store, rank, size), rank, size, as_text(settings))
    warn_of_slow_network(job._network_warning)
    return job


def spawn(count: int, pe: Callable[[Job], T], **settings: object) -> list[T]:
    """Runs `pe` on `count` threads, each a PE of one job, and returns their results in PE order.

    A PE that returns has left, and the others go on without it. One that raises has failed, so
    that none waits for it, and the first such exception is raised here. Ctrl-C fails them all.
    The settings are those of `start`.

    For more than two PEs it sets CUDA_DEVICE_MAX_CONNECTIONS unless that is set, so that no PE's
    kernel is queued behind another's that waits. CUDA reads it as it starts.
    """
    seats, texts = _farput.seats(count), as_text(settings)
    if count > 2:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    jobs: dict[int, Job] = {}
    results: dict[int, T] = {}
    raised: list[BaseException] = []
    is_stopped = threading.Event()
    ended = threading.Semaphore(0)

    def run(rank: int) -> None:
        try:
            jobs[rank] = job = seats[rank].start(texts)
            if is_stopped.is_set():
                job.fail()
            results[rank] = pe(job)
            job.leave()
        except BaseException as error:
            raised.append(error)
            if rank in jobs:
                jobs[rank].fail()
        finally:
            ended.release()

    try:
        for rank in range(count):
            threading.Thread(target=run, args=[rank], name=f"PE {rank}", daemon=True).start()
        for _ in range(count):
            ended.acquire()
    except BaseException:
        is_stopped.set()
        # Without its seat, a thread that never started ends the others' start-up.
        seats.clear()
        for job in list(jobs.values()):
            job.fail()
        raise
    if raised:
        # An error that only names another PE is not the cause.
        raise min(raised, key=lambda error: isinstance(error, PeerGoneError | FailedElsewhereError))
    return [results[rank] for rank in range(count)]


@atexit.register
def leave_open_jobs() -> None:
    # Python keeps an exception that has ended the program, or an interactive statement.
    _farput.leave_all(has_failed=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def as_text(settings: dict[str, object]) -> list[tuple[str, str]]:
    def text(value: object) -> str:
        if isinstance(value, timedelta):
            value = value.total_seconds()
        if isinstance(value, list | tuple | range):
            return ",".join(map(str, value))
        return f"{value:f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)

    return [(name, text(value)) for name, value in settings.items() if value is not None]


def gather_in(store: Any, rank: int, size: int) -> Callable[[bytes], bytes]:  # noqa: ANN401
    """An all-gather through a store. Each has keys of its own, so a store serves many jobs."""

    def all_gather(mine: bytes) -> bytes:
        turn = store.add(f"farput/turns/{rank}", 1)
        keys = [f"farput/{turn}/{pe}" for pe in range(size)]
        store.set(keys[rank], mine)
        # Ctrl-C would not end the store's own wait.
        began = time.monotonic()
        while not store.check(keys):
            waited = time.monotonic() - began
            if waited > store.timeout.total_seconds() > 0:
                late = [pe for pe, key in enumerate(keys) if not store.check([key])]
                if late:
                    message = f"PEs {late} did not reach the store within {store.timeout}"
                    raise StartError(message, late[0], "job")
            time.sleep(min(waited / 8, 0.05))
        return b"".join(store.get(key) for key in keys)

    return all_gather
