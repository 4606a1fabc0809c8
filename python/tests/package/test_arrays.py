"""Allocating, viewing, sharing and freeing arrays."""

import gc
import hashlib
import weakref

import farput
import numpy as np
import pytest
import torch

NUMPY_TYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMPY_TYPES += ["float16", "float32", "float64", "bool", "complex64", "complex128"]


@pytest.mark.parametrize("name", NUMPY_TYPES)
def test_numpy_and_pytorch_share_the_memory(job: farput.Job, name: str) -> None:
    array = job.zeros((2, 3), np.dtype(name))
    views = [np.asarray(array), np.from_dlpack(array), torch.from_dlpack(array).numpy()]
    views[0][1, 2] = 1
    for view in views:
        assert (view.dtype, view.shape, view.ctypes.data) == (name, (2, 3), array.address)
        assert view.tolist() == [[0, 0, 0], [0, 0, 1]]
    assert (array.dtype, array.size, array.nbytes) == (name, 6, views[0].nbytes)
    assert hashlib.sha256(array).digest() == hashlib.sha256(views[0].tobytes()).digest()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_types_that_only_pytorch_has(job: farput.Job, dtype: torch.dtype) -> None:
    array = job.zeros(3, dtype)
    job.put(array, torch.tensor([1.0, -2.0, 0.5]).to(dtype), 0)
    job.quiet()
    assert torch.from_dlpack(array).float().tolist() == [1.0, -2.0, 0.5]
    with pytest.raises(TypeError, match="torch.from_dlpack"):
        np.asarray(array)


def test_types_are_named_as_each_library_names_them(job: farput.Job) -> None:
    given = [np.float32, torch.int16, " Float64", int, float, bool, np.bool_]
    expected = ["float32", "int16", "float64", "int64", "float64", "bool", "bool"]
    assert [job.empty(1, dtype).dtype for dtype in given] == expected


@pytest.mark.parametrize(
    "index", [1, -1, (1, 2), (2, 3, -1), slice(1, None), (0, slice(1, 3)), slice(5, 9), ()]
)
def test_indexing_selects_what_numpy_does(job: farput.Job, index: object) -> None:
    array = job.empty((3, 4, 5), "int32")
    whole = np.asarray(array)
    whole.flat = range(60)
    assert array[index].shape == whole[index].shape
    assert np.asarray(array[index]).tolist() == whole[index].tolist()
    assert np.asarray(array.reshape(60)[7]) == 7


@pytest.mark.parametrize("index", [3, -4, (0, 0, 0), slice(0, 3, 2), (slice(None), 0)])
def test_an_index_outside_or_with_gaps_is_refused(job: farput.Job, index: object) -> None:
    with pytest.raises(IndexError):
        job.empty((3, 4), "int32")[index]


def test_an_element_is_not_silently_unequal_to_a_number(job: farput.Job) -> None:
    array = job.zeros(2, "int32")
    with pytest.raises(TypeError, match="numpy.asarray"):
        assert array[0] == 0
    assert array[0] == array[-2] and array[0] != array[1]


def test_empty_arrays_work(job: farput.Job) -> None:
    array = job.zeros((0, 3), "float32")
    job.put(array, torch.zeros(0, 3), 0)
    job.all_reduce(array)
    assert np.asarray(array).shape == (0, 3)
    job.free(array)


def test_a_peers_view_reaches_its_memory_if_that_is_mapped() -> None:
    def pe(job: farput.Job) -> list[int] | None:
        array = job.zeros(3, "int64")
        if (theirs := array[1:].peer(1 - job.pe)) is not None:
            np.asarray(theirs)[:] = 10 + job.pe
        job.barrier()
        return None if theirs is None else np.asarray(array).tolist()

    for settings in [{}, {"platform": "cpu", "heap": "device"}]:
        assert farput.spawn(2, pe, **settings) == [[0, 11, 11], [0, 10, 10]]
    assert farput.spawn(2, pe, backend="tcp", shared_memory=False) == [None, None]


def test_both_heaps_are_in_one_job() -> None:
    with farput.start(platform="cpu") as job:
        on_host, on_device = job.zeros(2, "int32"), job.zeros(2, "int32", heap="device")
        np.asarray(on_host)[:] = [4, 5]
        job.put(on_device, on_host, 0)
        job.quiet()
        assert (on_host.heap, on_device.heap) == ("host", "device")
        assert np.asarray(on_device).tolist() == [4, 5]
        assert job.device().address(on_device[1]) == on_device.address + 4
        assert len(job.device().handle) == 256


@pytest.mark.parametrize("settings", [{}, {"platform": "cpu", "heap": "device"}])
def test_arrays_outlive_their_job(settings: dict[str, str]) -> None:
    def pe(job: farput.Job) -> tuple:
        array = job.zeros(1 << 20, "int32")
        np.asarray(array)[:] = job.pe + 1
        views = np.asarray(array), torch.from_dlpack(array.peer(1 - job.pe))
        job.finish()
        with pytest.raises(farput.LeftError):
            job.put(array[0], np.int32(0), 0)
        return *views, weakref.ref(job)

    own, theirs, job = farput.spawn(2, pe, **settings)[0]
    gc.collect()
    assert job() is None
    own += 5
    theirs += 5
    assert (own == 6).all() and (theirs == 7).all()


@pytest.mark.parametrize(
    "share", [np.asarray, torch.from_dlpack, memoryview, lambda it: it[1:].__dlpack__()]
)
def test_an_array_is_not_freed_under_a_library_that_shares_it(
    job: farput.Job, share: object
) -> None:
    array = job.zeros(4, "float32")
    part, shared = array[:2], share(array)
    with pytest.raises(BufferError, match="'array' is still in use"):
        job.free(array)
    with pytest.raises(ValueError, match="whole array"):
        job.free(part)
    del shared
    job.free(array)
    for use in [share, job.free, lambda it: job.put(it, it, 0), lambda it: it.peer(0)]:
        with pytest.raises(ValueError, match="has been freed"):
            use(array)
    with pytest.raises(ValueError, match="has been freed"):
        np.asarray(part)


def test_freeing_gives_the_room_back() -> None:
    with farput.start(heap_size="1 MiB") as job:
        array = job.empty(600_000, "uint8")
        with pytest.raises(farput.HeapFullError, match="FARPUT_HEAP_SIZE"):
            job.empty(600_000, "uint8")
        job.free(array)
        assert job.empty(600_000, "uint8").address == array.address
