from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from ._farput import Job

class Group:
    def __new__(cls, job: Job) -> Group:
        """Makes the host's communicator. All PEs of the job call it."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def connect(self, gpu: int) -> None:
        """Makes the GPU's communicator. All PEs of the job call it."""

    def check(self, gpu: int) -> None:
        """Raises what has gone wrong in that communicator's kernels."""

    def first_failure(self) -> int | None:
        """The PE that failed first, if one has."""

    def send(self, tensor: object, rank: int, tag: int) -> Request: ...
    def receive(self, tensor: object, rank: int | None, tag: int) -> Request: ...
    def disconnect(self) -> None:
        """Frees the GPU's communicator, once the other PEs call this. Its kernels have ended."""

class Request:
    def has_ended(self) -> bool: ...
    def wait(self, timeout: timedelta | None) -> int:
        """Returns the other PE's number."""

class Call:
    def __new__(
        cls,
        group: Group,
        collective: str,
        outputs: Sequence[object],
        inputs: Sequence[object],
        op: str | None,
        root: int,
        splits: tuple[Sequence[int], Sequence[int]] | None,
    ) -> Call:
        """Checks a collective on contiguous tensors, and copies inputs that it would overwrite."""

    @property
    def gpu(self) -> int | None:
        """The number of the GPU that its tensors are on."""

    @property
    def tensors(self) -> list[Any]:
        """The tensors that it reads and writes."""

    def run(self, stream: int) -> None:
        """Runs it on the host, or queues it on `stream` if its tensors are on a GPU."""
