"""Prints the benchmark's figures, worst first. scripts/bench-shmem calls it.

Each argument is a file named `SETTING.PROGRAM`, with the output of that program's runs.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

INTERFACES = {"rust": "Rust", "shmem": "shmem.h", "native": "farput.h"}
PEER = "open-mpi"


@dataclass
class Case:
    """One case's runs: by program, its nanoseconds and its time over the floor's."""

    runs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    over_floor: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    floor: str = ""

    def time(self, program: str) -> float:
        return median(self.runs[program])

    def speedups(self) -> dict[str, float]:
        ours = [name for name in INTERFACES if name in self.runs and PEER in self.runs]
        return {name: self.time(PEER) / self.time(name) for name in ours}

    def least_speedup(self) -> float:
        return min(self.speedups().values(), default=float("inf"))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show(setting: str, cases: dict[str, Case]) -> None:
    columns = [*INTERFACES.values(), "Open MPI", "As fast"]
    print(f"\n{setting + ', ns':46}", *(f"{title:>10}" for title in columns))
    for name, case in sorted(cases.items(), key=lambda item: item[1].least_speedup()):
        cells = [figure(case.time(p)) if p in case.runs else "" for p in [*INTERFACES, PEER]]
        cells.append(f"{case.least_speedup():.2f}" if case.speedups() else "")
        ratios = [median(ratios) for ratios in case.over_floor.values()]
        floor = f"  {max(ratios):.2f} x {case.floor}" if ratios else ""
        print(f"{name:46}", *(f"{cell:>10}" for cell in cells), floor)
    for program, title in INTERFACES.items():
        speedups = [s[program] for case in cases.values() if program in (s := case.speedups())]
        if speedups:
            mean, slower = geometric_mean(speedups), sum(speedup < 1 for speedup in speedups)
            print(f"{title}: {mean:.2f} times as fast over {len(speedups)} cases, {slower} slower")


def main() -> None:
    settings: dict[str, dict[str, Case]] = defaultdict(lambda: defaultdict(Case))
    for path in map(Path, sys.argv[1:]):
        program = path.suffix[1:]
        for line in path.read_text().splitlines():
            name, time, floor, floor_time = line.split("\t")
            case = settings[path.stem][name]
            case.runs[program].append(float(time))
            if floor:
                case.floor = floor
                case.over_floor[program].append(float(time) / float(floor_time))
    for setting, cases in settings.items():
        show(setting, cases)


if __name__ == "__main__":
    main()
