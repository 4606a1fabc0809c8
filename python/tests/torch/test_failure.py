"""Ranks that die, leave, differ or are late."""

import os
import signal
import threading
import time
from datetime import timedelta

import farput
import pytest
import torch
import torch.distributed as dist
from ranks import HOST, PATIENCE, on_ranks


def die_after_hearing_from(ranks: list[int]) -> None:
    for rank in ranks:
        dist.recv(torch.empty(0, device="cpu"), rank)
    os.kill(os.getpid(), signal.SIGKILL)


def say_ready(rank: int) -> None:
    dist.send(torch.empty(0, device="cpu"), rank)


@on_ranks(3, killed=[2])
def test_every_survivor_names_a_dead_rank(rank: int) -> None:
    pair, tensor = dist.new_group([1, 2]), torch.ones(100_000)
    dist.all_reduce(tensor)
    tensor.cpu()
    if rank == 2:
        die_after_hearing_from([0, 1])
    say_ready(2)
    calls = [
        lambda: (dist.all_reduce(tensor), dist.barrier()),
        lambda: dist.broadcast(tensor, 0, async_op=True).wait(),
        lambda: dist.recv(tensor, 2),
    ]
    for call in calls + [lambda: dist.barrier(pair)] * rank:
        with pytest.raises(farput.PeerFailedError, match="rank 2 has failed") as caught:
            call()
        assert caught.value.pe == 2


@on_ranks(2, HOST, killed=[1])
def test_ddp_names_a_dead_rank(rank: int) -> None:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        die_after_hearing_from([0])
    say_ready(1)
    with pytest.raises(RuntimeError, match="rank 1 has failed"):
        loss.backward()


@on_ranks(2, ["gpu"], killed=[1])
def test_a_program_that_only_replays_a_graph_hears_of_a_death(rank: int) -> None:
    tensor, graph = torch.ones(8), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    if rank == 1:
        die_after_hearing_from([0])
    say_ready(1)
    with pytest.raises(farput.PeerFailedError, match="rank 1 has failed"):
        for _ in range(100 * PATIENCE):
            graph.replay()
            time.sleep(0.01)


@on_ranks(3, ["shared memory"], killed=[2])
def test_a_death_outside_a_group_is_named_as_the_cause(rank: int) -> None:
    pair = dist.new_group([0, 1])
    if rank == 2:
        die_after_hearing_from([0, 1])
    say_ready(2)
    with pytest.raises(farput.PeerFailedError):
        dist.recv(torch.empty(1), 2)
    if rank == 0:
        with pytest.raises(farput.PeerFailedError, match="rank 2 has failed, and then rank 1"):
            dist.barrier(pair)


@on_ranks(2, HOST)
def test_a_rank_that_has_left_is_named(rank: int) -> None:
    if rank == 1:
        dist.send(torch.ones(1), 0)
        return
    with pytest.raises(farput.PeerFinishedError, match="rank 1"):
        dist.barrier()
    dist.recv(tensor := torch.zeros(1), 1)
    assert tensor.item() == 1


@on_ranks(2)
def test_different_calls_raise_on_both(rank: int) -> None:
    group = dist.new_group()
    with pytest.raises(farput.Error, match="different collective calls"):
        dist.all_reduce(torch.ones(4 + rank), group=group)
        dist.barrier(group)
    dist.barrier()


@on_ranks(2, ["shared memory"])
def test_a_deadline_names_the_late_rank(rank: int) -> None:
    if rank == 0:
        with pytest.raises(farput.TimedOutError, match="rank 1"):
            dist.irecv(torch.empty(1), 1).wait(timedelta(milliseconds=1))
    dist.barrier()


@on_ranks(2, ["shared memory"])
def test_ctrl_c_ends_a_collective(rank: int) -> None:
    group = dist.new_group()
    dist.barrier()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            dist.barrier(group)
    dist.barrier()


@on_ranks(2, ["shared memory", "gpu"])
def test_aborting_ends_a_call_that_waits(rank: int) -> None:
    group, tensor = dist.new_group(), torch.ones(4)
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    dist.barrier()
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        group.abort()
        with pytest.raises(farput.Error):
            work.wait()
    dist.barrier()
    if rank == 1:
        with pytest.raises(farput.Error, match="rank 0"):
            dist.barrier(group)
