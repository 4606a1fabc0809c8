"""What a job says of its waits and of its calls."""

import re
import time

import farput
import pytest


def test_status_names_the_late_pe() -> None:
    def pe(job: farput.Job) -> None:
        deadline = time.monotonic() + 120
        while job.pe == 0 and "barrier of the world team: PE 0 has not" not in job.status():
            assert time.monotonic() < deadline, job.status()
            time.sleep(0.01)
        job.barrier()

    farput.spawn(3, pe)


def test_a_timeout_says_what_was_seen(job: farput.Job) -> None:
    flag = job.zeros(1, "uint64")
    with pytest.raises(farput.TimedOutError, match=r"heap\+0x0 == 3, but it is 0"):
        job.wait_until(flag, "==", 3, timeout=0.01)


def test_a_profile_counts_puts_only_if_asked(job: farput.Job) -> None:
    assert job.profile() is None
    with farput.start(profile=True) as profiled:
        to, source = profiled.zeros(4, "uint64"), profiled.zeros(4, "uint64")
        profiled.put(to, source, 0)
        assert re.search(r"\nput +1 +32 ", profiled.profile() or "")
