"""farput.ep under DeepEP's name. `farput.ep.provide_deep_ep` puts this folder on the path."""

from typing import NoReturn

from farput.ep import Buffer, Config, EventHandle, EventOverlap, topk_idx_t

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]


def __getattr__(name: str) -> NoReturn:
    # Engines test for `ElasticBuffer` with `hasattr`, so it must not exist.
    raise AttributeError(f"deep_ep has no {name!r}: it is farput's, which has only the v1 Buffer")
