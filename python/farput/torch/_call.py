"""One collective, with the steps that only PyTorch can do: copying by strides, and scaling."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _torch
from ..errors import UnsupportedError

# A ReduceOp and its RedOpType both hash to the operator's number, which is the fastest way to it.
_OPS = {hash(op): name for name, op in ReduceOp.RedOpType.__members__.items()}


class Arguments(NamedTuple):
    """A collective as the program gave it. One that works in place has no `inputs`."""

    collective: str
    outputs: Sequence[Tensor]
    inputs: Sequence[Tensor] = ()
    op: ReduceOp | None = None
    root: int = 0
    splits: tuple[Sequence[int], Sequence[int]] | None = None


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether each tensor's memory holds just its values, in order, and autograd ignores it."""
    for tensor in tensors:
        if (
            type(tensor) is not Tensor
            or tensor.layout is not torch.strided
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


class Call:
    """A collective that is ready to run.

    Attributes:
        native: The part that communicates.
        needs_finish: Whether `finish` has anything to do after that.
    """

    __slots__ = ("_averaged", "_copies", "_size", "native", "needs_finish")

    def __init__(self, group: _torch.Group, rank: int, size: int, arguments: Arguments) -> None:
        collective, outputs, inputs, op, root, splits = arguments
        name = None if op is None else _OPS[hash(op)]
        is_coalesced = collective == "all_reduce" and len(outputs) > 1
        self.needs_finish = False
        if (
            name in ("AVG", "PREMUL_SUM")
            or is_coalesced
            or not (are_plain(outputs) and are_plain(inputs))
        ):
            self._size = size
            outputs, inputs = self._stage(arguments, name, is_coalesced, rank == root)
        self.native = _torch.Call(group, collective, outputs, inputs, name, root, splits)

    def _stage(
        self, arguments: Arguments, op: str | None, is_coalesced: bool, is_root: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Gives plain outputs and inputs, and notes what `finish` must do."""
        results = [unwrapped(tensor) for tensor in arguments.outputs]
        inputs = [plain(unwrapped(tensor)) for tensor in arguments.inputs]
        if is_coalesced:
            outputs = [plain(torch.cat([tensor.reshape(-1) for tensor in results]))]
        else:
            outputs = [plain(tensor) for tensor in results]

        # A sum of float16 may overflow where the average does not, so that divides first.
        divides_first = op == "AVG" and outputs[0].dtype is torch.float16
        if divides_first or op == "PREMUL_SUM":
            factor = 1 / self._size if divides_first else ReduceOp.__getstate__(arguments.op)[1]
            scaled = inputs or outputs
            scaled[:] = [(tensor * factor).to(tensor.dtype).view_as(tensor) for tensor in scaled]

        parts = outputs[0].split([each.numel() for each in results]) if is_coalesced else outputs
        if arguments.collective != ("broadcast" if is_root else "reduce"):
            self._averaged = outputs[0] if op == "AVG" and not divides_first else None
            self._copies = [
                pair for pair in zip(results, parts, strict=True) if pair[0] is not pair[1]
            ]
            self.needs_finish = self._averaged is not None or bool(self._copies)
        return outputs, inputs

    def finish(self) -> None:
        """Divides an average, and copies results to the program's tensors."""
        # The tensors may have been made in inference mode, by another thread.
        with torch.inference_mode():
            if (total := self._averaged) is not None:
                is_exact = total.is_floating_point() or total.is_complex()
                total.div_(self._size, rounding_mode=None if is_exact else "trunc")
            for result, part in self._copies:
                result.copy_(part.view(result.shape))
