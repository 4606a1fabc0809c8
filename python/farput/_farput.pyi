# The docstrings are in python/src, and `help` shows them.

import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypeAlias, final

from typing_extensions import Buffer, CapsuleType

class _Dlpack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

_Memory: TypeAlias = _Dlpack | Buffer
_Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# A stream of PyTorch's or CuPy's, one that has `__cuda_stream__`, or a handle.
_Stream: TypeAlias = object
_Heap: TypeAlias = Literal["host", "device"]
_Compare: TypeAlias = Literal["==", "!=", "<", "<=", ">", ">="]
_Signal: TypeAlias = Literal["set", "add"]
_Atomic: TypeAlias = Literal["add", "set", "min", "max", "and", "or", "xor"]
_Reduction: TypeAlias = Literal["sum", "product", "min", "max", "and", "or", "xor"]
_Settings: TypeAlias = list[tuple[str, str]]
# An int or a float, as the array has. On a stream it is None.
_Number: TypeAlias = Any

__version__: str
FEATURES: tuple[str, ...]

@final
class Array:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def heap(self) -> _Heap: ...
    @property
    def address(self) -> int: ...
    def peer(self, pe: int) -> Array | None: ...
    def reshape(self, shape: _Shape) -> Array: ...
    def __len__(self) -> int: ...
    def __getitem__(
        self, index: SupportsIndex | slice | tuple[SupportsIndex | slice, ...], /
    ) -> Array: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
    def __array__(self, *args: object, **kwargs: object) -> Any: ...  # noqa: ANN401
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Team:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def pes(self) -> list[int]: ...
    def split(self, start: int, stride: int, size: int) -> Team | None: ...
    def split_2d(self, width: int) -> tuple[Team, Team]: ...

@final
class Device:
    @property
    def handle(self) -> bytes: ...
    @property
    def compiler_options(self) -> tuple[str, ...]: ...
    def address(self, array: _Memory) -> int: ...
    def team(self, team: Team) -> bytes: ...
    def quiet(self) -> None: ...
    def synchronize(self, stream: _Stream) -> None: ...

@final
class Job:
    @property
    def pe(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def backend(self) -> str | None: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def world(self) -> Team: ...
    @property
    def shared(self) -> Team: ...
    @property
    def failed_pes(self) -> list[int]: ...
    @property
    def _network_warning(self) -> str | None: ...
    def device(self) -> Device: ...
    def zeros(self, shape: _Shape, dtype: object, *, heap: _Heap | None = None) -> Array: ...
    def empty(self, shape: _Shape, dtype: object, *, heap: _Heap | None = None) -> Array: ...
    def free(self, array: Array) -> None: ...
    def put(
        self, to: _Memory, source: _Memory, pe: int, *, wait: bool = True, stream: _Stream = None
    ) -> None: ...
    def put_signal(
        self,
        to: _Memory,
        source: _Memory,
        signal: _Memory,
        value: int,
        pe: int,
        *,
        op: _Signal = "set",
        wait: bool = True,
        stream: _Stream = None,
    ) -> None: ...
    def signal(
        self, signal: _Memory, value: int, pe: int, *, op: _Signal = "set", stream: _Stream = None
    ) -> None: ...
    def get(
        self, into: _Memory, source: _Memory, pe: int, *, wait: bool = True, stream: _Stream = None
    ) -> None: ...
    def fence(self) -> None: ...
    def quiet(self, *, stream: _Stream = None) -> None: ...
    def atomic(
        self, word: _Memory, op: _Atomic, value: float, pe: int, *, stream: _Stream = None
    ) -> None: ...
    def fetch_atomic(
        self,
        word: _Memory,
        op: _Atomic,
        value: float,
        pe: int,
        *,
        out: _Memory | None = None,
        stream: _Stream = None,
    ) -> _Number: ...
    def compare_swap(
        self,
        word: _Memory,
        expected: float,
        value: float,
        pe: int,
        *,
        out: _Memory | None = None,
        stream: _Stream = None,
    ) -> _Number: ...
    def fetch(
        self, word: _Memory, pe: int, *, out: _Memory | None = None, stream: _Stream = None
    ) -> _Number: ...
    def wait_until(
        self,
        variable: _Memory,
        compare: _Compare,
        value: float,
        *,
        timeout: float | None = None,
        stream: _Stream = None,
    ) -> _Number: ...
    def test(self, variable: _Memory, compare: _Compare, value: float) -> bool: ...
    def barrier(
        self, *, team: Team | None = None, timeout: float | None = None, stream: _Stream = None
    ) -> None: ...
    def all_reduce(
        self,
        to: _Memory,
        source: _Memory | None = None,
        *,
        op: _Reduction = "sum",
        team: Team | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def reduce_scatter(
        self,
        to: _Memory,
        source: _Memory,
        *,
        op: _Reduction = "sum",
        team: Team | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def scan(
        self,
        to: _Memory,
        source: _Memory | None = None,
        *,
        op: _Reduction = "sum",
        exclusive: bool = False,
        team: Team | None = None,
    ) -> None: ...
    def broadcast(
        self,
        to: _Memory,
        source: _Memory | None = None,
        *,
        root: int,
        team: Team | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def all_gather(
        self, to: _Memory, source: _Memory, *, team: Team | None = None, stream: _Stream = None
    ) -> None: ...
    def all_to_all(
        self, to: _Memory, source: _Memory, *, team: Team | None = None, stream: _Stream = None
    ) -> None: ...
    def acknowledge_failure(self, pe: int) -> None: ...
    def shrink(self, left_out: Sequence[int] | None = None) -> tuple[Job, list[int | None]]: ...
    def finish(self) -> None: ...
    def leave(self) -> None: ...
    def fail(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Seat:
    def start(self, settings: _Settings) -> Job: ...

def seats(count: int) -> list[Seat]: ...
def start_from_launcher(settings: _Settings) -> Job: ...
def start_through(
    all_gather: Callable[[bytes], bytes], rank: int, size: int, settings: _Settings
) -> Job: ...
def leave_all(has_failed: bool) -> None: ...
