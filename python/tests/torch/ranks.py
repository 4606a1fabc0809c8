"""Runs a test's body on ranks that are forked, since importing PyTorch again takes seconds."""

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection

import farput.torch  # noqa: F401
import pytest
import torch
import torch.distributed as dist

PATIENCE = 120
HOST = ("shared memory", "tcp")
EVERYWHERE = (*HOST, "gpu")

Body = Callable[[int], object]


def run(body: Body, size: int, place: str) -> list[object]:
    """Calls `body(rank)` on each rank. Gives each one's result, or None for one that was killed."""
    # This count does not start CUDA, which would not survive the fork.
    if place == "gpu" and torch.cuda.device_count() == 0:
        pytest.skip("this machine has no GPU")

    def be_rank(rank: int, folder: str, report: Connection) -> None:
        try:
            torch.set_num_threads(1)
            if place == "tcp":
                os.environ.update(FARPUT_BACKEND="tcp", FARPUT_SHARED_MEMORY="off")
            gpu = rank % torch.cuda.device_count() if place == "gpu" else None
            if place == "gpu":
                torch.cuda.set_device(gpu)
            dist.init_process_group(
                "farput",
                f"file://{folder}/store",
                timedelta(seconds=PATIENCE),
                size,
                rank,
                device_id=gpu,
            )
            if place == "gpu":
                torch.set_default_device("cuda")
            result = body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
            report.send((result, None))
        except BaseException:
            report.send((None, f"rank {rank}: {traceback.format_exc()}"))

    forking, ranks, outcomes = multiprocessing.get_context("fork"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                reports, report = forking.Pipe(duplex=False)
                ranks.append(
                    (forking.Process(target=be_rank, args=(rank, folder, report)), reports)
                )
                ranks[-1][0].start()
                report.close()
            for process, reports in ranks:
                assert reports.poll(2 * PATIENCE), "a rank hangs"
                try:
                    outcomes.append(reports.recv())
                except EOFError:
                    process.join()
                    outcomes.append(
                        (None, None if process.exitcode == -9 else f"status {process.exitcode}")
                    )
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()
    failures = [failure for _, failure in outcomes if failure]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for result, _ in outcomes]


def on_ranks(
    size: int, places: Sequence[str] = EVERYWHERE, killed: Sequence[int] = ()
) -> Callable[[Body], Callable[[str], None]]:
    """Makes a test of a body, for each of `places`. On a GPU, that is the default device."""

    def make_test(body: Body) -> Callable[[str], None]:
        @pytest.mark.parametrize("place", places)
        def test(place: str) -> None:
            has_ended = run(lambda rank: body(rank) is None, size, place)
            assert [rank for rank in range(size) if not has_ended[rank]] == list(killed)

        return test

    return make_test


def values(seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers, so that sums and products of three are exact."""
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randint(
        0, 2 if dtype is torch.bool else 5, shape, generator=generator, device="cpu"
    )
    return numbers.to(torch.get_default_device(), dtype)


def same(got: object, expected: object) -> None:
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
