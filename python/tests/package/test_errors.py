"""Wrong arguments, failed peers, deadlines and Ctrl-C."""

import pickle
import signal
import subprocess
from collections.abc import Callable

import farput
import numpy as np
import pytest
import torch

Launch = Callable[..., subprocess.Popen]

# `grid` is a symmetric (2, 3) of float32, `word` one int32, and `flag` one uint64.
WRONG = [
    (TypeError, "source", "job.put(grid, np.zeros((2, 3)), 0)"),
    (TypeError, "source", "job.put(grid, [1.0] * 6, 0)"),
    (TypeError, "source", "job.put(grid, np.zeros((2, 3), '>f4'), 0)"),
    (TypeError, "source", "job.put(grid, torch.zeros(2, 3).to_sparse(), 0)"),
    (TypeError, "source", "job.put(grid, torch.zeros(2, 3, device='meta'), 0)"),
    (ValueError, "source", "job.put(grid, torch.zeros(5), 0)"),
    (ValueError, "source", "job.put(grid, torch.zeros(3, 2), 0)"),
    (ValueError, "source", "job.put(grid, torch.zeros(3, 2).T, 0)"),
    (ValueError, "source", "job.put(grid, torch.zeros(1).expand(6), 0)"),
    (ValueError, "source", "job.put(grid[0, 0], torch.tensor(1j).conj().imag, 0)"),
    (ValueError, "source", "job.put(pair, torch.ones(2, dtype=torch.complex64).conj(), 0)"),
    (ValueError, "source", "job.put(grid, np.zeros(6, 'f4')[::-1], 0)"),
    (ValueError, "to", "job.put(np.zeros((2, 3), 'f4'), grid, 0)"),
    (ValueError, "to", "job.put(np.asarray(grid)[:, 0], torch.zeros(2), 0)"),
    (ValueError, "to", "job.put(other.zeros(6, 'float32'), grid, 0)"),
    (ValueError, "pe", "job.put(grid, grid, 1)"),
    (ValueError, "pe", "job.put(grid, grid, -1)"),
    (TypeError, "pe", "job.put(grid, grid, 'first')"),
    (ValueError, "into", "job.get(np.frombuffer(bytes(24), 'f4'), grid, 0)"),
    (ValueError, "stream", "job.put(grid, grid, 0, stream=0)"),
    (TypeError, "stream", "job.put(grid, grid, 0, stream='default')"),
    (TypeError, "signal", "job.signal(word, 1, 0)"),
    (ValueError, "op", "job.signal(flag, 1, 0, op='xor')"),
    (TypeError, "value", "job.signal(flag, -1, 0)"),
    (ValueError, "word", "job.atomic(grid, 'add', 1, 0)"),
    (TypeError, "word", "job.atomic(pair[0], 'add', 1, 0)"),
    (ValueError, "op", "job.atomic(grid[0, 0], 'xor', 1, 0)"),
    (TypeError, "value", "job.atomic(word, 'add', 1.5, 0)"),
    (ValueError, "value", "job.atomic(word, 'add', 2**31, 0)"),
    (TypeError, "out", "job.fetch(word, 0, out=word)"),
    (ValueError, "compare", "job.wait_until(flag, '=>', 0)"),
    (ValueError, "timeout", "job.wait_until(flag, '==', 0, timeout=float('nan'))"),
    (ValueError, "op", "job.all_reduce(grid, op='and')"),
    (TypeError, "to", "job.all_reduce(pair)"),
    (ValueError, "to", "job.all_reduce(torch.zeros(3))"),
    (ValueError, "to", "job.all_gather(grid, grid[0])"),
    (ValueError, "root", "job.broadcast(grid, root=1)"),
    (ValueError, "team", "job.barrier(team=other.world)"),
    (TypeError, "dtype", "job.zeros(3, 'text')"),
    (ValueError, "shape", "job.zeros((3, -1), 'int8')"),
    (ValueError, "shape", "job.zeros((2**40, 2**40), 'int8')"),
    (TypeError, "shape", "job.zeros(2.5, 'int8')"),
    (ValueError, "shape", "grid.reshape(7)"),
    (ValueError, "heap", "job.zeros(3, 'int8', heap='gpu')"),
    (ValueError, "count", "farput.spawn(0, print)"),
    (TypeError, "store", "farput.start(store={}, rank=0, size=1)"),
    (TypeError, "group", "farput.start(group=-100)"),
]


@pytest.mark.parametrize(("kind", "name", "call"), WRONG)
def test_a_wrong_argument_is_named(job: farput.Job, kind: type, name: str, call: str) -> None:
    with farput.start(job_name="other") as other:
        names = {"job": job, "other": other, "grid": job.zeros((2, 3), "float32")}
        names |= {"word": job.zeros((), "int32"), "flag": job.zeros(1, "uint64")}
        names |= {"pair": job.zeros(2, "complex64"), "np": np, "torch": torch, "farput": farput}
        with pytest.raises(kind, match=f"(argument|while processing) '{name}'"):
            eval(call, names)
        assert not np.asarray(names["grid"]).any()


def test_one_members_wrong_argument_fails_the_collective_on_all() -> None:
    def pe(job: farput.Job) -> tuple:
        array, seen = job.zeros(4, "int32"), []
        wrong_calls = [
            lambda: job.all_reduce(np.zeros(4, "int32") if job.pe else array),
            lambda: job.zeros(4, "text" if job.pe else "int32"),
            lambda: job.free(array[1:] if job.pe else array),
        ]
        for call in wrong_calls:
            with pytest.raises((ValueError, TypeError, farput.Error)) as caught:
                call()
            seen.append((caught.type.__name__, getattr(caught.value, "pe", None)))
        np.asarray(array)[:] = 1
        job.all_reduce(array)
        return seen, np.asarray(array).tolist()

    assert farput.spawn(2, pe, timeout=120) == [
        ([("FailedElsewhereError", 1)] * 3, [2] * 4),
        ([("ValueError", None), ("TypeError", None), ("ValueError", None)], [2] * 4),
    ]


def test_a_timeout_names_the_late_pe_and_a_barrier_goes_on_after_it() -> None:
    def pe(job: farput.Job) -> None:
        flag = job.zeros(1, "uint64")
        if job.pe == 0:
            with pytest.raises(TimeoutError) as caught:
                job.barrier(timeout=0.01)
            copy = pickle.loads(pickle.dumps(caught.value))
            assert (type(copy), copy.pe, copy.loss) == (farput.TimedOutError, 1, "call")
            job.signal(flag, 1, 1)
        else:
            job.wait_until(flag, "==", 1)
        job.barrier()

    farput.spawn(2, pe)


def test_spawn_raises_the_first_cause() -> None:
    def pe(job: farput.Job) -> None:
        if job.pe == 2:
            raise KeyError("the cause")
        job.barrier()

    with pytest.raises(KeyError, match="the cause"):
        farput.spawn(3, pe)
    with pytest.raises(farput.SettingError, match="FARPUT_HEAP_SIZE"):
        farput.spawn(3, pe, heap_size="plenty")


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "1 / 0"])
def test_survivors_name_a_dead_pe_and_shrink(launch: Launch, ending: str) -> None:
    program = f"""
        job = farput.start()
        old = job.zeros(1, "int64")
        memoryview(old)[0] = 10**job.pe
        ready = job.zeros(1, "uint64")
        job.signal(ready, 1, 1, op="add")
        if job.pe == 1:
            job.wait_until(ready, "==", 3)
            {ending}
        try:
            job.barrier()
        except farput.PeerFailedError as error:
            seen = error.pe, error.loss, job.failed_pes
        survivors, numbers = job.shrink()
        with survivors:
            total = survivors.zeros(1, "int64")
            survivors.put(total, old, survivors.pe)
            survivors.barrier()
            survivors.all_reduce(total)
            sys.stdout.write(f"{{seen}} {{numbers}} {{memoryview(total)[0]}}\\n")
        """
    said, _ = launch(program, "farput", "run", "-n", "3", "--grace", "120").communicate(timeout=120)
    assert said.count("(1, 'peer', [1]) [0, None, 1] 101") == 2, said


# The alarm's handler runs only if the wait lets it. Then the test sends the real signal.
INTERRUPTIBLE = """
    import threading
    def say_waiting(number, frame):
        if frame.f_code.co_name in ("wait", "start"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            os.write(1, b"waiting\\n")
    def wait():
        {call}
    def stay(seat):
        other = seat.start([])
        other.zeros(1, "uint64")
        threading.Event().wait()
    first, second = farput._farput.seats(2)
    threading.Thread(target=stay, args=[second], daemon=True).start()
    job = first.start([])
    flag = job.zeros(1, "uint64")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, say_waiting)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted")
    """


@pytest.mark.parametrize(
    "call",
    [
        "job.wait_until(flag, '==', 1)",
        "job.barrier()",
        "job.all_reduce(flag)",
        "job.zeros(1, 'int8')",
        "job.shrink([])",
        "job.finish()",
        "farput.start(rank=0, size=2, job=os.getpid())",
    ],
)
def test_ctrl_c_ends_a_wait(launch: Launch, call: str) -> None:
    process = launch(INTERRUPTIBLE.format(call=call), "timeout", "--foreground", "120")
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert (process.stdout.read(), process.wait()) == ("interrupted\n", 0)


def test_ctrl_c_fails_the_threads_of_spawn(launch: Launch) -> None:
    program = """
        import threading
        ended = threading.Semaphore(0)
        def pe(job):
            try:
                flag = job.zeros(1, "uint64")
                if job.pe == 0:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                job.wait_until(flag, "==", 1)
            finally:
                ended.release()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            farput.spawn(2, pe)
        except KeyboardInterrupt:
            print(ended.acquire() and ended.acquire())
        """
    assert launch(program).communicate(timeout=120)[0] == "True\n"
