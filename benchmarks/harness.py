"""Running contenders in turn, and printing what they took."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BIN = HERE.parent / "build" / "bin"
TROUPE = BIN / "troupe"
LIMIT = 1800


# With these, malloc keeps what a step frees for the next, as it does in Troupe's PyTorch loops. Every
# contender gets them.
KEEPS_MEMORY = ("env", "MALLOC_TRIM_THRESHOLD_=2000000000", "MALLOC_MMAP_THRESHOLD_=33554432")


def peer(script: str) -> tuple[object, ...]:
    return sys.executable, HERE / "peers" / script


def on_loopback_only(*words: object) -> tuple[object, ...]:
    """The command, in a network namespace from which nothing else can be reached."""
    unshare = ("unshare", "--net") if os.geteuid() == 0 else ("unshare", "--map-root-user", "--net")
    return *unshare, "sh", "-c", 'PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@"', "sh", *words


def output_of(*words: object) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=LIMIT)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def records_of(*words: object) -> list[dict[str, Any]]:
    """The lines of JSON that a command prints, with or without the prefixes of `troupe run`."""
    lines = (re.sub(r"^\[\d+\] ", "", line) for line in output_of(*words).splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def records_of_all(commands: Sequence[Sequence[object]]) -> list[dict[str, Any]]:
    """The same for commands that run at once."""
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True))
            for words in commands
        ]
        for job in jobs:
            stack.callback(job.kill)
        output = "".join(job.communicate(timeout=LIMIT)[0] for job in jobs)
        if any(job.returncode != 0 for job in jobs):
            sys.exit(f"{commands[0]} failed")
    return [json.loads(record) for record in re.findall(r"\{.*\}", output)]


def take_turns(
    contenders: Mapping[str, Callable[[], Sequence[float]]], rounds: int
) -> dict[str, list[float]]:
    """Alternates the contenders, so that the machine's moods reach all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            times[name] += measure()
    return times


def spread(values: Sequence[float]) -> str:
    figures = (statistics.median(values), min(values), max(values))
    # Four digits, and no exponent below a million.
    median, least, most = (f"{float(f'{figure:.4g}'):g}" for figure in figures)
    return f"{median} ({least} to {most})"


def compare(title: str, times: Mapping[str, Sequence[float]]) -> None:
    """Prints a table, with each median as a multiple of the first."""
    print(f"\n| {title} | Median (range) | Relative |\n|---|---|---|")
    first = statistics.median(next(iter(times.values())))
    for name, values in times.items():
        print(f"| {name} | {spread(values)} | {statistics.median(values) / first:.2f} |", flush=True)
