"""The handles that calls return."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import _torch
from ..errors import Error, UnsupportedError
from ._errors import Naming


class Work(dist.Work):  # type: ignore[misc]
    """What all handles share. A timeout of zero is PyTorch's way to give none."""

    def __init__(self, results: Sequence[Tensor]) -> None:
        dist.Work.__init__(self)
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return list(self._results)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Future[list[Tensor]]:
        raise UnsupportedError("this handle has no future: call its wait()")


# What a call that is not asynchronous returns: it has ended, or is queued on the current stream.
DONE = Work(())


class Several(Work):
    """The calls that were made while coalescing."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work.result()])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


class Message(Work):
    """A send or a receive. `copy` has a receive's tensor and the buffer that stands in for it."""

    def __init__(
        self,
        request: _torch.Request,
        naming: Naming,
        tensor: Tensor,
        copy: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__([tensor])
        self._request, self._naming, self._copy = request, naming, copy

    def _finish(self, timeout: timedelta | None = None) -> int:
        try:
            rank = self._request.wait(timeout or None)
        except Error as error:
            raise self._naming(error) from None
        if self._copy is not None:
            (tensor, buffer), self._copy = self._copy, None
            with torch.inference_mode():
                tensor.copy_(buffer, non_blocking=True)
        return rank

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(timeout)
        return True

    def exception(self) -> BaseException | None:
        try:
            if self._request.has_ended():
                self._finish()
        except Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        has_ended = self._request.has_ended()
        self.exception()  # This also makes the copy.
        return has_ended

    def source_rank(self) -> int:
        return self._finish()

    _source_rank = source_rank
