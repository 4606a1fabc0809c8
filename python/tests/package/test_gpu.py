"""Device heaps, streams and graphs, with PEs as threads on one GPU."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import farput
import numpy as np
import pytest
import torch

cupy = pytest.importorskip("cupy", reason="these tests need CuPy and a GPU")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

EXAMPLES = Path(__file__).parents[3] / "examples" / "python"
HEAPS = pytest.mark.parametrize("heap", ["device", "host"])


def spawn(count: int, pe: Callable[[farput.Job], object], heap: str = "device") -> list:
    def finishing(job: farput.Job) -> object:
        with job:
            return pe(job)

    return farput.spawn(count, finishing, heap=heap, gpu=0, timeout=10)


def read(job: farput.Job, array: farput.Array) -> list:
    copy = np.empty(array.shape, array.dtype)
    job.get(copy, array, job.pe)
    return copy.tolist()


def test_pytorch_and_cupy_share_device_memory_that_outlives_the_job() -> None:
    def pe(job: farput.Job) -> tuple:
        array = job.zeros((2, 2), "float32")
        with pytest.raises(TypeError, match="is on a GPU"):
            np.asarray(array)
        return array.address, torch.from_dlpack(array), cupy.from_dlpack(array.peer(1 - job.pe))

    (address, first, second), (_, second_again, _) = spawn(2, pe)
    assert (first.data_ptr(), first.device) == (address, torch.device("cuda:0"))
    second += 3
    assert (first.tolist(), second_again.tolist()) == ([[0, 0]] * 2, [[3, 3]] * 2)


def test_a_host_call_waits_for_the_kernels_that_fill_its_argument() -> None:
    with farput.start(heap="device") as job:
        inbox = job.zeros(2, "float32")
        for stream in [torch.cuda.current_stream(), torch.cuda.Stream()]:
            with torch.cuda.stream(stream):
                for value in [1.0, 2.0]:
                    source = torch.zeros(2, device="cuda")
                    torch.cuda._sleep(50_000_000)
                    job.put(inbox, source.fill_(value), 0)
                    job.quiet()
                    assert read(job, inbox) == [value, value]
        copy = cupy.zeros(2, "float32")
        job.get(copy, inbox, 0)
        assert copy.tolist() == [2, 2]


def test_a_stream_waits_for_the_other_stream_that_fills_its_argument() -> None:
    with farput.start(heap="device") as job:
        device, inbox, stream = job.device(), job.zeros(2, "float32"), torch.cuda.Stream()
        for value in [1.0, 2.0]:
            source = torch.zeros(2, device="cuda")
            torch.cuda._sleep(50_000_000)
            job.put(inbox, source.fill_(value), 0, stream=stream)
            device.synchronize(stream)
            assert read(job, inbox) == [value, value]
        with pytest.raises(ValueError, match="argument 'source' must be on GPU 0"):
            job.put(inbox, torch.zeros(2), 0, stream=stream)


@HEAPS
def test_calls_on_a_stream(heap: str) -> None:
    def pe(job: farput.Job) -> None:
        me, other = job.pe, 1 - job.pe
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            mine = torch.tensor([1, 2, 3, 4], dtype=torch.int32, device="cuda") + 10 * me
            copy, old = torch.zeros_like(mine), torch.zeros_like(mine)
            rows, flags = job.zeros((7, 4), "int32"), job.zeros(2, "uint64")
            stream.synchronize()
            device, on = job.device(), {"stream": stream}

            job.put_signal(rows[0], mine, flags[0], 1, other, **on)
            job.wait_until(flags[0], "==", 1, **on)
            job.barrier(**on)
            job.get(copy, rows[0], other, **on)
            job.all_reduce(rows[1], rows[0], **on)
            job.reduce_scatter(rows[2, :2], rows[0], op="max", **on)
            job.broadcast(rows[3], mine, root=1, **on)
            job.all_gather(rows[4], mine[:2], **on)
            job.all_to_all(rows[5], mine, **on)
            job.atomic(rows[6, 0], "add", 5, other, **on)
            job.fetch_atomic(rows[6, 0], "or", 2, other, out=old[0], **on)
            job.compare_swap(rows[6, 0], 7, -9, other, out=old[1], **on)
            job.fetch(rows[6, 0], other, out=old[2], **on)
            job.signal(flags[1], 4, other, op="add", **on)
            job.quiet(**on)
            device.synchronize(stream)
            job.barrier()

            assert (copy.tolist(), old.tolist()) == (mine.tolist(), [5, 7, -9, 0])
        assert read(job, flags) == [1, 4]
        assert read(job, rows) == [
            [10 * other + i for i in (1, 2, 3, 4)],
            [12, 14, 16, 18],
            [11 + 2 * me, 12 + 2 * me, 0, 0],
            [11, 12, 13, 14],
            [1, 2, 11, 12],
            [1 + 2 * me, 2 + 2 * me, 11 + 2 * me, 12 + 2 * me],
            [-9, 0, 0, 0],
        ]

    spawn(2, pe, heap)


def test_a_graph_replays_a_teams_collective() -> None:
    def pe(job: farput.Job) -> list:
        total, stream = job.zeros(2, "float32"), cupy.cuda.Stream(non_blocking=True)
        job.put(total, np.ones(2, "float32"), job.pe)
        device, view = job.device(), cupy.from_dlpack(total)
        job.barrier()
        with stream:
            stream.begin_capture()
            job.all_reduce(view, team=job.world.split(0, 1, 2), stream=stream)
            graph = stream.end_capture()
        graph.upload(stream)
        job.barrier()
        for _ in range(3):
            graph.launch(stream)
        device.synchronize(stream)
        job.barrier()
        return read(job, total)

    assert spawn(2, pe) == [[8, 8]] * 2


def test_a_kernels_timeout_is_raised_by_synchronize_and_by_finish() -> None:
    job = farput.start(timeout=0.05)
    device, flag, stream = job.device(), job.zeros(1, "uint64"), cupy.cuda.Stream()
    job.wait_until(flag, "==", 1, stream=stream)
    with pytest.raises(farput.Error, match="timed out"):
        device.synchronize(stream)
    job.wait_until(flag, "==", 1, stream=stream)
    stream.synchronize()
    with pytest.raises(farput.Error, match="timed out"):
        job.finish()


@pytest.mark.parametrize("example", ["cupy_kernel.py", "triton_kernel.py"])
def test_examples(example: str) -> None:
    command = ["farput", "run", "-n", "2", sys.executable, EXAMPLES / example]
    assert subprocess.check_output(command, text=True, timeout=120).count("verified") == 2
