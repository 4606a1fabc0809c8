"""Importing this builds the CPU form of the kernels, so that processes forked later need not."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import ep_ranks  # noqa: F401 (the ranks inherit its imports too)
from farput.ep import Buffer


class TwoThreads:
    """What a buffer needs of an mpi4py communicator."""

    size, barrier, parts = 2, Barrier(2), [b"", b""]

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def allgather(self, mine: bytes) -> list[bytes]:
        self.parts[self.rank] = mine
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        return parts


def build(rank: int) -> None:
    for topology in ("auto", "network"):
        Buffer(None, 1 << 20, comm=TwoThreads(rank), settings={"topology": topology}).destroy()


with ThreadPoolExecutor(2) as threads:
    list(threads.map(build, range(2)))
