"""A backend for `torch.distributed`, for tensors on the CPU and on GPUs.

Import this module, and then call `torch.distributed.init_process_group("farput")`.
"""

import torch
import torch.distributed as dist

from ._group import NAME, ProcessGroup

__all__ = ["ProcessGroup"]


def _create(
    options: "torch._C._distributed_c10d._DistributedBackendOptions", _: object
) -> ProcessGroup:
    ranks = options.global_ranks_in_group or None
    return ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, ranks
    )


def _all_gather_into_tensor_out(
    tensor: torch.Tensor, group_size: int, group_name: str, *, out: torch.Tensor
) -> torch.Tensor:
    c10d = torch._C._distributed_c10d
    group = c10d._resolve_process_group(group_name) if isinstance(group_name, str) else group_name
    c10d._register_work(out, group._allgather_base(out, tensor, c10d.AllgatherOptions()))
    return out


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])

# `torch.compile` emits this operator for FSDP. Its C++ kernel calls a method that PyTorch does not
# forward to a group written in Python. This one does the same from Python, for any backend.
_library = torch.library.Library("_c10d_functional", "IMPL")
for _key in ("CPU", "CUDA"):
    _library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, _key)
