"""`Buffer` and `Config`. They spell DeepEP's interface, and `python/src/ep` does the work."""

import contextlib
import ctypes
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakValueDictionary, finalize

import torch
from torch import Tensor

from .. import _ep, _farput
from .._start import as_text, start
from ..errors import Error, InvalidError, LeftError, PeerGoneError, TimedOutError, UnsupportedError
from ._streams import EventHandle, EventOverlap, Streams

# Plain rows, or FP8 rows and their scales.
Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
Hook = Callable[[], None]
Handle = tuple[Any, ...]

# The seconds after which `enable_shrink` masks a silent rank, unless a timeout is set. It is
# about as long as DeepEP waits, which engines count on.
DEFAULT_SILENCE = 100.0

# Every buffer by its key, for the operators of `_training`.
buffers: WeakValueDictionary[str, "Buffer"] = WeakValueDictionary()
_keys = itertools.count()


@dataclass
class Config:
    """Tuning for normal mode. Only `num_sms`, the most multiprocessors to use, has an effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The `num_nvl_bytes` at which rows of `hidden_bytes` stream at full speed."""
        return _ep.normal_bytes(hidden_bytes, num_ranks, self.num_sms)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Is 0, since `num_nvl_bytes` serves normal mode on every kind of link."""
        return 0


class _LowLatencyHandle(tuple[Tensor, Tensor, int, int, int]):
    """DeepEP's five entries, and beside them what our combine needs."""

    dispatched: _ep.Dispatched


def _dispatched(handle: Handle) -> _ep.Dispatched:
    if not isinstance(handle, _LowLatencyHandle):
        raise TypeError("argument 'handle' must be the one that low_latency_dispatch returned")
    return handle.dispatched


class Buffer:
    """One rank's part in sending tokens to experts and back.

    All ranks make the same calls in the same order. Shapes use these letters: R ranks, E experts,
    L = E / R experts on each rank, T tokens in this call, M tokens at most, H the hidden size, K
    choices for each token, N rows received. Tensors are contiguous, and on the buffer's device.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,  # noqa: ANN401
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,  # noqa: ANN401
        *,
        use_fabric: bool = False,
        timeout: float | None = None,
        multiprocessors: int | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """Makes the buffer on the current GPU, or without one on the CPU. All ranks call it.

        The arguments that are not listed here choose among DeepEP's transports, and have no effect.

        Args:
            group: A process group of any backend, or None with `comm`.
            num_nvl_bytes: The memory for normal mode: see `Config.get_nvl_buffer_size_hint`.
            num_rdma_bytes: That for low-latency mode: see `get_low_latency_rdma_size_hint`.
            low_latency_mode: Whether low-latency calls will be made.
            enable_shrink: Masks a rank that dies or is silent, instead of raising.
            comm: An mpi4py communicator.
            timeout: The seconds for which a kernel waits for a rank. The default is
                FARPUT_TIMEOUT. Without that it is 100 with `enable_shrink`, and otherwise no limit.
            multiprocessors: The most that any call uses. The default is all.
            settings: Those of `farput.start`, for the job that this buffer starts.
        """
        self.group, self.low_latency_mode = group, low_latency_mode
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self._streams = Streams(self.device)

        chosen: dict[str, Any] = {"platform": "cpu"} if gpu is None else {"gpu": gpu}
        if enable_shrink and not os.environ.get("FARPUT_TIMEOUT"):
            chosen["timeout"] = DEFAULT_SILENCE
        chosen.update(settings or {})
        if group is not None:
            job = start(group=group, **chosen)
        elif comm is not None:
            job = _farput.start_through(
                lambda mine: b"".join(comm.allgather(mine)), comm.rank, comm.size, as_text(chosen)
            )
        else:
            raise TypeError("argument 'group' is None: give a process group, or 'comm'")
        self.rank, self.group_size = job.pe, job.size

        sizes = (num_nvl_bytes, num_rdma_bytes)
        self._open: _ep.Buffer | None = _ep.Buffer(
            job, self.device, sizes, low_latency_mode, enable_shrink, timeout, multiprocessors
        )
        self._raw = _raw_bytes(self._open, self.device)
        self._leave = finalize(self, _leave, self._open, self.device)
        self._leave.atexit = False  # type: ignore[misc]
        # The key has the sizes that a compiled graph depends on, since such graphs are cached.
        self._key = f"{next(_keys)}: {self.group_size} ranks, {self._open.route_words()} words"
        buffers[self._key] = self

    @property
    def _native(self) -> _ep.Buffer:
        if self._open is None:
            raise LeftError("the buffer has been destroyed", None, "job")
        return self._open

    def destroy(self) -> None:
        """Waits for this rank's kernels and then, until FARPUT_TIMEOUT, for the other living ranks.

        The memory is freed once no tensor views it.
        """
        self._open, self._raw = None, torch.empty(0)
        self._leave()

    def check(self) -> None:
        """Raises what a kernel has met: a bad expert number, a dead rank or a timeout.

        Each call does this first. Do it yourself after synchronising, before trusting the results
        of the last call or of a graph's replay.
        """
        self._native.check()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported, which it is on every GPU."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the multiprocessors that normal mode uses in calls that have no `config`."""
        if new_num_sms < 1:
            raise ValueError("argument 'new_num_sms' must be 1 or more")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """The default `config`, for any number of ranks."""
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that low-latency calls of this shape need."""
        max_tokens = num_max_dispatch_tokens_per_rank
        return _ep.low_latency_bytes(max_tokens, hidden, num_ranks, num_experts)

    @staticmethod
    def capture() -> EventOverlap:
        """Records an event on the current stream, for a later call's `previous_event`."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> Any:  # noqa: ANN401
        """The `torch.cuda.Stream` of asynchronous calls. On the CPU it is None."""
        return self._streams.own

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """A view of the raw buffer from element `offset`, which is flat or has the shape `size`.

        There is one raw buffer. It holds only rows, so writing to it between calls does no harm.
        """
        length = self._native.raw()[1]
        flat = self._raw[: length - length % dtype.itemsize].view(dtype)[offset:]
        return flat if size is None else flat[: math.prod(size)].view(size)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Counts where the tokens of `topk_idx`, int64 [T, K], go. It involves no other rank.

        The last three arguments are those of `dispatch`.

        Returns:
            `num_tokens_per_rank`, int32 [R]; None; `num_tokens_per_expert`, int32 [E];
            `is_token_in_rank`, bool [T, R]; and the event.
        """
        inputs = (self._native, topk_idx, num_experts)
        results, event = self._streams.run(_ep.layout, inputs, async_finish, previous_event)
        return results[0], None, results[1], results[2], event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Sends each token once to every rank that has one of its experts.

        Args:
            x: [T, H], or a pair of float8_e4m3fn [T, H] and scales, float32 or int32 [T, any].
            handle: An earlier dispatch's, to send `x` the same way. Without it, give the results of
                `get_dispatch_layout`. With it, only the rows and the event are returned.
            topk_idx: int64 [T, K], in which -1 is no expert. It is optional, with the weights.
            topk_weights: float32 [T, K].
            expert_alignment: Each expert's count is rounded up to a multiple of this.
            num_worst_tokens: If it is not 0, the results have this many rows, the counts are left
                out and the host does not wait, so a graph can capture the call.
            config: The same on all ranks. Calls with the handle keep to it.
            previous_event: The call waits for this, instead of for the current stream.
            async_finish: The current stream does not wait for the call, until told to by the event.
            allocate_on_comm_stream: It has no effect. The results are safe to use either way.

        Returns:
            The rows, [N, H] in the form of `x` and in order of source; their choices, int64 [N, K],
            as this rank's experts from 0 and otherwise -1; their weights, float32 [N, K], with 0
            for -1; a list of each local expert's count; the handle; and the event.
        """
        if expert_alignment < 1:
            raise ValueError("argument 'expert_alignment' must be 1 or more")
        if handle is not None and topk_idx is not None:
            raise ValueError("argument 'topk_idx' cannot be sent with a handle: leave one out")
        if handle is None:
            self._refuse_to_wait_in_a_graph(num_worst_tokens)
        native, (values, scales) = self._native, x if isinstance(x, tuple) else (x, None)
        layout = (num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank)
        plan = (values, layout, num_worst_tokens, config.num_sms if config else Buffer.num_sms)

        def call(stream: int, *_held: object) -> tuple[Any, ...]:
            route, counts = (handle, []) if handle else _ep.plan(stream, native, *plan)
            got = _ep.dispatch(stream, native, route, values, scales, topk_idx, topk_weights)
            return *got, route, counts

        held = (x, handle, layout, topk_idx, topk_weights)
        results, event = self._streams.run(call, held, async_finish, previous_event)
        rows, row_scales, ids, weights, route, counts = results
        rows = rows if scales is None else (rows, row_scales)
        if handle is not None:
            return rows, None, None, None, None, event
        counts = [-(-count // expert_alignment) * expert_alignment for count in counts]
        return rows, ids, weights, counts, route, event

    def _refuse_to_wait_in_a_graph(self, num_worst_tokens: int) -> None:
        if not num_worst_tokens and self._streams.is_capturing():
            raise InvalidError("a graph cannot wait for the counts: give 'num_worst_tokens'")

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns the rows of a dispatch to their tokens, and sums each token's without weights.

        Args:
            x: bfloat16 [N, H], in the dispatch's order.
            handle: The dispatch's. The call uses that dispatch's `config`.
            topk_weights: float32 [N, K], which are summed in the same way.
            bias: One or two of bfloat16 [T, H], which are added to the sums.

        Returns:
            The sums, bfloat16 [T, H]; those of the weights, float32 [T, K], or None; and the event.
        """
        biases = bias if isinstance(bias, tuple) else (bias, None)
        inputs = (self._native, handle, x, topk_weights, biases)
        results, event = self._streams.run(_ep.combine, inputs, async_finish, previous_event)
        return results[0], results[1], event

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Sends each token to its experts. The host does not wait, and a graph can capture it.

        Args:
            x: bfloat16 [T, H], where T is at most M and H is a multiple of 128.
            topk_idx: int64 [T, K], in which -1 is no expert. K is at most 16.
            num_max_dispatch_tokens_per_rank: M, the same on all ranks.
            cumulative_local_expert_recv_stats: int32 [L]. The counts are added to it.
            dispatch_wait_recv_cost_stats: int64 [R]. The cycles waited for each rank are added.
            use_fp8: Casts the rows to float8_e4m3fn, with a scale for each 128 values.
            round_scale: Rounds each scale up to a power of two.
            use_ue8m0: Packs the exponents of four such scales into an int32.
            async_finish: The current stream does not wait for the call, until told to by the event.
            return_recv_hook: The call only sends, and calling the hook receives. At most two calls
                may await their hooks.

        Returns:
            The rows, [L, R * M, H], with FP8 as a pair with their scales, [L, R * M, H / 128] or
            [L, R * M, H / 512], in which the row has stride 1; how many rows each expert has, int32
            [L]; the handle; the event; and the hook or None.
        """
        if async_finish and return_recv_hook:
            raise ValueError(_EVENT_OR_HOOK)
        inputs = (
            self._native,
            (x, topk_idx),
            (num_max_dispatch_tokens_per_rank, num_experts),
            (cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats),
            (use_fp8, round_scale, use_ue8m0),
            return_recv_hook,
        )
        results, event = self._streams.run(_ep.low_latency_dispatch, inputs, async_finish)
        (rows, scales, counts, tokens, ranges), dispatched, sent = results
        shape = (num_max_dispatch_tokens_per_rank, x.shape[1], num_experts)
        handle = _LowLatencyHandle((tokens, ranges, *shape))
        handle.dispatched = dispatched
        hook = self._hook(sent, inputs, results) if sent else None
        return rows if scales is None else (rows, scales), counts, handle, event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns the experts' rows to their tokens, and sums each token's by its weights.

        Args:
            x: bfloat16 [L, R * M, H], in the dispatch's order.
            topk_idx: As in the dispatch, except that more may be -1.
            topk_weights: float32 [T, K]. The weight of a -1 or of a masked rank's expert is unused.
            handle: The dispatch's.
            use_logfmt: It is not supported.
            zero_copy: The rows are in `get_next_low_latency_combine_buffer(handle)`, not in `x`.
            out: bfloat16 [T, H], for the sums.
            combine_wait_recv_cost_stats: int64 [R]. The cycles waited for each rank are added.

        Returns:
            The sums, bfloat16 [T, H]; the event; and the hook or None.
        """
        if use_logfmt:
            raise UnsupportedError("farput has no LogFMT: leave 'use_logfmt' out")
        if async_finish and return_recv_hook:
            raise ValueError(_EVENT_OR_HOOK)
        inputs = (
            self._native,
            (x, topk_idx, topk_weights),
            _dispatched(handle),
            (out, combine_wait_recv_cost_stats),
            zero_copy,
            return_recv_hook,
        )
        (combined, sent), event = self._streams.run(_ep.low_latency_combine, inputs, async_finish)
        return combined, event, self._hook(sent, inputs, combined) if sent else None

    def _hook(self, sent: _ep.Sent, *tensors: object) -> Hook:
        """Receives on the stream that sent, and keeps the call's `tensors` alive until then."""
        stream, held = self._streams.last, [tensors]

        def hook() -> None:
            sent.receive(self._streams.use(stream))
            held.clear()

        return hook

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """bfloat16 [L, R * M, H]: where to write the rows of the next `zero_copy` combine."""
        address = _ep.next_combine_buffer(self._native, _dispatched(handle))
        offset = (address - self._raw.data_ptr()) // 2
        return self.get_local_buffer_tensor(torch.bfloat16, (*handle[0].shape, handle[3]), offset)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """A barrier on the current stream. The modes may be mixed without it."""
        self._native.barrier(self._streams.current())

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Masks a rank or unmasks it. Neither mode sends to a masked rank or waits for it."""
        self._native.set_mask(self._streams.current(), rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills int32 [R] with 1 for each rank that this one has masked, and 0 for the others."""
        self._native.query_masks(self._streams.current(), mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks all ranks and starts afresh. Every rank does so before any makes another call."""
        self._native.clear_masks(self._streams.current())


_EVENT_OR_HOOK = "argument 'async_finish' cannot go with 'return_recv_hook': choose one"


def _leave(native: _ep.Buffer, device: torch.device) -> None:
    """Waits until neither this rank's kernels nor those of a living peer use its memory."""
    if device.type != "cpu":
        torch.cuda.synchronize(device)
    with contextlib.suppress(Error):
        native.quiet()
    # All that is left to do is to free the memory, so a peer that has gone is no error.
    with contextlib.suppress(PeerGoneError, TimedOutError, LeftError):
        for pe in native.job.failed_pes:
            native.job.acknowledge_failure(pe)
        native.job.finish()


def _raw_bytes(native: _ep.Buffer, device: torch.device) -> Tensor:
    """The raw buffer as uint8. The tensor and its views keep `native` alive."""
    address, length = native.raw()
    if length == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        memory: Any = (ctypes.c_uint8 * length).from_address(address)
        memory.owner = native
        return torch.frombuffer(memory, dtype=torch.uint8)
    interface = {"shape": (length,), "typestr": "|u1", "data": (address, False), "version": 2}
    lender = SimpleNamespace(owner=native, __cuda_array_interface__=interface)
    return torch.as_tensor(lender, device=device)
