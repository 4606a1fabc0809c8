"""Starting a job."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import _farput
from ._farput import Job
from .errors import StartError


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
            or a `timedelta`. None leaves a setting as it is.
    """
    if group is not None:
        if store is not None or rank is not None or size is not None:
            raise TypeError("argument 'group' gives the store, rank and size: leave those out")
        if not hasattr(group, "get_group_store"):
            raise TypeError("argument 'group' must be a process group that this rank is in")
        store, rank, size = group.get_group_store(), group.rank(), group.size()
    if store is None:
        return _farput.start_from_launcher(as_text({"rank": rank, "size": size, **settings}))
    if rank is None or size is None:
        raise TypeError("argument 'store' needs the arguments 'rank' and 'size'")
    return _farput.start_through(gather_in(store, rank, size), rank, size, as_text(settings))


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
