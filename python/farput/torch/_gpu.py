"""Collectives on a GPU: on the current stream, or on the group's own if they are asynchronous."""

import ctypes
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.futures import Future

from .. import _torch
from ..errors import Error, TimedOutError, UnsupportedError
from ._call import Call
from ._errors import Naming
from ._work import DONE, Work

# The seconds between two looks of the watchdog.
_WATCH_PERIOD = 1.0


class Gpu:
    """Queues one group's collectives, so that no two run at once."""

    def __init__(self, group: _torch.Group, naming: Naming, number: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a group's first collective on a GPU allocates memory, which a graph cannot "
                "capture: run one before the capture"
            )
        self.number = number
        self.own_stream = torch.cuda.Stream(number, priority=-1)
        try:
            group.connect(number)
        except Error as error:
            raise naming(error) from None
        self._group, self._naming = group, naming
        self._fork = torch.cuda.Event()
        # The stream of the last collective, and its handle.
        self._last, self._last_handle = self.own_stream, self.own_stream.cuda_stream
        self._current = (self._last_handle, self._last)
        self._has_raised = False
        self._closed = threading.Event()
        thread = threading.current_thread()
        threading.Thread(
            target=self._watch, args=[thread], name="farput-watchdog", daemon=True
        ).start()

    def start(self, call: Call, results: Sequence[Tensor], is_async: bool) -> Work:
        try:
            if not is_async:
                if torch._C._cuda_getCurrentRawStream(self.number) != self._last_handle:
                    self._switch_to(self.current_stream())
                call.run(self._last_handle)
                return DONE
            self._fork.record(self.current_stream())
            self._fork.wait(self.own_stream)
            if self._last is not self.own_stream:
                self._switch_to(self.own_stream)
            if isinstance(call, _torch.Call):
                call.run(self._last_handle)
            else:
                with self.own_stream:
                    call.run(self._last_handle)
        except Error as error:
            raise self._reported(error) from None
        return OnOwnStream(self, call, results)

    def current_stream(self) -> torch.cuda.Stream:
        """It is remembered, since making the object takes longer than a launch."""
        handle, stream = self._current
        if torch._C._cuda_getCurrentRawStream(self.number) != handle:
            stream = torch.cuda.current_stream(self.number)
            self._current = (stream.cuda_stream, stream)
        return stream

    def _switch_to(self, stream: torch.cuda.Stream) -> None:
        # A capture cannot wait for work outside it. It begins by synchronising the device.
        if _is_capturing(stream) == _is_capturing(self._last):
            stream.wait_stream(self._last)
        self._last, self._last_handle = stream, stream.cuda_stream

    def _reported(self, error: Error) -> BaseException:
        self._has_raised |= error.loss != "call"
        return self._naming(error)

    def check(self) -> None:
        """Raises what has gone wrong in the kernels that have run."""
        try:
            self._group.check(self.number)
        except Error as error:
            raise self._reported(error) from None

    def synchronize(self) -> None:
        """Waits for the collectives that are queued, and for the current stream."""
        self._last.synchronize()
        self.current_stream().synchronize()

    def _watch(self, thread: threading.Thread) -> None:
        """Raises a kernel's failure in `thread`, if no call of the program's has done so by now.

        A stream goes on after such a failure, so a program that only replays graphs would otherwise
        go on with wrong numbers.
        """
        while not self._closed.wait(_WATCH_PERIOD):
            try:
                self._group.check(self.number)
            except Error as error:
                if not self._closed.wait(_WATCH_PERIOD) and not self._has_raised:
                    _raise_in(
                        thread if thread.is_alive() else threading.main_thread(),
                        self._reported(error),
                    )
                return

    def close(self) -> BaseException | None:
        """Waits for the kernels. Returns their failure, unless it has been raised already."""
        self._closed.set()
        self.synchronize()
        try:
            self._group.check(self.number)
        except Error as error:
            return None if self._has_raised else self._reported(error)
        return None


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with stream:
        return bool(torch.cuda.is_current_stream_capturing())


def _raise_in(thread: threading.Thread, error: BaseException) -> None:
    """Raises `error` in another thread. Python takes only a class, and gives it no arguments."""

    def initialize(self: BaseException) -> None:
        self.args = error.args
        vars(self).update(vars(error))

    kind = type(
        type(error).__name__, (type(error),), {"__init__": initialize, "__module__": "farput"}
    )
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(kind)
    )


class OnOwnStream(Work):
    """An asynchronous collective. It keeps its tensors from being reused until it is waited for."""

    def __init__(self, gpu: Gpu, call: Call, results: Sequence[Tensor]) -> None:
        super().__init__(results)
        self._gpu, self._in_use = gpu, call.tensors
        self._ended = torch.cuda.Event()
        self._ended.record(gpu.own_stream)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream wait. With a timeout, the host waits too."""
        self._ended.wait(self._gpu.current_stream())
        self._in_use = []
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._ended.query():
                if time.monotonic() > deadline:
                    raise TimedOutError(f"the collective has not ended after {timeout}")
                time.sleep(1e-4)
        self._gpu.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._ended.query())

    def exception(self) -> BaseException | None:
        try:
            self._gpu.check()
        except Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        """Waiting for it makes the waiter's stream wait for the group's."""
        future: Future[list[Tensor]] = torch.futures.Future(devices=[self._gpu.number])
        with self._gpu.own_stream:
            future.set_result(self.result())
        return future

    def __del__(self) -> None:
        for tensor in self._in_use:
            tensor.record_stream(self._gpu.own_stream)
