"""A long job whose workers keep dying: what the survivors hold, and the weights that it ends with."""

import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from harness import TROUPE, records_of

MINUTES = 10
TRIAL_EPOCHS = 20
JOB = (TROUPE, "train", "--json", "-n", 3, "--slices", 6)


@dataclass
class Holdings:
    megabytes: float
    descriptors: int
    mappings: int
    threads: int

    @staticmethod
    def of(pid: int) -> "Holdings":
        folder = Path(f"/proc/{pid}")
        status = dict(re.findall(r"(\w+):\s*(\d+)", (folder / "status").read_text()))
        return Holdings(
            megabytes=int(status["VmRSS"]) * 1024 / 1e6,
            descriptors=len(os.listdir(folder / "fd")),
            mappings=(folder / "maps").read_text().count("\n"),
            threads=int(status["Threads"]),
        )


@dataclass
class Kill:
    """What the launcher and the worker that is spared held just before it."""

    second: float
    launcher: Holdings
    worker: Holdings


def run_with_kills(epochs: int) -> tuple[str, float, list[Kill]]:
    """Kills one of two workers every second, whatever the job is doing, unless both are being replaced."""
    words = [str(word) for word in (*JOB, "--epochs", epochs, "--max-restarts", 100_000)]
    start = time.monotonic()
    kills: list[Kill] = []
    pids: dict[int, int] = {}
    is_ending = threading.Event()

    def kill_workers(launcher: int) -> None:
        while not is_ending.wait(1 - (time.monotonic() - start) % 1):
            if victims := [rank for rank in (1, 2) if rank in pids]:
                kills.append(Kill(time.monotonic() - start, Holdings.of(launcher), Holdings.of(pids[0])))
                os.kill(pids.pop(random.choice(victims)), signal.SIGKILL)

    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        threading.Thread(target=kill_workers, args=(job.pid,), daemon=True).start()
        for event in map(json.loads, job.stdout or ()):
            match event:
                case {"event": "start", "nodes": nodes}:
                    pids.update({node["rank"]: node["pid"] for node in nodes})
                case {"event": "joined", "rank": rank, "pid": pid}:
                    pids[rank] = pid
                case {"event": "epoch", "epoch": epoch} if epoch >= epochs - 1:
                    is_ending.set()
    is_ending.set()
    if job.returncode != 0:
        sys.exit(f"the job failed after {len(kills)} kills")
    return event["weights_sha256"], time.monotonic() - start, kills


def medians(samples: list[Holdings]) -> str:
    columns = zip(*(vars(sample).values() for sample in samples), strict=True)
    return ", ".join(f"{statistics.median(column):.4g}" for column in columns)


def endurance() -> None:
    """10 minutes with a kill every second, and the same job undisturbed; only when named"""
    _, trial_seconds, _ = run_with_kills(TRIAL_EPOCHS)
    epochs = round(TRIAL_EPOCHS * MINUTES * 60 / trial_seconds)
    weights, seconds, kills = run_with_kills(epochs)

    periods = defaultdict(list)
    for kill in kills:
        periods[int(kill.second / 120) * 2].append(kill)
    print("\n| From minute | Kills | Launcher: MB, descriptors, mappings, threads | A worker |")
    print("|---|---|---|---|")
    for minute, own in periods.items():
        cells = medians([kill.launcher for kill in own]), medians([kill.worker for kill in own])
        print(f"| {minute} | {len(own)} | {' | '.join(cells)} |")
    print(f"\n{epochs} epochs and {len(kills)} kills in {seconds / 60:.1f} minutes: {weights}", flush=True)

    if weights != records_of(*JOB[:3], "-n", 2, "--slices", 6, "--epochs", epochs)[-1]["weights_sha256"]:
        sys.exit("the undisturbed job ends with other weights")
    print("The undisturbed job ends with the same weights.")
