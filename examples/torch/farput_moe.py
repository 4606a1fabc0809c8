"""The dispatch and combine steps of a mixture-of-experts layer, as PyTorch operators.

They run on PyTorch's current stream, never wait on the host, and can be captured in a CUDA graph.
They are for inference, and have no gradients.
"""

import ctypes
from pathlib import Path

import torch

# As in examples/moe/layer.hpp.
TOKENS = 128
TOP_K = 8
EXPERTS_PER_PE = 32

_library = ctypes.CDLL(str(Path(__file__).resolve().with_name("libfarput_moe.so")))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library, name)
    function.restype = ctypes.c_char_p
    if message := function(*arguments):
        raise RuntimeError(message.decode())


class Layer:
    """This process's part of the layer, in the job that `torchrun` or another launcher started.

    All PEs make the same calls in the same order. Expert `e` lives on PE `e // EXPERTS_PER_PE`.
    `heap` is "device" within one machine, or "host". Each step runs on `blocks` blocks.
    """

    def __init__(self, hidden: int, heap: str = "device", blocks: int = 64) -> None:
        if not (0 < hidden <= 1 << 16 and hidden % 8 == 0):
            raise ValueError(f"hidden is {hidden}: use a multiple of 8, up to 65536")
        if not (0 < blocks <= 2 * TOKENS and blocks % 2 == 0):
            raise ValueError(f"blocks is {blocks}: use an even number, up to {2 * TOKENS}")
        self.hidden = hidden
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._moe, rank, size = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        results = map(ctypes.byref, (self._moe, rank, size))
        _call("moe_open", ctypes.c_uint64(hidden), heap.encode(), blocks, *results)
        self.rank, self.size = rank.value, size.value
        self._next = "dispatch"
        _layers[id(self)] = self

    def dispatch(
        self, tokens: torch.Tensor, routes: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Sends each token to the experts that its row of `routes` names, or for -1 to none.

        Returns `rows` and `starts`. This PE's expert `i` has `rows[starts[i]:starts[i + 1]]`, and
        the rows from `starts[-1]` on hold nothing.
        """
        rows, starts = torch.ops.farput_moe.dispatch(id(self), tokens, routes)
        return rows, starts

    def combine(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Returns the last dispatch's rows, as the experts made them, and sums each token's."""
        return torch.ops.farput_moe.combine(id(self), rows, weights)

    def check(self) -> None:
        """Raises if a kernel has met a dead peer or a timeout. Its results are then worthless."""
        _call("moe_check", self._handle())

    def close(self) -> None:
        """Waits for this PE's kernels and for the other PEs, and frees the layer."""
        moe, self._moe = self._handle(), ctypes.c_void_p()
        del _layers[id(self)]
        with torch.cuda.device(self.device):
            _call("moe_close", moe)

    def _handle(self) -> ctypes.c_void_p:
        if not self._moe:
            raise RuntimeError("the layer is closed")
        return self._moe

    def _input(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int
    ) -> torch.Tensor:
        if (tensor.dtype, tuple(tensor.shape), tensor.device) != (dtype, shape, self.device):
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}, "
                f"but must be {dtype} {shape} on {self.device}"
            )
        # The kernels load 16 bytes at a time, and a view may start anywhere.
        return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone().contiguous()

    def _launch(self, step: str, *tensors: torch.Tensor) -> None:
        if step != self._next:
            raise RuntimeError(f"dispatch and combine take turns, and {self._next} is next")
        self.check()
        with torch.cuda.device(self.device):
            words = [torch.cuda.current_stream().cuda_stream, *(t.data_ptr() for t in tensors)]
            _call(f"moe_{step}", self._moe, *map(ctypes.c_void_p, words))
        self._next = "combine" if step == "dispatch" else "dispatch"


# An operator's arguments are tensors and numbers, so it finds its layer here.
_layers: dict[int, Layer] = {}


def _layer(number: int) -> Layer:
    if number not in _layers:
        raise RuntimeError("the layer is closed")
    return _layers[number]


def _dispatch(
    number: int, tokens: torch.Tensor, routes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    layer = _layer(number)
    tokens = layer._input("tokens", tokens, torch.bfloat16, TOKENS, layer.hidden)
    # `topk` gives 64 bits.
    routes = routes.int() if routes.dtype == torch.int64 else routes
    routes = layer._input("routes", routes, torch.int32, TOKENS, TOP_K)
    rows = tokens.new_empty(layer.size * TOKENS * TOP_K, layer.hidden)
    starts = routes.new_zeros(EXPERTS_PER_PE + 1)
    layer._launch("dispatch", tokens, routes, rows, starts)
    return rows, starts


def _combine(number: int, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    layer = _layer(number)
    rows = layer._input("rows", rows, torch.bfloat16, layer.size * TOKENS * TOP_K, layer.hidden)
    weights = layer._input("weights", weights, torch.float32, TOKENS, TOP_K)
    output = rows.new_empty(TOKENS, layer.hidden)
    layer._launch("combine", rows, weights, output)
    return output


_operators = torch.library.Library("farput_moe", "DEF")
_operators.define("dispatch(int layer, Tensor tokens, Tensor routes) -> (Tensor, Tensor)")
_operators.define("combine(int layer, Tensor rows, Tensor weights) -> Tensor")
_operators.impl("dispatch", _dispatch, "CompositeExplicitAutograd")
_operators.impl("combine", _combine, "CompositeExplicitAutograd")
