"""The process group. Its methods have the names and arguments by which PyTorch calls them."""

import atexit
import contextlib
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._start import start
from ..errors import Error, UnsupportedError
from ._call import Call, Chain, Staged, are_plain, plain, prepare, unwrapped
from ._errors import Naming
from ._gpu import Gpu
from ._host import Host
from ._work import Message, Several, Work

NAME = "farput"

Tensors: TypeAlias = Sequence[Tensor]

# One of PyTorch's classes of options. A direct call may give a ReduceOp or a root in its place.
Options: TypeAlias = object

_open_groups: list["ProcessGroup"] = []
os.register_at_fork(after_in_child=_open_groups.clear)


def _op(opts: Options) -> dist.ReduceOp:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Options) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _only(tensors: Tensor | Tensors) -> Tensors:
    """PyTorch wraps each tensor in a list, from the time when a rank could have several GPUs."""
    if type(tensors) is list and len(tensors) == 1:
        return tensors
    if not isinstance(tensors, Tensor):
        raise UnsupportedError("each rank gives one tensor, or a list of one")
    return [tensors]


def _list(tensors: Tensors | Sequence[Tensors]) -> Tensors:
    """It wraps a list of tensors likewise."""
    return tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """What `init_process_group("farput")` and `new_group` make. All its ranks make it together.

    Make one directly for ranks that are threads, with a `torch.distributed.HashStore`.

    Args:
        store: A store that all its ranks reach, and no other group uses.
        rank: This rank, within the group.
        size: How many ranks it has.
        timeout: The deadline of every wait. FARPUT_TIMEOUT wins over PyTorch's default.
        ranks: Each rank's number in the default group, by which errors name it.
    """

    # PyTorch asks a group's backend for these.
    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        ranks: Sequence[int] | None = None,
    ) -> None:
        super().__init__(rank, size)
        self._store = store
        is_default = timeout == dist.default_pg_timeout
        deadlines = {
            name: timeout
            for name in ("timeout", "start_timeout")
            if not (is_default and os.environ.get(f"FARPUT_{name.upper()}"))
        }
        # No call uses the heap.
        self._job = start(
            store=store, rank=rank, size=size, heap="host", heap_size="1 MiB", **deadlines
        )
        self._native = _torch.Group(self._job)
        self._name = ""
        world = dist.group.WORLD if ranks else None
        self._naming = Naming(ranks or range(size), getattr(world, "_native", None))
        self._host = Host(self._naming)
        self._gpu: Gpu | None = None
        self._coalesced: list[Work] | None = None
        _open_groups.append(self)

    def _start(self, call: Call, results: Tensors, opts: Options) -> Work:
        is_async = getattr(opts, "asyncOp", True)
        if (gpu := call.gpu) is None:
            work = self._host.start(call, results, is_async)
        else:
            if self._gpu is None:
                self._gpu = Gpu(self._native, self._naming, gpu)
            work = self._gpu.start(call, results, is_async)
        return work if self._coalesced is None else self._coalesce(work)

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensors = _only(tensors)
        return self._start(
            prepare(self._native, "all_reduce", tensors, (), _op(opts)), tensors, opts
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor)
        calls: list[Call] = [
            Staged(self._native, "all_reduce", alike, (), _op(opts)) for alike in by_type.values()
        ]
        return self._start(Chain(calls), tensors, opts)

    def reduce(self, tensors: Tensors, opts: Options = None, op: Options = None) -> Work:
        tensors, op = _only(tensors), _op(op if isinstance(opts, int) else opts)
        return self._start(
            prepare(self._native, "reduce", tensors, (), op, _root(opts)), tensors, opts
        )

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        tensors = _only(tensors)
        call = prepare(self._native, "broadcast", tensors, (), None, _root(opts))
        return self._start(call, tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        results = _list(outputs)
        return self._start(
            prepare(self._native, "all_gather", results, _only(inputs)), results, opts
        )

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None
    ) -> Work:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        calls = [prepare(self._native, "all_gather", blocks, [tensor]) for blocks, tensor in pairs]
        return self._start(Chain(calls), [each for blocks in outputs for each in blocks], opts)

    def _allgather_base(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        call = prepare(self._native, "all_gather_into_tensor", [output], [tensor])
        return self._start(call, [output], opts)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        calls = [
            prepare(self._native, "all_gather_into_tensor", [output], [tensor])
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._start(Chain(calls), outputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        results = _list(outputs)
        call = prepare(self._native, "gather", results, _only(inputs), None, _root(opts))
        return self._start(call, results, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Work:
        results = _only(outputs)
        call = prepare(self._native, "scatter", results, _list(inputs), None, _root(opts))
        return self._start(call, results, opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None
    ) -> Work:
        results = _only(outputs)
        call = prepare(self._native, "reduce_scatter", results, _list(inputs), _op(opts))
        return self._start(call, results, opts)

    def _reduce_scatter_base(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        call = prepare(self._native, "reduce_scatter_tensor", [output], [tensor], _op(opts))
        return self._start(call, [output], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        calls = [
            prepare(self._native, "reduce_scatter_tensor", [output], [tensor], _op(opts))
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._start(Chain(calls), outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        return self._start(prepare(self._native, "all_to_all", outputs, inputs), outputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Options = None,
    ) -> Work:
        splits = (output_split_sizes, input_split_sizes)
        call = prepare(self._native, "all_to_all_single", [output], [tensor], splits=splits)
        return self._start(call, [output], opts)

    def barrier(self, opts: Options = None) -> Work:
        if self._gpu is not None:
            self._gpu.synchronize()
            self._gpu.check()
        return self._start(prepare(self._native, "barrier", ()), (), opts)

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        (tensor,) = tensors
        buffer = (
            tensor
            if tensor.is_cpu and are_plain(tensors)
            else plain(self._for_message(tensor)).cpu()
        )
        if tensor.is_cuda and self._gpu is not None:
            self._gpu.check()
        return self._coalesce(Message(self._native.send(buffer, rank, tag), self._naming, tensor))

    def recv(self, tensors: Tensors, rank: int | None, tag: int) -> Work:
        (tensor,) = tensors
        buffer, copy = tensor, None
        if not (tensor.is_cpu and are_plain(tensors)):
            buffer = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
            copy = (self._for_message(tensor), buffer)
        return self._coalesce(
            Message(self._native.receive(buffer, rank, tag), self._naming, tensor, copy)
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    @staticmethod
    def _for_message(tensor: Tensor) -> Tensor:
        # PyTorch hands over a batch's sends and receives one by one. As kernels, each send would
        # wait for its receive and hold up the rest, so a GPU's messages go through the host.
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a graph cannot capture a send or a receive: use all_to_all_single"
            )
        return unwrapped(tensor)

    def _coalesce(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Several(works)

    def shutdown(self) -> None:
        """Waits for this rank's collectives, and leaves the group."""
        if self not in _open_groups:
            return
        _open_groups.remove(self)
        self._host.close()
        gpu, self._gpu = self._gpu, None
        failure = gpu and gpu.close()
        self._native.disconnect()
        self._job.leave()
        if failure:
            raise failure

    def abort(self) -> None:
        """Leaves the group as a failed rank, which ends its own waits and those of the others."""
        self._job.fail()
        # The kernels that were waiting have failed, as was asked.
        with contextlib.suppress(Error):
            self.shutdown()

    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> None:
        raise UnsupportedError(
            "farput has no monitored barrier: a barrier's timeout names the late rank"
        )

    def set_timeout(self, timeout: timedelta) -> None:
        raise UnsupportedError("a group's timeout is fixed: give it when you make the group")

    # The base class gets the rest from a backend written in C++, which this group does not have.

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name


@atexit.register
def _leave_all() -> None:
    """After an uncaught exception this rank has failed. Otherwise its work is done."""
    groups, has_failed = _open_groups[::-1], hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if has_failed:
        for group in groups:
            group._job.fail()
    for group in groups:
        group.abort() if has_failed else group.shutdown()
