"""The process group. Its methods have the names and arguments by which PyTorch calls them."""

import atexit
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
from ._call import Arguments, Call, are_plain, plain, unwrapped
from ._errors import Naming
from ._gpu import Gpu
from ._host import Host
from ._work import Done, Message, Several, Work

NAME = "farput"

Tensors: TypeAlias = Sequence[Tensor]

# One of PyTorch's classes of options. A direct call may give a ReduceOp or a root in its place.
Options: TypeAlias = object

_open_groups: set["ProcessGroup"] = set()


def _op(opts: Options) -> dist.ReduceOp:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Options) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _flat(tensors: Tensor | Tensors | Sequence[Tensors]) -> Tensors:
    """PyTorch wraps each tensor, and each list of them, in a list of one."""
    if isinstance(tensors, Tensor):
        return [tensors]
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
        job = start(store=store, rank=rank, size=size, heap="host", heap_size="1 MiB", **deadlines)
        self._native = _torch.Group(job)
        self._rank, self._size, self._name = rank, size, ""
        world = dist.group.WORLD if ranks else None
        self._naming = Naming(ranks or range(size), getattr(world, "_native", None))
        self._host = Host(self._naming)
        self._gpu: Gpu | None = None
        self._coalesced: list[Work] | None = None
        _open_groups.add(self)

    def _start(self, opts: Options, results: Tensors, *collectives: Arguments) -> Work:
        if not collectives:
            return Done(results)
        calls = [Call(self._native, self._rank, self._size, each) for each in collectives]
        is_async, gpu = getattr(opts, "asyncOp", True), calls[0].native.gpu
        if len(calls) > 1 and any(call.native.gpu != gpu for call in calls):
            raise ValueError("coalesced tensors must all be on one device")
        if gpu is None:
            work = self._host.start(calls, results, is_async)
        else:
            self._gpu = self._gpu or Gpu(self._native, self._naming, gpu)
            work = self._gpu.start(calls, results, is_async)
        return work if self._coalesced is None else self._coalesce(work)

    def allreduce(self, tensors: Tensors, opts: Options = None) -> Work:
        tensors = _flat(tensors)
        if len(tensors) != 1:
            raise UnsupportedError("an all-reduce takes one tensor on each rank")
        return self._start(opts, tensors, Arguments("all_reduce", tensors, (), _op(opts)))

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        by_type: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor)
        each = [Arguments("all_reduce", alike, (), _op(opts)) for alike in by_type.values()]
        return self._start(opts, tensors, *each)

    def reduce(self, tensors: Tensors, opts: Options = None, op: Options = None) -> Work:
        tensors, op = _flat(tensors), _op(op if isinstance(opts, int) else opts)
        return self._start(opts, tensors, Arguments("reduce", tensors, (), op, _root(opts)))

    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        tensors = _flat(tensors)
        return self._start(opts, tensors, Arguments("broadcast", tensors, (), None, _root(opts)))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        results = _flat(outputs)
        return self._start(opts, results, Arguments("all_gather", results, _flat(inputs)))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None
    ) -> Work:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        each = [Arguments("all_gather", blocks, [tensor]) for blocks, tensor in pairs]
        return self._start(opts, [tensor for blocks in outputs for tensor in blocks], *each)

    def _allgather_base(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        return self._start(opts, [output], Arguments("all_gather_into_tensor", [output], [tensor]))

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        each = [Arguments("all_gather_into_tensor", [output], [tensor]) for output, tensor in pairs]
        return self._start(opts, outputs, *each)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        results = _flat(outputs)
        return self._start(
            opts, results, Arguments("gather", results, _flat(inputs), None, _root(opts))
        )

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None) -> Work:
        results = _flat(outputs)
        return self._start(
            opts, results, Arguments("scatter", results, _flat(inputs), None, _root(opts))
        )

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = None
    ) -> Work:
        results = _flat(outputs)
        return self._start(
            opts, results, Arguments("reduce_scatter", results, _flat(inputs), _op(opts))
        )

    def _reduce_scatter_base(self, output: Tensor, tensor: Tensor, opts: Options = None) -> Work:
        arguments = Arguments("reduce_scatter_tensor", [output], [tensor], _op(opts))
        return self._start(opts, [output], arguments)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = None
    ) -> Work:
        pairs, op = zip(outputs, inputs, strict=True), _op(opts)
        each = [
            Arguments("reduce_scatter_tensor", [output], [tensor], op) for output, tensor in pairs
        ]
        return self._start(opts, outputs, *each)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        return self._start(opts, outputs, Arguments("all_to_all", outputs, inputs))

    def alltoall_base(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Options = None,
    ) -> Work:
        splits = (output_split_sizes, input_split_sizes)
        return self._start(
            opts, [output], Arguments("all_to_all_single", [output], [tensor], splits=splits)
        )

    def barrier(self, opts: Options = None) -> Work:
        if self._gpu is not None:
            self._gpu.synchronize()
            self._gpu.check()
        return self._start(opts, (), Arguments("barrier", ()))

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
        self._native.leave()
        if failure:
            raise failure

    def abort(self) -> None:
        """Leaves the group as a failed rank, which ends its own waits and those of the others."""
        self._native.fail()
        try:
            self.shutdown()
        except Error:
            pass  # The kernels that were waiting have failed, as was asked.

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
    groups, has_failed = list(_open_groups), hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if has_failed:
        for group in groups:
            group._native.fail()
    for group in groups:
        group.abort() if has_failed else group.shutdown()
