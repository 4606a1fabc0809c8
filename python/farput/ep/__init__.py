"""Expert parallelism for PyTorch, with the interface of DeepEP's first `Buffer`."""

import torch

from ._buffer import Buffer, Config
from ._drop_in import provide_deep_ep
from ._streams import EventHandle, EventOverlap
from ._training import Dispatched, combine, dispatch

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "Dispatched",
    "EventHandle",
    "EventOverlap",
    "combine",
    "dispatch",
    "provide_deep_ep",
    "topk_idx_t",
]
