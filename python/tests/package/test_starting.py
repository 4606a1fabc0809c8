"""The ways to start a job, and what an installation holds."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import farput
import numpy as np
import pytest
import torch.distributed as dist

Launch = Callable[..., subprocess.Popen]

EXAMPLES = Path(__file__).parents[3] / "examples" / "python"


def sum_of_pes(job: farput.Job) -> tuple[int, int]:
    with job:
        total = job.zeros(1, "int64")
        np.asarray(total)[0] = job.pe + 1
        job.all_reduce(total)
        return job.pe, np.asarray(total).item()


def test_the_example_runs_alone_and_under_launchers() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for count, launcher in [(1, []), (3, ["farput", "run", "-n", "3"]), (2, torchrun)]:
        command = [*launcher, sys.executable, EXAMPLES / "ring.py"]
        assert f"{count} PEs: verified" in subprocess.check_output(command, text=True, timeout=300)


def test_a_store_starts_one_job_after_another() -> None:
    store = dist.HashStore()

    def pe(rank: int) -> list:
        return [sum_of_pes(farput.start(store=store, rank=rank, size=3)) for _ in range(2)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(pe, range(3))) == [[(rank, 6)] * 2 for rank in range(3)]


def test_a_store_names_the_pes_that_never_came() -> None:
    store = dist.HashStore()
    store.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(farput.StartError, match=r"PEs \[0, 2\] did not reach the store"):
        farput.start(store=store, rank=1, size=3)


def test_a_process_group_starts_a_job_of_its_members(launch: Launch, tmp_path: Path) -> None:
    program = f"""
        import torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=3)
        group = dist.new_group([0, 2])
        if rank != 1:
            with farput.start(group=group) as job:
                print("PE", job.pe, "of", job.size)
        dist.barrier()
        dist.destroy_process_group()
        """
    ranks = [launch(program.replace("int(sys.argv[1])", str(rank))) for rank in range(3)]
    said = [process.communicate(timeout=300)[0] for process in ranks]
    assert "PE 0 of 2" in said[0] and "PE 1 of 2" in said[2], said


def test_settings_are_taken_as_python_has_them() -> None:
    for timeout in [0.002, timedelta(milliseconds=2), "2 ms"]:
        with farput.start(timeout=timeout, gpu=None, heap_size=1e6, platform="cpu") as job:
            # Once it has a GPU, a lone PE cannot know that the wait is in vain.
            assert job.gpu is None
            with pytest.raises(farput.TimedOutError, match="after 2ms"):
                job.wait_until(job.zeros(1, "int8"), "==", 1)
    with pytest.raises(farput.SettingError, match="did you mean FARPUT_HEAP_SIZE"):
        farput.start(heapsise=1)


def test_puts_of_a_program_that_never_finishes_still_arrive(launch: Launch) -> None:
    program = """
        import ctypes
        job = farput.start(backend="tcp", shared_memory=False)
        # With this, Python never drops the job.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(job))
        inbox = job.zeros(1 << 24, "uint8")
        if job.pe == 0:
            job.put(inbox, b"x" * (1 << 24), 1, wait=False)
        else:
            try:
                job.barrier()
            except farput.PeerFinishedError:
                print(bytes(inbox).count(b"x"))
        """
    said, _ = launch(program, "farput", "run", "-n", "2").communicate(timeout=120)
    assert said == f"{1 << 24}\n"


def test_a_forked_child_neither_uses_nor_ends_its_parents_job(launch: Launch) -> None:
    program = """
        job = farput.start(platform="cpu")
        job.device()
        if os.fork() == 0:
            try:
                job.barrier()
            except farput.InvalidError as error:
                sys.exit(0 if "forked child" in str(error) else 1)
            sys.exit(1)
        assert os.wait()[1] == 0
        job.barrier()
        job.finish()
        """
    process = launch(program, "farput", "run", "-n", "2")
    said, _ = process.communicate(timeout=120)
    assert process.returncode == 0, said


def test_the_installation_has_headers_and_stubs_and_links_no_framework(tmp_path: Path) -> None:
    package = Path(farput.__file__).parent
    assert (package / "py.typed").exists() and (package / "_farput.pyi").exists()
    source = tmp_path / "kernel.cpp"
    source.write_text(
        "#include <farput/device.hpp>\nstatic_assert(sizeof(farput::Context) == 256);"
    )
    with farput.start(platform="cpu") as job:
        subprocess.run(["c++", "-fsyntax-only", *job.device().compiler_options, source], check=True)
    needed = subprocess.check_output(["ldd", package / "_farput.abi3.so"], text=True)
    assert not [name for name in ("libpython", "libtorch", "libcuda", "libnvrtc") if name in needed]
    assert farput.__version__ in subprocess.check_output(["farput", "--version"], text=True)


def test_the_manuals_programs_that_need_no_gpu_run(launch: Launch) -> None:
    page = (EXAMPLES.parents[1] / "docs" / "python.md").read_text()
    programs = [it for it in re.findall(r"```python\n(.*?)```", page, re.S) if "device" not in it]
    processes = [launch(program, "farput", "run", "-n", "2") for program in programs]
    outcomes = [(process.communicate(timeout=300)[0], process.returncode) for process in processes]
    assert len(outcomes) >= 3 and all(status == 0 for _, status in outcomes), outcomes


def test_every_public_name_has_a_docstring() -> None:
    classes = [farput.Job, farput.Array, farput.Team, farput.Device]
    members = [getattr(farput, name) for name in farput.__all__ if callable(getattr(farput, name))]
    members += [it for kind in classes for name, it in vars(kind).items() if name[0] != "_"]
    assert [it for it in members if not it.__doc__] == []


@pytest.mark.skipif("TWO_HOSTS_LINK" not in os.environ, reason="it needs scripts/two-hosts")
def test_tcp_beside_an_rdma_port_warns_with_the_pip_command(launch: Launch, tmp_path: Path) -> None:
    program = f"""
        import torch.distributed as dist
        with farput.start(store=dist.FileStore("{tmp_path}/store", 2), rank=RANK, size=2) as job:
            print("over", job.backend)
        """
    # PE 0 has a mount namespace of its own, in which the kernel seems to list an active port.
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    mock = f"mount -t tmpfs none /sys/class && mkdir -p {port} && echo '4: ACTIVE' >{port}/state"
    first = launch(
        program.replace("RANK", "0"), "unshare", "-m", "sh", "-c", f'{mock} && "$@"', "-"
    )
    second = launch(program.replace("RANK", "1"), "ip", "netns", "exec", "second")
    said = first.communicate(timeout=300)[0]
    assert "SlowNetworkWarning: jobs across machines use tcp, though the RDMA port mlx5_0:1" in said
    assert "run: pip install --force-reinstall" in said and "features=ibverbs,libfabric" in said
    assert "over tcp" in said and "over tcp" in second.communicate(timeout=300)[0]
