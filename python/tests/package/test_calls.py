"""Puts, gets, atomics, waits and collectives from the host, on each path."""

import array as standard
import weakref
from collections.abc import Callable

import farput
import numpy as np
import pytest
import torch

Spawn = Callable[..., list]


@pytest.mark.parametrize("count", [1, 1000, 300_000])
@pytest.mark.parametrize("wait", [True, False])
def test_puts_and_gets(on_each_path: Spawn, count: int, wait: bool) -> None:
    def pe(job: farput.Job) -> None:
        after, before = (job.pe + 1) % 3, (job.pe - 1) % 3
        inbox, copy = job.zeros(count + 2, "int32"), torch.zeros(count, dtype=torch.int32)
        job.put(inbox[1:-1], np.arange(count, dtype="int32") + job.pe, after, wait=wait)
        job.barrier()
        assert np.array_equal(inbox, [0, *range(before, count + before), 0])
        job.get(copy, inbox[1:-1], after, wait=wait)
        job.quiet()
        assert np.array_equal(copy.numpy(), np.arange(count) + job.pe)

    on_each_path(3, pe)


def test_a_started_put_keeps_its_source_until_a_quiet() -> None:
    with farput.start(backend="tcp", shared_memory=False) as job:
        inbox, source = job.zeros(1 << 20, "uint8"), np.ones(1 << 20, "uint8")
        is_alive = weakref.ref(source)
        job.put(inbox, source, 0, wait=False)
        del source
        assert is_alive() is not None
        job.quiet()
        assert is_alive() is None and np.asarray(inbox).all()


class OnlyOldDlpack:
    """An array of a library from before DLPack 1."""

    def __init__(self, array: object) -> None:
        self.array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream: object = None) -> object:
        return self.array.__dlpack__()


def test_any_librarys_array_serves_on_either_side(job: farput.Job) -> None:
    inbox = job.zeros(2, "float32")
    sources = [
        standard.array("f", [1, 2]),
        torch.tensor([3.0, 4.0], requires_grad=True),
        torch.arange(7.0)[5:],
        OnlyOldDlpack(np.array([[7, 8]], "float32")),
    ]
    views = [inbox, np.asarray(inbox), torch.from_dlpack(inbox), OnlyOldDlpack(inbox)]
    for turn, (to, source) in enumerate(zip(views, sources, strict=True)):
        job.put(to, source, 0)
        job.quiet()
        assert np.asarray(inbox).tolist() == [2 * turn + 1, 2 * turn + 2]


def test_signals_follow_their_data(on_each_path: Spawn) -> None:
    def pe(job: farput.Job) -> None:
        inbox, flags = job.zeros(50_000, "float64"), job.zeros(2, "uint64")
        assert not job.test(flags[1], "!=", 0)
        job.barrier()
        job.put_signal(inbox[:9], np.full(9, 1.0), flags[0], 2**63, 1 - job.pe)
        assert job.wait_until(flags[0], ">", 1) == 2**63
        assert (np.asarray(inbox[:9]) == 1).all()
        job.put(inbox[9:], np.full(49_991, 2.0), 1 - job.pe)
        for _ in range(2):
            job.signal(flags[1], 3, 1 - job.pe, op="add")
        job.wait_until(flags[1], "==", 6)
        assert (np.asarray(inbox[9:]) == 2).all() and job.test(flags[1], "<=", 6)

    on_each_path(2, pe)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_atomics(on_each_path: Spawn, dtype: str) -> None:
    least = 2 if dtype[0] == "u" else -2
    steps = [("set", 6, 6), ("add", 3, 9), ("min", least, least), ("max", 12, 12)]
    if "int" in dtype:
        steps += [("and", 6, 4), ("or", 5, 5), ("xor", 3, 6)]

    def pe(job: farput.Job) -> None:
        words, other, held = job.zeros(3, dtype), 1 - job.pe, 0
        for op, value, result in steps:
            assert job.fetch_atomic(words[0], op, value, other) == held
            job.atomic(words[1], op, value, other)
            job.quiet()
            assert job.fetch(words[1], other) == (held := result)
        assert job.compare_swap(words[0], 1, 40, other) == held
        assert job.compare_swap(words[0], held, 41, other) == held
        assert job.wait_until(words[0], ">=", 40) == 41
        job.barrier()
        assert np.asarray(words).tolist() == [41, held, 0]

    on_each_path(2, pe)


@pytest.mark.parametrize("block", [2, 20_000])
def test_collectives(on_each_path: Spawn, block: int) -> None:
    given = np.random.default_rng(1).integers(1, 9, (3, 3, block), "int32")
    functions = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    functions |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    def pe(job: farput.Job) -> None:
        source, to = job.empty((3, block), "int32"), job.empty((3, block), "int32")
        np.asarray(source)[:] = given[job.pe]
        for op, function in functions.items():
            job.all_reduce(to, source, op=op)
            assert np.array_equal(to, function.reduce(given))
        job.reduce_scatter(to[0], source, op="max")
        assert np.array_equal(to[0], given.max(0)[job.pe])
        job.scan(to, source)
        assert np.array_equal(to, given[: job.pe + 1].sum(0))
        job.scan(to, source, exclusive=True)
        assert np.array_equal(to, given[: job.pe].sum(0))
        job.broadcast(to, source, root=1)
        assert np.array_equal(to, given[1])
        job.all_gather(to, source[2])
        assert np.array_equal(to, given[:, 2])
        job.all_to_all(to, source)
        assert np.array_equal(to, given[:, job.pe])
        job.all_reduce(source)
        assert np.array_equal(source, given.sum(0))

    on_each_path(3, pe)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8])
def test_pytorchs_view_is_reduced_in_place(dtype: torch.dtype) -> None:
    def pe(job: farput.Job) -> list[float]:
        tensor = torch.from_dlpack(job.zeros(4, dtype)).fill_(job.pe - 3)
        job.all_reduce(tensor[1:3])
        return tensor.tolist()

    assert farput.spawn(2, pe) == [[-3, -5, -5, -3], [-2, -5, -5, -2]]


def test_teams(on_each_path: Spawn) -> None:
    def pe(job: farput.Job) -> tuple:
        number = job.zeros(3, "int64")
        np.asarray(number)[:] = 10**job.pe
        row, column = job.world.split_2d(2)
        job.all_reduce(number[0], team=row)
        job.all_reduce(number[1], team=column)
        if backwards := job.world.split(3, -2, 2):
            job.broadcast(number[2], root=0, team=backwards)
            job.barrier(team=backwards)
        job.barrier()
        return np.asarray(number).tolist(), column.rank, backwards and backwards.pes

    assert on_each_path(4, pe) == [
        ([11, 101, 1], 0, None),
        ([11, 1010, 1000], 0, [3, 1]),
        ([1100, 101, 100], 1, None),
        ([1100, 1010, 1000], 1, [3, 1]),
    ]


def test_a_dropped_team_makes_room_for_another(job: farput.Job) -> None:
    assert sum(job.world.split(0, 1, 1).size for _ in range(200)) == 200
