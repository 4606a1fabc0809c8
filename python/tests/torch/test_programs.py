"""PyTorch's own ways to be parallel, against one process that does all the work."""

import copy
from collections.abc import Callable

import farput
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, same, values
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def check_training(make_parallel: Callable[[nn.Module], nn.Module], rows: slice) -> None:
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    parallel = make_parallel(copy.deepcopy(alone))
    for model, own in [(alone, slice(None)), (parallel, rows)]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for step in range(3):
            optimizer.zero_grad()
            model(values(step, 4, 6)[own]).square().mean().backward()
            optimizer.step()
    whole = get_model_state_dict(parallel, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(whole, dict(alone.state_dict()))


@on_ranks(2)
def test_ddp_fsdp_and_tensor_parallelism(rank: int) -> None:
    device, half = torch.get_default_device(), slice(2 * rank, 2 * rank + 2)
    mesh = init_device_mesh(device.type, (2,))
    check_training(nn.parallel.DistributedDataParallel, half)
    check_training(
        lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), half
    )
    check_training(lambda model: fully_shard(model, mesh=mesh), half)
    if device.type == "cuda":
        check_training(FullyShardedDataParallel, half)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    check_training(lambda model: parallelize_module(model, mesh, plan), slice(None))

    by_rows = distribute_tensor(values(rank, 4, 6), mesh, [Shard(0)])
    same(by_rows.redistribute(mesh, [Shard(1)]).to_local(), values(0, 4, 6).chunk(2, 1)[rank])


def step(tensor: Tensor) -> Tensor:
    world = dist.group.WORLD
    tensor = functional.all_gather_tensor(tensor + 1, 0, world)
    dist.all_reduce(tensor)
    tensor = functional.all_to_all_single(tensor * 2, None, None, world)
    return functional.reduce_scatter_tensor(tensor, "avg", 0, world) + 1


@on_ranks(2, ["shared memory", "gpu"])
def test_torch_compile(rank: int) -> None:
    # For the CPU, Inductor would spend half a minute in the C++ compiler.
    backend = "inductor" if torch.get_default_device().type == "cuda" else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    same(compiled(values(rank, 4)), 2 * (values(0, 4) + values(1, 4)) + 5)

    operators, out = torch.ops._c10d_functional, torch.empty(8)
    operators.all_gather_into_tensor_out(values(rank, 4), 2, dist.group.WORLD.group_name, out=out)
    same(operators.wait_tensor(out), torch.cat([values(0, 4), values(1, 4)]))


@on_ranks(2, ["gpu"])
def test_graphs_and_streams(rank: int) -> None:
    tensor, graph = torch.zeros(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 1
        with pytest.raises(farput.UnsupportedError, match="run one before the capture"):
            dist.all_reduce(tensor)
        with pytest.raises(farput.UnsupportedError, match="cannot capture a send"):
            dist.send(tensor, 1 - rank)
    step(tensor)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(tensor)
    for seed in range(3):
        tensor.copy_(values(seed + rank, 4))
        graph.replay()
        same(result, 2 * (values(seed, 4) + values(seed + 1, 4)) + 5)

    # Each collective follows slow work on a stream of its own, and none may overtake that.
    streams, tensors, works = [torch.cuda.Stream() for _ in range(4)], [], []
    for nth, stream in enumerate(streams):
        with stream:
            tensors.append(torch.zeros(1 << 20))
            torch.cuda._sleep(20_000_000 * ((nth + rank) % 3))
            works.append(dist.all_reduce(tensors[-1].add_(nth), async_op=nth % 2 == 1))
    for nth in (3, 1):
        works[nth].wait()
    same(tensors, [torch.full([1 << 20], 2.0 * nth) for nth in range(4)])
