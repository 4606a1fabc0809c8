from torch import Tensor, device

from ._farput import Job

_Maybe = Tensor | None
_Handle = tuple[Tensor, Tensor, Tensor, Tensor, tuple[int, int, int]]

class Buffer:
    def __init__(
        self,
        job: Job,
        device: device,
        sizes: tuple[int, int],
        low_latency: bool,
        shrink: bool,
        timeout: float | None,
        multiprocessors: int | None,
    ) -> None: ...
    @property
    def job(self) -> Job: ...
    def check(self) -> None: ...
    def quiet(self) -> None: ...
    def raw(self) -> tuple[int, int]: ...
    def route_words(self) -> int: ...
    def barrier(self, stream: int) -> None: ...
    def set_mask(self, stream: int, rank: int, mask: bool) -> None: ...
    def query_masks(self, stream: int, status: Tensor) -> None: ...
    def clear_masks(self, stream: int) -> None: ...

class Dispatched: ...

class Sent:
    def receive(self, stream: int) -> None: ...

def low_latency_bytes(max_tokens: int, hidden: int, ranks: int, experts: int) -> int: ...
def normal_bytes(row_bytes: int, ranks: int, multiprocessors: int) -> int: ...
def next_combine_buffer(buffer: Buffer, handle: Dispatched) -> int: ...
def low_latency_dispatch(
    stream: int,
    buffer: Buffer,
    inputs: tuple[Tensor, Tensor],
    shape: tuple[int, int],
    statistics: tuple[_Maybe, _Maybe],
    format: tuple[bool, bool, bool],
    only_send: bool,
) -> tuple[tuple[Tensor, _Maybe, Tensor, Tensor, Tensor], Dispatched, Sent | None]: ...
def low_latency_combine(
    stream: int,
    buffer: Buffer,
    inputs: tuple[Tensor, Tensor, Tensor],
    handle: Dispatched,
    outputs: tuple[_Maybe, _Maybe],
    zero_copy: bool,
    only_send: bool,
) -> tuple[Tensor, Sent | None]: ...
def layout(
    stream: int, buffer: Buffer, topk_idx: Tensor, experts: int
) -> tuple[Tensor, Tensor, Tensor]: ...
def plan(
    stream: int,
    buffer: Buffer,
    x: Tensor,
    layout: tuple[_Maybe, _Maybe, _Maybe],
    worst: int,
    multiprocessors: int,
) -> tuple[_Handle, list[int]]: ...
def dispatch(
    stream: int,
    buffer: Buffer,
    handle: _Handle,
    x: Tensor,
    x_scales: _Maybe,
    topk_idx: _Maybe,
    topk_weights: _Maybe,
) -> tuple[Tensor, _Maybe, _Maybe, _Maybe]: ...
def combine(
    stream: int,
    buffer: Buffer,
    handle: _Handle,
    x: Tensor,
    topk_weights: _Maybe,
    biases: tuple[_Maybe, _Maybe],
) -> tuple[Tensor, _Maybe]: ...
