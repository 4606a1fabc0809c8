"""The work of scripts/plot."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Row = dict[str, Any]
# For each label, the value at each place along the x axis.
Series = dict[str, dict[str, float]]

OURS = "farput"


def series(rows: list[Row], pattern: str) -> Series:
    """The rows whose names match, and their references. Of two alike, the first counts.

    The pattern has the groups x and who.
    """
    found: Series = {}
    references: Series = {}
    for row in rows:
        if match := re.fullmatch(pattern, row["name"]):
            who = match["who"] or OURS
            label = OURS + who if who.startswith(",") else who
            found.setdefault(label, {}).setdefault(match["x"], row["value"])
            if reference := row["reference"]:
                points = references.setdefault(reference["name"], {})
                points.setdefault(match["x"], reference["value"])
    if not found:
        sys.exit(
            f"no row is named like {pattern!r}: run `farput bench bandwidth direct nvshmem --json`"
        )
    return found | references


def draw(axes: Axes, lines: Series, title: str, unit: str, labels: list[str]) -> None:
    for label, points in lines.items():
        style = f"C{labels.index(label)}" + ("o-" if OURS in label else "x--")
        axes.plot(list(points), list(points.values()), style, label=label, markersize=4)
    axes.set(title=title, ylabel=unit, yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.tick_params("x", labelrotation=45)
    axes.grid(alpha=0.3, which="both")


def figures(rows: list[Row]) -> Iterator[tuple[str, list[tuple[Series, str]], str]]:
    """Each plot's name, its panels with their titles, and its unit."""
    grid = r", (?P<x>\d+ x \d+) threads: (?P<who>.* 3\.4\.5 .*|farput's kernel)"
    calls = [(series(rows, call + grid), call) for call in ("p", "8 B putmem_nbi")]
    yield (
        "proxy-rate",
        [(lines, f"{call}, by blocks x threads") for lines, call in calls],
        "million/s",
    )
    block_put = r"block put, (?P<x>\d+ .iB), {} x 1024 threads(?P<who>.*)"
    blocks = [(series(rows, block_put.format(count)), f"Blocks: {count}") for count in (1, 16, 128)]
    yield "direct-bandwidth", blocks, "GB/s"
    host = [row for row in rows if row["unit"] == "GB/s"]
    sizes = r", (?P<x>\d+ .iB)(?P<who>)"
    yield "host-bandwidth", [(series(host, call + sizes), call) for call in ("put", "get")], "GB/s"


def main(results: Path, folder: Path) -> None:
    rows = [row for part in json.loads(results.read_text())["sections"] for row in part["rows"]]
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9})
    for name, panels, unit in figures(rows):
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        labels = list(dict.fromkeys(label for lines, _ in panels for label in lines))
        for nth, (lines, title) in enumerate(panels, start=1):
            draw(figure.add_subplot(1, len(panels), nth), lines, title, unit, labels)
        legend = max(
            (axes.get_legend_handles_labels() for axes in figure.axes),
            key=lambda both: len(both[1]),
        )
        figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
