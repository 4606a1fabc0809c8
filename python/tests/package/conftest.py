"""The package's tests run against whichever `farput` is installed, and use its command."""

import subprocess
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import farput
import pytest

PATHS = {
    "shared memory": {},
    "tcp": {"backend": "tcp", "shared_memory": False},
    "device heap": {"platform": "cpu", "heap": "device"},
}


@pytest.fixture(params=PATHS)
def on_each_path(request: pytest.FixtureRequest) -> Callable[..., list]:
    """Like `farput.spawn`, once for each way that data can take. The job ends with `finish`."""

    def spawn(count: int, pe: Callable[[farput.Job], object]) -> list:
        def finishing(job: farput.Job) -> object:
            with job:
                return pe(job)

        return farput.spawn(count, finishing, timeout=120, **PATHS[request.param])

    return spawn


@pytest.fixture
def job() -> Iterator[farput.Job]:
    with farput.start(timeout=120) as job:
        yield job


@pytest.fixture
def launch() -> Iterator[Callable[..., subprocess.Popen]]:
    """Starts a program, given as text, behind a launcher's command."""
    with ExitStack() as started:

        def launch(program: str, *launcher: str) -> subprocess.Popen:
            source = "import os, signal, sys, farput\n" + textwrap.dedent(program)
            process = subprocess.Popen(
                [*launcher, sys.executable, "-uc", source],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            started.enter_context(process)
            started.callback(process.kill)
            return process

        yield launch
