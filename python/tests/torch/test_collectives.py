"""Each collective against the result that every rank can work out alone."""

import functools
from datetime import timedelta

import farput
import pytest
import torch
import torch.distributed as dist
from ranks import HOST, on_ranks, same, values
from torch.distributed import ReduceOp

RANKS = range(3)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def total(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return sum(values(rank, *shape, dtype=dtype) for rank in RANKS)


@on_ranks(3)
def test_every_operator_on_every_type(rank: int) -> None:
    for dtype in FLOATS + INTEGERS:
        for op, combine in (ARITHMETIC if dtype in FLOATS else ARITHMETIC | BITWISE).items():
            tensor = values(rank, 101, dtype=dtype)
            dist.all_reduce(tensor, op)
            same(
                tensor,
                functools.reduce(combine, [values(each, 101, dtype=dtype) for each in RANKS]),
            )

    for dtype in [torch.float32, torch.bfloat16, torch.complex64, torch.int32]:
        tensor, expected = values(rank, 7, dtype=dtype), total(7, dtype=dtype)
        dist.all_reduce(tensor, ReduceOp.AVG)
        torch.testing.assert_close(tensor, expected // 3 if dtype is torch.int32 else expected / 3)
    large = torch.full([2], 60_000, dtype=torch.float16)
    dist.all_reduce(large, ReduceOp.AVG)
    torch.testing.assert_close(large, torch.full([2], 60_000, dtype=torch.float16))

    tensor, part = values(rank, 6), torch.empty(2)
    dist.reduce_scatter_tensor(part, tensor, dist._make_nccl_premul_sum(0.5))
    same((part, tensor), (total(6).chunk(3)[rank] / 2, values(rank, 6)))
    dist.reduce(tensor, 1, ReduceOp.AVG)
    same(tensor, total(6) / 3 if rank == 1 else values(rank, 6))


@on_ranks(3)
def test_every_collective_in_every_form(rank: int) -> None:
    for length, async_op in [(0, False), (5, False), (5, True), (300_001, False)]:

        def call(collective: object, *arguments: object, async_op: bool = async_op) -> None:
            work = collective(*arguments, async_op=async_op)
            assert work.wait() if async_op else work is None

        own, blocks = values(rank, length), [values(each, length) for each in RANKS]
        rows, flat = values(rank, 3, length), torch.empty(3, length)
        column = [values(each, 3, length)[rank] for each in RANKS]

        call(dist.all_reduce, tensor := own.clone())
        same(tensor, total(length))
        call(dist.reduce, tensor := own.clone(), 2)
        same(tensor, total(length) if rank == 2 else own)
        call(dist.broadcast, tensor := own.clone(), 1)
        same(tensor, blocks[1])
        call(dist.all_gather, outputs := [torch.empty(length) for _ in RANKS], own)
        same(outputs, blocks)
        call(dist.all_gather_into_tensor, flat, own)
        same(flat, torch.stack(blocks))
        outputs = [torch.empty(length) for _ in RANKS] if rank == 1 else None
        call(dist.gather, own, outputs, 1)
        same(outputs, blocks if rank == 1 else None)
        call(dist.scatter, tensor := torch.empty(length), list(rows) if rank == 2 else None, 2)
        same(tensor, column[2])
        call(dist.reduce_scatter, tensor := torch.empty(length), list(rows))
        same(tensor, sum(column))
        call(dist.reduce_scatter_tensor, tensor := torch.empty(length), rows)
        same(tensor, sum(column))
        call(dist.all_to_all, outputs := [torch.empty(length) for _ in RANKS], list(rows))
        same(outputs, column)
        call(dist.all_to_all_single, flat, rows)
        same(flat, torch.stack(column))
        call(dist.barrier)

    # Uneven blocks.
    blocks = [values(each, each, 2) for each in RANKS]
    dist.all_gather(outputs := [torch.empty(each, 2) for each in RANKS], blocks[rank])
    same(outputs, blocks)
    dist.reduce_scatter(tensor := torch.empty(rank, 2), blocks)
    same(tensor, 3 * blocks[rank])
    dist.all_to_all_single(
        tensor := torch.empty(3 * rank, 2), torch.cat(blocks) + rank, [rank] * 3, [0, 1, 2]
    )
    same(tensor, torch.cat([blocks[rank] + each for each in RANKS]))

    # Coalesced forms.
    device = torch.get_default_device()
    tensors = [values(rank, 2, 3), values(rank, 4, dtype=torch.int64), values(rank, 5)]
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    same(tensors, [total(2, 3), total(4, dtype=torch.int64), total(5)])
    gathered, scattered = [torch.empty(3, 3), torch.empty(3, 6)], [torch.empty(1), torch.empty(2)]
    with dist._coalescing_manager():
        for output in gathered:
            dist.all_gather_into_tensor(output, values(rank, output.shape[1]))
    same(gathered, [torch.stack([values(each, length) for each in RANKS]) for length in (3, 6)])
    with dist._coalescing_manager():
        for output in scattered:
            dist.reduce_scatter_tensor(output, values(rank, 3 * len(output)))
    same(scattered, [total(length).chunk(3)[rank] for length in (3, 6)])
    lists = [[torch.empty(2), torch.empty(3)] for _ in RANKS]
    dist.group.WORLD.allgather_coalesced(lists, [values(rank, 2), values(rank, 3)]).wait()
    same(lists, [[values(each, 2), values(each, 3)] for each in RANKS])

    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": each} for each in RANKS]


@on_ranks(3)
def test_strides_views_and_overlaps(rank: int) -> None:
    matrix = values(rank, 4, 6)
    dist.all_reduce(matrix[:, ::2], async_op=True).wait()
    same((matrix[:, ::2], matrix[:, 1::2]), (total(4, 6)[:, ::2], values(rank, 4, 6)[:, 1::2]))

    # Ranks may lay the same values out differently.
    tensor = values(rank, 4, 6).t().contiguous().t() if rank else values(rank, 4, 6)
    dist.all_reduce(parameter := torch.nn.Parameter(tensor), ReduceOp.AVG)
    same(parameter.data, total(4, 6) / 3)
    with torch.inference_mode():
        dist.all_reduce(
            tensor := values(rank, 4, 6).t(), ReduceOp.AVG, async_op=True
        ).get_future().wait()
    same(tensor, total(4, 6).t() / 3)
    dist.broadcast(tensor := torch.ones(1).expand(4) if rank == 0 else torch.zeros(4), 0)
    same(tensor, torch.ones(4))
    dist.broadcast(tensor := values(rank, 4, dtype=torch.float8_e4m3fn), 2)
    same(tensor.float(), values(2, 4))

    column = torch.stack([values(each, 3, 50_000)[rank] for each in RANKS])
    rows = values(rank, 3, 50_000)
    dist.all_to_all_single(rows, rows)
    same(rows, column)
    for place in (rank, 0):
        rows = values(rank, 3, 50_000)
        dist.reduce_scatter_tensor(rows[place], rows)
        same(rows[place], column.sum(0))
        dist.all_gather_into_tensor(rows, rows[place])
        same(rows, total(3, 50_000))


@on_ranks(3)
def test_groups_of_any_ranks_and_calls_in_any_order(rank: int) -> None:
    groups = {ranks: dist.new_group(list(ranks)) for ranks in [(0, 2), (1,), (0, 1, 2)]}
    own = [ranks for ranks in groups if rank in ranks]
    for ranks in own:
        dist.all_reduce(tensor := values(rank, 9), group=groups[ranks])
        same(tensor, sum(values(each, 9) for each in ranks))
    # The groups' asynchronous calls do not wait for each other.
    tensors = {ranks: values(rank, 9) for ranks in own}
    order = own if rank else reversed(own)
    works = [
        dist.broadcast(tensors[ranks], ranks[-1], groups[ranks], async_op=True) for ranks in order
    ]
    assert all(work.wait(timedelta(seconds=100)) and work.is_completed() for work in works)
    same(tensors, {ranks: values(ranks[-1], 9) for ranks in own})
    with farput.start(group=groups[0, 1, 2], heap_size="1 MiB") as job:
        assert (job.pe, job.size) == (rank, 3)
    dist.destroy_process_group(groups[0, 1, 2])
    dist.barrier()


@on_ranks(2, HOST)
def test_an_asynchronous_call_neither_blocks_nor_needs_a_wait(rank: int) -> None:
    tensor = torch.ones(3)
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(farput.TimedOutError):
            work.wait(timedelta(milliseconds=1))
        assert not work.is_completed()
        # Some of DDP's hooks make a collective in a callback, and wait for it there.
        again = work.get_future().then(
            lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait()
        )
        dist.send(torch.empty(0), 1)
        again.wait()
    else:
        dist.recv(torch.empty(0), 0)
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)
    same(tensor, torch.full([3], 4.0))


@on_ranks(3)
def test_sends_and_receives(rank: int) -> None:
    above, below, tensor = (rank + 1) % 3, (rank - 1) % 3, torch.empty(2, 600_000).t()
    batch = [
        dist.P2POp(dist.isend, values(rank, 600_000, 2), above),
        dist.P2POp(dist.irecv, tensor, below),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(tensor, values(below, 600_000, 2))

    sends = [dist.isend(values(tag, 4), above, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        assert dist.recv(tensor := torch.empty(4), tag=tag) == below
        same(tensor, values(tag, 4))
    assert all(work.wait() for work in sends)

    dist.send(torch.ones(3), above, tag=3)
    with pytest.raises(farput.MismatchError, match="12 and 16"):
        dist.recv(torch.empty(4), below, tag=3)
    dist.barrier()


@on_ranks(2, ["shared memory"])
def test_what_is_wrong_or_unsupported_raises_and_harms_nothing(rank: int) -> None:
    two = torch.ones(2)
    for kind, text, call, *arguments in [
        (TypeError, "BAND for tensors of float32", dist.all_reduce, two, ReduceOp.BAND),
        (TypeError, "AVG for tensors of bool", dist.all_reduce, two.bool(), ReduceOp.AVG),
        (TypeError, "float8", dist.all_reduce, two.to(torch.float8_e5m2)),
        (
            TypeError,
            "must hold float32, not int64",
            dist.all_gather_into_tensor,
            torch.ones(4),
            two.long(),
        ),
        (NotImplementedError, "dense", dist.all_reduce, two.to_sparse()),
        ((TypeError, ValueError), "'output'", dist.all_reduce, two.to("meta")),
        (ValueError, "own block", dist.all_gather_into_tensor, torch.ones(6), two),
        (ValueError, "cannot share equally", dist.reduce_scatter_tensor, two, torch.ones(5)),
        (ValueError, "must have 2 tensors, not 1", dist.all_gather, [two], two),
        (ValueError, "share memory", dist.all_gather, [torch.ones(2)] * 2, two),
        (
            ValueError,
            "add up to its 2 rows",
            dist.all_to_all_single,
            two,
            torch.ones(2),
            [1, 2],
            [1, 1],
        ),
        (ValueError, "'root'", dist.broadcast, two, 2),
        (ValueError, "no PE 2", dist.send, two, 2),
    ]:
        with pytest.raises(kind, match=text):
            call(*arguments)
    dist.all_reduce(two)
    same(two, torch.full([2], 2.0))
