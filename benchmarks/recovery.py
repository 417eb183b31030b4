"""Losing a process, beside torchrun, and what the snapshots cost."""

import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from harness import BIN, HERE, TROUPE, compare, on_loopback_only, records_of, spread

ROUNDS = 3
STEPS_AN_EPOCH = 469
Figures = dict[str, float]


def largest_of(*command: object) -> Figures:
    records = sorted(records_of(*on_loopback_only(*command)), key=lambda record: record["value"])
    return {record["name"]: record["value"] for record in records}


def default_job() -> Figures:
    figures: Figures = {}
    words = [str(TROUPE), "train", "-n", "2", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        for event in map(json.loads, job.stdout or ()):
            if event["event"] == "start":
                pids = [node["pid"] for node in event["nodes"]]
            elif event["event"] == "epoch" and event["epoch"] == 2:
                figures["seconds a step"] = event["seconds"] / STEPS_AN_EPOCH
                time.sleep(random.random())
                figures["killed at"] = time.monotonic()
                os.kill(pids[1], signal.SIGKILL)
            elif event["event"] == "resumed":
                figures["resumed at"] = time.monotonic()
                figures["seconds redone"] = event["steps_redone"] * figures["seconds a step"]
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pids[0]}/status").read_text())
                figures["megabytes"] = int(peak[0]) * 1024 / 1e6
                job.kill()
    return figures


def own_loop(kind: str, milliseconds: int, processes: int) -> Figures:
    return largest_of(TROUPE, "run", "-n", processes, "--", BIN / "bench_recovery", kind, milliseconds)


def torchrun(kind: str) -> Figures:
    flags = "--nproc-per-node=2", "--max-restarts=1", "--monitor-interval=0.01", "--master-addr=127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        script = HERE / "peers" / "torch_restart.py"
        return largest_of(sys.executable, "-m", "torch.distributed.run", *flags, script, kind, folder)


def column(runs: Sequence[Figures], name: str, unit: float = 1) -> list[float]:
    return [figures[name] * unit for figures in runs]


def pauses(runs: Sequence[Figures]) -> list[float]:
    return [1000 * (figures["resumed at"] - figures["killed at"]) for figures in runs]


def in_turn(contenders: Sequence[Callable[[], Figures]], rounds: int) -> list[list[Figures]]:
    runs = [[measure() for measure in contenders] for _ in range(rounds)]
    return [list(own) for own in zip(*runs, strict=True)]


def show_loss(job: str, ours: Sequence[Figures], theirs: Sequence[Figures]) -> None:
    ratio = statistics.median(pauses(theirs)) / statistics.median(pauses(ours))
    redone = max(column(ours, "seconds redone"))
    peak = max(column(ours, "megabytes"))
    cells = spread(pauses(ours)), spread(pauses(theirs)), f"{ratio:.1f}", f"{redone:.2f}", f"{peak:.0f}"
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def recovery() -> None:
    """from a kill to the next step, beside torchrun's restart, and the cost of snapshots"""
    heads = "Troupe", "torchrun", "torchrun / Troupe", "Most redone, s", "Peak MB"
    print(f"\n| Kill to next step, ms | {' | '.join(heads)} |\n|---|---|---|---|---|---|")
    show_loss("`troupe train -n 2`", *in_turn([default_job, partial(torchrun, "default")], 5))
    costs = []
    for kind, job in (("dense", "16 Mi parameters"), ("table", "10 million rows")):
        ours = [partial(own_loop, kind, *layout) for layout in ((1000, 2), (0, 2), (1000, 3))]
        contenders = [*ours, partial(torchrun, kind)]
        protected, bare, apart, theirs = in_turn(contenders, ROUNDS)
        show_loss(job, protected, theirs)
        show_loss(f"{job}, shard apart", apart, theirs)
        costs.append((job, protected, bare))

    print(
        "\n| Job | A step without snapshots, ms | With, ms | Ratio | Peak MB without |\n|---|---|---|---|---|"
    )
    for job, protected, bare in costs:
        without, with_them = (column(runs, "seconds a step", 1000) for runs in (bare, protected))
        ratio = statistics.median(with_them) / statistics.median(without)
        peak = max(column(bare, "megabytes"))
        print(f"| {job} | {spread(without)} | {spread(with_them)} | {ratio:.2f} | {peak:.0f} |")


def snapshots() -> None:
    """the default job with snapshots, and without"""

    def epochs(milliseconds: int) -> list[float]:
        return [
            record["seconds"]
            for record in records_of(BIN / "bench_snapshots", milliseconds)
            if record["event"] == "epoch" and record["epoch"] > 1
        ]

    intervals = {"No snapshots": 10**9, "One a second, the default": 1000, "50 a second": 20}
    times: dict[str, list[float]] = {name: [] for name in intervals}
    for _ in range(25):  # The effect is smaller than that of a fixed place in the order.
        for name in random.sample(list(intervals), len(intervals)):
            times[name] += epochs(intervals[name])
    compare("Seconds an epoch of `troupe train -n 2`", times)
