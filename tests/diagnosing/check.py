"""Runs the tutorial on hangs, and `farput status`, profiles and debuggers on OpenSHMEM programs.

scripts/checks/26-diagnosing starts it in a folder that has the program `stuck`, with `farput`,
`oshcc` and `oshrun` on the path. Nothing here depends on how fast a job starts: a report is asked
for again until it is right, and a time limit is doubled.
"""

import json
import os
import pty
import re
import signal
import subprocess
import time
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IS_ROOT = os.geteuid() == 0
AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"
PATIENCE = [1, 2, 4, 8, 16, 32]


def run(command: str) -> tuple[int, str]:
    """The status of a shell command, and all that it has printed."""
    done = subprocess.run(
        ["bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )
    return done.returncode, done.stdout


def steady(text: str) -> str:
    """The text without what differs between runs: times, processes, hosts and the layout."""
    text = re.sub(r"process \d+( on \S+?(?=\.$))?", "process N", text, flags=re.MULTILINE)
    # Which PE of a job that is being stopped goes first is a matter of chance.
    text = re.sub(r"^farput: PE \d+ .*\n", "", text, flags=re.MULTILINE)
    return re.sub(r" +", " ", re.sub(r"\d+\.\d+ s|\b\d+s\b", "T", text)).strip()


def eventually(ask: Callable[[], str], *parts: str) -> str:
    """Asks until the answer has all the parts."""
    deadline = time.monotonic() + 120
    while True:
        answer = ask()
        if all(part in steady(answer) for part in parts):
            return answer
        if time.monotonic() > deadline:
            raise AssertionError(f"expected {parts} in:\n{answer}")
        time.sleep(0.1)


@contextmanager
def started(command: str) -> Iterator[int]:
    """The process of a launcher, which is ended afterwards."""
    with subprocess.Popen(["bash", "-c", f"exec {command}"], stderr=subprocess.DEVNULL) as job:
        try:
            yield job.pid
        finally:
            job.terminate()


def status_of(process: int, *parts: str, prefix: str = "") -> str:
    return eventually(lambda: run(f"{prefix} farput status {process}")[1], *parts)


THREE_WAYS = (
    "0 T wait_until levels[2] >= 7, but it is -3",
    "1 T lock lock, which PE 0 holds",
    "2-3 T barrier of the world team: PEs 0-1 have not arrived",
    "All other PEs wait for PE 0.",
)
PE_1_IS_LATE = (
    "0, 2 T barrier of the world team: PE 1 has not arrived",
    "All other PEs wait for PE 1, which is not in a wait",
)


class Diagnosing(unittest.TestCase):
    def assert_has(self, text: str, *parts: str) -> None:
        for part in parts:
            self.assertIn(part, steady(text))

    def test_the_tutorial_prints_what_it_says(self) -> None:
        page = (ROOT / "docs/finding-a-hang.md").read_text()
        steps = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
        self.assertEqual(len(steps), page.count("```sh"))
        for commands, expected in steps:
            for seconds in PATIENCE:
                _, said = run(re.sub(r"(--timeout|sleep) 2", rf"\1 {seconds}", commands))
                if steady(said) == steady(expected) or " 2" not in commands:
                    break
            self.assertEqual(steady(said), steady(expected))

    def test_variables_and_locks_are_named_by_their_symbols(self) -> None:
        with started("oshrun -np 4 ./stuck waits") as launcher:
            status_of(launcher, *THREE_WAYS)
            as_json = f"farput status --json {launcher}"
            [job] = json.loads(
                eventually(
                    lambda: run(as_json)[1],
                    '"pes":[2,3],"state":"waiting"',
                    '"awaits":[0,1]',
                    '"awaits":[0]',
                )
            )["jobs"]
            [wait] = job["groups"][0]["waits"]
            variable = [wait["variable"][field] for field in ("name", "seen", "compare", "wanted")]
            self.assertEqual(variable, ["levels[2]", "-3", ">=", "7"])
            self.assertEqual(job["groups"][2]["waits"][0]["awaits"], [0, 1])
            status_of(job["pes"][3]["process"], *THREE_WAYS)

    def test_different_psyncs_are_pointed_out(self) -> None:
        with started("oshrun -np 3 ./stuck psyncs") as launcher:
            status_of(
                launcher,
                "0-1 T barrier of the active set of PEs 0-2 with pSync sync_a: PE 2 has not",
                "PEs 0-1 passed pSync sync_a, but PE 2 passed pSync sync_b",
                "There is a cycle: PEs 0-1 wait for PE 2, which waits for PEs 0-1.",
            )

    def test_a_timeout_names_the_variable(self) -> None:
        status, said = run("FARPUT_TIMEOUT=0.1 ./stuck variable")
        self.assertEqual(status, 1)
        self.assert_has(said, "(PE 0 in wait_until levels[2] >= 7, but it is -3)")

    def test_ctrl_backslash_prints_a_report_and_ends_nothing(self) -> None:
        launcher, terminal = pty.fork()
        if launcher == 0:
            os.execvp("oshrun", ["oshrun", "-np", "3", "./stuck", "late"])
        try:
            status_of(launcher, *PE_1_IS_LATE)
            said: list[str] = []

            def press() -> str:
                os.write(terminal, b"\x1c")
                said.append(os.read(terminal, 1 << 16).decode().replace("\r", ""))
                return "".join(said)

            eventually(press, *PE_1_IS_LATE)
            status_of(launcher, *PE_1_IS_LATE)
        finally:
            os.kill(launcher, signal.SIGKILL)
            os.waitpid(launcher, 0)
            os.close(terminal)

    @unittest.skipUnless(IS_ROOT, "making network namespaces needs root")
    def test_a_stopped_pe_is_found_on_another_machine_under_mpirun(self) -> None:
        Path("two-hosts.sh").write_text("""
            mpirun -x FARPUT_BACKEND=tcp -n 4 ./stuck late &
            until [[ $(farput status $! 2>&1) == *'0, 2-3 '*'PE 1 has not'* ]]; do sleep 0.1; done
            process() { farput status --json $1 | jq --exit-status ".jobs[0].pes[$2].process"; }
            until own=$(process $! 0) && late=$(process $! 1); do sleep 0.1; done
            kill -STOP "$late"
            until farput status "$own" | grep -B 9 'which is stopped'; do sleep 0.1; done
        """)
        self.assert_has(
            run(f"{ROOT}/scripts/two-hosts bash two-hosts.sh")[1],
            "A job of 4 PEs, over tcp",
            "0, 2-3 T barrier of the world team: PE 1 has not arrived",
            "All other PEs wait for PE 1, which is stopped by a signal or a debugger.",
        )

    @unittest.skipUnless(IS_ROOT, "acting as another user needs root")
    def test_only_the_jobs_own_user_gets_an_answer(self) -> None:
        with started(f"{AS_NOBODY} oshrun -np 3 ./stuck late") as launcher:
            status_of(launcher, *PE_1_IS_LATE, prefix=AS_NOBODY)
            # Root can find the socket, so here it is the job that refuses.
            for prefix in ("", AS_NOBODY.replace("65534", "65533")):
                status, said = run(f"{prefix} farput status {launcher}")
                self.assertEqual(status, 1)
                self.assert_has(said, "only a job's own user may ask")

    def test_a_profile_counts_calls_that_c_would_do_by_itself(self) -> None:
        for settings, path in (
            ("", "shared memory"),
            ("FARPUT_BACKEND=tcp FARPUT_SHARED_MEMORY=0", "tcp"),
        ):
            status, said = run(f"FARPUT_PROFILE=1 {settings} oshrun -np 3 ./stuck work")
            self.assertEqual((status, said.count("the profile of")), (0, 1), said)
            self.assert_has(
                said,
                "the profile of PEs 0-2 of 3",
                "\nput 30 12000 ",
                "\natomic 30 240 ",
                "\nwait_until 30 0 ",
                "\nfence 30 0 ",
                "\nbarrier 33 0 ",
                f" 2 0 {path} ",
            )
        self.assertEqual(run("oshrun -np 3 ./stuck work"), (0, ""))

    def test_misuse_stops_in_a_debugger_or_prints_a_backtrace(self) -> None:
        _, said = run("gdb -nx -batch -ex run -ex backtrace -ex continue --args ./stuck misuse")
        self.assert_has(said, "there is no PE 99", "SIGTRAP", "the_careless_caller", "code 01")
        status, said = run("./stuck misuse")
        self.assertEqual((status, said.count("\n")), (1, 1), said)
        status, said = run("FARPUT_BACKTRACE=1 ./stuck misuse")
        self.assertEqual(status, 1)
        self.assert_has(said, "there is no PE 99", "the_careless_caller", "stuck.c:")


if __name__ == "__main__":
    unittest.main(verbosity=2)
