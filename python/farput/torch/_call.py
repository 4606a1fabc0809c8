"""One collective, with the steps that only PyTorch can do: copying by strides, and scaling."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _torch
from ..errors import UnsupportedError

# A ReduceOp and its RedOpType both hash to the operator's number, which is the fastest way to it.
_OPS = {hash(op): name for name, op in ReduceOp.RedOpType.__members__.items()}
_SCALED = {"AVG", "PREMUL_SUM"}


Splits: TypeAlias = tuple[Sequence[int], Sequence[int]]


class Call(Protocol):
    """A collective that is ready to run. `_torch.Call` says what its members mean."""

    @property
    def gpu(self) -> int | None: ...
    @property
    def tensors(self) -> list[Tensor]: ...
    def run(self, stream: int, /) -> None: ...


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether each tensor's memory holds just its values, in order, and autograd ignores it."""
    for tensor in tensors:
        if (
            type(tensor) is not Tensor
            or not tensor.is_contiguous()
            or tensor.requires_grad
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return False
    return True


def unwrapped(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor, whose changes autograd does not see."""
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("farput takes only dense tensors: make this one dense first")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise UnsupportedError(f"farput cannot take a {type(tensor).__name__}: give its local data")
    return tensor.data.as_subclass(Tensor)


def plain(tensor: Tensor) -> Tensor:
    """An unwrapped tensor itself if it is plain, and otherwise a plain copy."""
    return tensor.contiguous().resolve_conj().resolve_neg()


def prepare(
    group: _torch.Group,
    collective: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor] = (),
    op: ReduceOp | None = None,
    root: int = 0,
    splits: Splits | None = None,
) -> Call:
    """Checks a collective. One that works in place has no `inputs`."""
    name = None if op is None else _OPS[hash(op)]
    for tensor in (*outputs, *inputs):
        if type(tensor) is not Tensor:
            break
    else:
        try:
            if name not in _SCALED:
                return _torch.Call(group, collective, outputs, inputs, name, root, splits)
        except (TypeError, ValueError):
            pass  # Either a tensor is not plain, or this is raised again below.
    return Staged(group, collective, outputs, inputs, op, root, splits)


class Staged:
    """A collective on copies of some tensors, or one that scales. Several tensors in an all-reduce
    are joined. On a GPU, it must run on the current stream."""

    def __init__(
        self,
        group: _torch.Group,
        collective: str,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
        op: ReduceOp | None = None,
        root: int = 0,
        splits: Splits | None = None,
    ) -> None:
        name = None if op is None else _OPS[hash(op)]
        results = [unwrapped(tensor) for tensor in outputs]
        inputs = [plain(unwrapped(tensor)) for tensor in inputs]
        is_joined = collective == "all_reduce" and len(results) > 1
        if is_joined:
            outputs = [plain(torch.cat([tensor.reshape(-1) for tensor in results]))]
        else:
            outputs = [plain(tensor) for tensor in results]

        # A sum of float16 may overflow where the average does not, so that divides first.
        divides_first = name == "AVG" and outputs[0].dtype is torch.float16
        if divides_first or name == "PREMUL_SUM":
            factor = 1 / group.size if divides_first else ReduceOp.__getstate__(op)[1]
            scaled = inputs or outputs
            scaled[:] = [(tensor * factor).to(tensor.dtype).view_as(tensor) for tensor in scaled]

        self._call = _torch.Call(group, collective, outputs, inputs, name, root, splits)
        self.gpu, self.tensors = self._call.gpu, self._call.tensors + results
        parts = outputs[0].split([each.numel() for each in results]) if is_joined else outputs
        receives = collective != ("broadcast" if group.rank == root else "reduce")
        self._averaged = outputs[0] if receives and name == "AVG" and not divides_first else None
        self._size = group.size
        pairs = zip(results, parts, strict=True)
        self._copies = [(result, part) for result, part in pairs if receives and result is not part]

    def run(self, stream: int) -> None:
        self._call.run(stream)
        # The tensors may have been made in inference mode, by another thread.
        with torch.inference_mode():
            if (total := self._averaged) is not None:
                is_exact = total.is_floating_point() or total.is_complex()
                total.div_(self._size, rounding_mode=None if is_exact else "trunc")
            for result, part in self._copies:
                result.copy_(part.view(result.shape))


class Chain:
    """Coalesced collectives, which run one after another."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self.gpu = calls[0].gpu if calls else None
        self.tensors = [tensor for call in calls for tensor in call.tensors]
        if any(call.gpu != self.gpu for call in calls):
            raise ValueError("coalesced tensors must all be on one device")

    def run(self, stream: int) -> None:
        for call in self._calls:
            call.run(stream)
