"""Events, and the stream that each of a buffer's calls runs on.

On the CPU a call has ended when it returns, so there all of this does nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def _tensors_in(results: object) -> Iterator[Tensor]:
    if isinstance(results, Tensor):
        yield results
    elif isinstance(results, tuple):
        for each in results:
            yield from _tensors_in(each)


class EventHandle:
    """A CUDA event, which is recorded on the current stream when this is made."""

    # The event of a call keeps that call's tensors from being reused until the caller's stream has
    # waited for it.
    _caller: Any = None
    _inputs: object = None
    _results: object = None

    def __init__(self, stream: Any = None) -> None:  # noqa: ANN401
        if stream is None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream()
        self._event = None if stream is None else stream.record_event()

    def current_stream_wait(self) -> None:
        """Makes the current stream wait for the event."""
        if self._event is not None:
            self._wait_on(torch.cuda.current_stream(self._event.device))

    def _wait_on(self, stream: Any) -> None:  # noqa: ANN401
        stream.wait_event(self._event)
        for tensor in _tensors_in(self._results):
            tensor.record_stream(stream)
        if self._caller is not None and stream == self._caller:
            self._caller = self._inputs = self._results = None

    def __del__(self) -> None:
        if self._caller is not None:
            self._caller.wait_event(self._event)


class EventOverlap:
    """The end of a call. As a context manager, it makes the current stream wait on leaving.

    Attributes:
        event: The `EventHandle`, or None if the call was not asynchronous.
        extra_tensors: Anything that should live as long as this does.
    """

    def __init__(self, event: EventHandle | None = None, extra_tensors: object = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self) -> None:
        """Makes the current stream wait until the call has ended."""
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()


class Streams:
    """Chooses each call's stream, and keeps a buffer's calls in order across streams."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.index
        self.own: Any = None if self._gpu is None else torch.cuda.Stream(device, priority=-1)
        # The stream of the latest call, and its address.
        self.last, self._address = self.own, self.own.cuda_stream if self.own is not None else 0

    def current(self) -> int:
        """Readies the current stream for a call, and returns its address."""
        # The public `current_stream` would take as long as the launch.
        if self._gpu is None or torch._C._cuda_getCurrentRawStream(self._gpu) == self._address:
            return self._address
        return self.use(torch.cuda.current_stream(self._gpu))

    def use(self, stream: Any) -> int:  # noqa: ANN401
        """Readies `stream` for a call, and returns its address."""
        if stream is not self.last:
            # A graph can neither wait for work outside it, nor be waited for.
            if _is_capturing(stream) == _is_capturing(self.last):
                stream.wait_stream(self.last)
            self.last, self._address = stream, stream.cuda_stream
        return self._address

    def is_capturing(self) -> bool:
        return self._gpu is not None and torch.cuda.is_current_stream_capturing()

    def run(
        self,
        call: Callable[..., T],
        inputs: tuple[object, ...],
        is_async: bool,
        previous: EventOverlap | None = None,
    ) -> tuple[T, EventOverlap]:
        """Makes `call(stream, *inputs)`, after `previous` or else the current stream's work."""
        start = previous.event if previous is not None else None
        if self._gpu is None or not (is_async or start):
            return call(self.current(), *inputs), EventOverlap(EventHandle() if is_async else None)

        caller = torch.cuda.current_stream(self._gpu)
        if start:
            # Work that the caller has queued since `start` may still use memory that it has freed,
            # so the results must not come from the caller's pool.
            self.own.wait_event(start._event)
            with torch.cuda.stream(self.own):
                results = call(self.use(self.own), *inputs)
        else:
            self.own.wait_stream(caller)
            results = call(self.use(self.own), *inputs)
        end = EventHandle(self.own)
        end._caller, end._inputs, end._results = caller, inputs, results
        if not is_async:
            end._wait_on(caller)
        return results, EventOverlap(end if is_async else None)


def _is_capturing(stream: Any) -> bool:  # noqa: ANN401
    with torch.cuda.stream(stream):
        return bool(torch.cuda.is_current_stream_capturing())
