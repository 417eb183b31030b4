"""Draws the tables of docs/performance.md as one chart: the fastest peer's time, divided by Troupe's."""

import argparse
import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib import rcParams
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
PEER = re.compile(
    r"CAF|Open MPI|MPICH|Gloo|PyTorch|Ray|Monarch|DDP on Gloo|torch(run|ft)|FBGEMM|A bare socket"
)
TIME = re.compile(r"([\d.,]+) \(([\d.,]+)(?:-| to )([\d.,]+)\)")

Table = list[list[str]]


class Comparison(NamedTuple):
    label: str
    ratio: float
    least: float
    most: float


def tables_of(page: str) -> Iterator[Table]:
    """Each with one contender in a row."""
    for text in re.findall(r"(?:^\|.*\n)+", page.replace("`", ""), re.M):
        table = [line.strip("| ").split(" | ") for line in text.splitlines() if "---" not in line]
        yield [list(column) for column in zip(*table, strict=True)] if "Troupe" in table[0] else table


def comparisons_in(table: Table) -> Iterator[Comparison]:
    """The first contender is Troupe as it comes."""
    (title, *columns), *rows = table
    for number, column in enumerate(columns, 1):
        times = {
            row[0]: [float(figure.replace(",", "")) for figure in found.groups()]
            for row in rows
            if (found := TIME.fullmatch(row[number]))
        }
        if peers := [name for name in times if PEER.match(name)]:
            peer = min(peers, key=times.__getitem__)
            (ours, our_least, our_most), (theirs, their_least, their_most) = times[rows[0][0]], times[peer]
            what = re.sub(r", (µs|ms)$|, where .*", "", title)
            case = "" if column in ("Median (range)", "Milliseconds") else f": {column}"
            yield Comparison(
                f"{what}{case} [{peer}]", theirs / ours, their_least / our_most, their_most / our_least
            )


def draw(rows: list[Comparison], digest: str) -> None:
    rcParams["svg.fonttype"] = "none"
    rcParams["svg.hashsalt"] = digest
    rcParams["font.size"] = 8
    figure = Figure(figsize=(9, 0.17 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        range(len(rows)),
        [row.ratio - 1 for row in rows],
        left=1,
        xerr=[[row.ratio - row.least for row in rows], [row.most - row.ratio for row in rows]],
        color=["tab:blue" if row.ratio >= 1 else "tab:orange" for row in rows],
        error_kw={"linewidth": 0.6},
    )
    axes.set_xscale("log")
    axes.set_xticks(ticks := (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200), [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows), -1)
    axes.tick_params(labeltop=True)
    axes.grid(axis="x", alpha=0.3)
    axes.set_title("The time of the fastest peer [in brackets], divided by Troupe's")
    figure.savefig(CHART, metadata={"Date": None, "Identifier": digest})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the chart shows other figures")
    rows = [row for table in tables_of(PAGE.read_text()) for row in comparisons_in(table)]
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()
    if not parser.parse_args().check:
        draw(rows, digest)
    elif digest not in CHART.read_text():
        sys.exit(f"{CHART.name} is out of date; run ./dev format")


if __name__ == "__main__":
    main()
