"""Collectives on the CPU. Asynchronous ones run on a thread, in the order of the calls."""

import threading
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from queue import SimpleQueue

import torch
from torch import Tensor
from torch.futures import Future

from ..errors import Error, TimedOutError
from ._call import Call
from ._errors import Naming
from ._work import DONE, Work


class Host:
    """Runs one group's collectives, one at a time."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        # A work stays in the queue until it has ended. Whoever holds `_turn` runs the first.
        self._queue: deque[Queued] = deque()
        self._turn = threading.Lock()
        self._wakes: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, call: Call, results: Sequence[Tensor], is_async: bool) -> Work:
        if not is_async and not self._queue:
            try:
                call.run(0)
            except Error as error:
                raise self._naming(error) from None
            return DONE
        work = Queued(self, call, results)
        self._queue.append(work)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="farput-torch", daemon=True)
            self._thread.start()
        if threading.get_ident() == self._thread.ident:
            # A future's callback is calling. If it waited, no thread would be left to run this.
            while not work.has_ended:
                self.run_first(blocking=True)
        self._wakes.put(True)
        if not is_async:
            work.wait()
        return work

    def run_first(self, blocking: bool, unless_ended: "Queued | None" = None) -> bool:
        """Runs the first work in the queue. Returns False if it is another thread's turn."""
        if not self._turn.acquire(blocking):
            return False
        try:
            if not self._queue or (unless_ended is not None and unless_ended.has_ended):
                return True
            work, error = self._queue[0], None
            try:
                work.call.run(0)
            except BaseException as caught:
                error = self._naming(caught) if isinstance(caught, Error) else caught
            self._queue.popleft()
            work.end(error)
        finally:
            self._turn.release()
        work.tell_futures()
        if error is not None and not isinstance(error, Exception):
            raise error
        return True

    def _serve(self) -> None:
        while self._wakes.get():
            self.run_first(blocking=True)

    def close(self) -> None:
        """Waits for the queued collectives, and ends the thread."""
        if self._thread is not None:
            self._wakes.put(False)
            self._thread.join()


class Queued(Work):
    """A collective in the queue."""

    def __init__(self, host: Host, call: Call, results: Sequence[Tensor]) -> None:
        super().__init__(results)
        self.call = call
        self.has_ended = False
        self._host = host
        self._error: BaseException | None = None
        self._futures: list[Future[None]] = []
        self._running = threading.Lock()
        self._running.acquire()

    def end(self, error: BaseException | None) -> None:
        self._error, self.has_ended = error, True
        del self.call
        self._running.release()

    def tell_futures(self) -> None:
        while True:
            try:
                future = self._futures.pop()
            except IndexError:
                return
            future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # Running it here is faster than waking another thread, but could not time out.
        while not (self.has_ended or timeout) and self._host.run_first(False, self):
            pass
        if not self.has_ended:
            if not self._running.acquire(timeout=timeout.total_seconds() if timeout else -1):
                raise TimedOutError(f"the collective has not ended after {timeout}")
            self._running.release()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.has_ended

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Future[list[Tensor]]:
        ended: Future[None] = torch.futures.Future()
        # DDP reads the future from C++, which sees an error only if a callback has raised it.
        future = ended.then(lambda _: self.wait() and self.result())
        self._futures.append(ended)
        if self.has_ended:
            self.tell_futures()
        return future
