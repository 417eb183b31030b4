#!/usr/bin/env python3
"""Checks and times Troupe on this host's first GPU in under 8 minutes, and goes on past any failure.

The status is 0 if every check passes, 1 if one fails, and 2 if there is no GPU. A speed that misses its
target is shown in the table, and is no failure.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
SITE = HERE / "site"
TROUPE = SITE / "bin" / "troupe"
STARTED = time.monotonic()
# In seconds from the start. The timings come first, with the card to themselves.
LISTING_END, TIMINGS_END, CHECKS_END = 60, 180, 465

OF_COPY_RATE = 0.9
BESIDE_PYTORCH = {"adam": 1.0, "adam on 1000 tensors": 1.0, "sum of 8 and adam": 1.1}
WITHOUT_TARGET = ("copy", "adam on 1000 tiny tensors", "cast to bfloat16", "finite check", "norm")


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Target:
    """What each kind of program calls the device."""

    kernels: str
    troupe: str
    torch: str


def environment(target: Target, *, for_bin: bool) -> dict[str, str]:
    # pip puts cuBLAS into the package `nvidia`.
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    libraries = [library for folder in folders for library in Path(folder).glob("cu[0-9]*/lib")]
    libraries += [HERE / "lib", SITE / "troupe.libs"] if for_bin else []

    def after(name: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return {
        **os.environ,
        "LD_LIBRARY_PATH": after("LD_LIBRARY_PATH", *libraries),
        "PYTHONPATH": after("PYTHONPATH", SITE),
        "TEST_TROUPE_BUILD": str(SITE),
        "TEST_TROUPE_DEVICE": target.torch,
    }


class Check:
    """Runs the programs of one row, with their output in one log."""

    def __init__(self, target: Target, log: Path, end: float) -> None:
        self.target = target
        self._log = log
        self._end = STARTED + end

    @contextlib.contextmanager
    def lines_of(self, *words: object) -> Iterator[Iterator[str]]:
        """The program's output, as it comes. It must succeed. It and its children end at the deadline."""
        if time.monotonic() >= self._end:
            raise Failed("no time was left")
        command = [str(word) for word in words]
        variables = environment(self.target, for_bin=any(word.startswith("bin/") for word in command))
        with self._log.open("a", buffering=1) as log:
            print("$", *command, file=log)
            options: dict[str, Any] = {"cwd": HERE, "env": variables, "start_new_session": True, "text": True}
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, **options) as process:

                def end_all() -> None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

                def logged() -> Iterator[str]:
                    for line in process.stdout or ():
                        log.write(line)
                        yield line

                timer = threading.Timer(self._end - time.monotonic(), end_all)
                timer.start()
                try:
                    yield logged()
                    status = process.wait()
                finally:
                    timer.cancel()
                    end_all()
        if status != 0:
            raise Failed("out of time" if time.monotonic() >= self._end else f"status {status}")

    def run(self, *words: object) -> str:
        with self.lines_of(*words) as lines:
            return "".join(lines)


def conformance(check: Check, *wrapper: str) -> None:
    options = ("--run_test=arithmetic_test,clients_test", "--log_level=test_suite")
    check.run(*wrapper, "bin/gpu_tests", *options, "--", check.target.kernels)


def sanitized_conformance(check: Check) -> None:
    path = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
        raise Skipped("it is not installed")
    conformance(check, sanitizer, "--error-exitcode=1", "--track-stream-ordered-races=all")


def trained_hash(check: Check, *flags: object, kill: bool = False) -> str:
    events: dict[str, Any] = {}
    job = ("--data", "data", "--epochs", 10, "--slices", 4, "--json")
    with check.lines_of(TROUPE, "train", *job, *flags) as lines:
        for event in map(json.loads, lines):
            if kill and event["event"] == "epoch" and "epoch" not in events:
                os.kill(events["start"]["nodes"][0]["pid"], signal.SIGKILL)
            events[event["event"]] = event
    if kill and "resumed" not in events:
        raise Failed("the job has not noticed the kill")
    if (accuracy := events["done"]["test_accuracy"]) < 0.7:
        raise Failed(f"the accuracy is only {accuracy:.0%}")
    return str(events["done"]["weights_sha256"])


def require_equal(*hashes: str) -> None:
    if len(set(hashes)) > 1:
        raise Failed(f"the hashes are {', '.join(one[:8] for one in hashes)}")


def training(check: Check) -> None:
    device = ("--device", f"{check.target.troupe}:0")
    alone, pair = (trained_hash(check, *device, "-n", processes) for processes in (1, 2))
    require_equal(alone, pair, trained_hash(check, *device, "-n", 2, kill=True))


def shards(check: Check) -> None:
    flags = ("--device", "cpu", "-n", 2, "--shards", 1, "--shard-device")
    require_equal(trained_hash(check, *flags, "cpu"), trained_hash(check, *flags, check.target.troupe))


def require_packages(*names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise Skipped(f"it needs {' and '.join(missing)}")


def pytorch_test(name: str) -> Callable[[Check], None]:
    def run_test(check: Check) -> None:
        require_packages("torch", "pytest")
        options = ("-q", "-p", "no:cacheprovider", "--noconftest", "-c", os.devnull, "-k", name)
        check.run(sys.executable, "-m", "pytest", *options, "tests/python/test_torch_cards.py")

    return run_test


CHECKS: dict[str, Callable[[Check], None]] = {  # The longest first.
    "The conformance suite under compute-sanitizer": sanitized_conformance,
    "A compiled model under the trainer, with a kill": pytorch_test("compiled"),
    "Training through NCCL, whole and sharded, with a kill": pytorch_test("training_through_nccl"),
    "An own loop in float32, with a replacement and a resume": pytorch_test("own_loop and float32"),
    "An own loop in float16, with a replacement and a resume": pytorch_test("own_loop and float16"),
    "The conformance suite": conformance,
    "A CNN under the trainer, with a kill": pytorch_test("convolutions"),
    "A table under the trainer, with a kill": pytorch_test("a_table"),
    "Sharded weights in bfloat16, with shards on the host": pytorch_test("shards_on_the_host"),
    "Collectives through NCCL": pytorch_test("collectives_through_nccl"),
    "The backend on CUDA tensors and side streams": pytorch_test("backend"),
    "troupe train: one hash from 1 process, from 2, and with a kill": training,
    "troupe train: one hash from CPU and GPU shards": shards,
}


class Timings:
    """Rows that came before a failure still count."""

    def __init__(self, elements: int) -> None:
        self._elements = elements
        self._ours: dict[str, list[float]] = {}  # Milliseconds, and the bytes moved.
        self._theirs: dict[str, list[float]] = {}

    def _read(self, rows: dict[str, list[float]], check: Check, *words: object) -> None:
        with check.lines_of(*words) as lines:
            for name, *figures in (line.split("\t") for line in lines):
                rows[name] = [float(figure) for figure in figures]

    def time_troupe(self, check: Check) -> None:
        self._read(self._ours, check, "bin/bench_gpu", self._elements, check.target.kernels)

    def time_pytorch(self, check: Check) -> None:
        require_packages("torch")
        self._read(
            self._theirs, check, sys.executable, "peers/torch_gpu.py", self._elements, check.target.torch
        )

    def _row(self, name: str) -> list[str]:
        (milliseconds, moved), (copy_milliseconds, copied) = self._ours[name], self._ours["copy"]
        share = moved / milliseconds / (copied / copy_milliseconds)
        ratio = self._theirs[name][0] / milliseconds if name in self._theirs else None
        verdicts = [] if name in WITHOUT_TARGET else [(share >= OF_COPY_RATE, f"{OF_COPY_RATE:.0%}")]
        if ratio and name in BESIDE_PYTORCH:
            verdicts.append((ratio >= BESIDE_PYTORCH[name], f"{BESIDE_PYTORCH[name]} times PyTorch"))
        return [
            name,
            f"{milliseconds:.3f}",
            f"{moved / milliseconds / 1e6:.0f}",
            f"{share:.0%}",
            f"{ratio:.2f}" if ratio else "",
            ", ".join(f"{'reaches' if holds else 'MISSES'} {target}" for holds, target in verdicts),
        ]

    def print(self) -> None:
        print(f"\n| {self._elements} elements | ms | GB/s | Of the copy rate | PyTorch / Troupe | Target |")
        print("|---|---|---|---|---|---|")
        for name in self._ours:
            print(f"| {' | '.join(self._row(name))} |")


class JobTimings:
    """PyTorch programs of two processes that share the card, on Troupe and on Gloo."""

    def __init__(self, *, small: bool) -> None:
        self._sizes = [4 << 10] if small else [4 << 10, 1 << 20, 128 << 20]
        self._width = 16 if small else 2048
        self._rows: dict[str, tuple[float, float]] = {}

    def _records(self, check: Check, *words: object) -> list[dict[str, float]]:
        settings = (
            f"BENCH_DEVICE={check.target.torch}",
            f"BENCH_WIDTH={self._width}",
            "GLOO_SOCKET_IFNAME=lo",
        )
        program = ("env", *settings, sys.executable, "peers/torch_job.py", *words)
        output = check.run(TROUPE, "run", "-n", 2, "--", *program)
        return [json.loads(record) for record in re.findall("{.*}", output)]

    def time_allreduce(self, check: Check) -> None:
        require_packages("torch")
        runs = [self._records(check, "allreduce", name, *self._sizes) for name in ("troupe", "gloo")]
        for size in self._sizes:
            ours, gloo = (max(one["microseconds"] for one in run if one["bytes"] == size) for run in runs)
            self._rows[f"all_reduce of {size >> 10} KiB"] = (ours / 1000, gloo / 1000)

    def time_steps(self, check: Check) -> None:
        require_packages("torch")
        gloo = self._records(check, "ddp", "gloo")
        for name, words in {"DDP": ("ddp", "troupe"), "Run": ("run",), "Trainer": ("trainer",)}.items():
            ours = self._records(check, *words)
            if not math.isclose(ours[0]["loss"], gloo[0]["loss"], rel_tol=1e-4):
                raise Failed(f"{name} has learnt something else than DDP on Gloo")
            self._rows[f"A step of {name}"] = (max(one["ms"] for one in ours), max(one["ms"] for one in gloo))

    def print(self) -> None:
        print("\n| 2 processes on the card, ms | Troupe | Gloo | Gloo / Troupe |\n|---|---|---|---|")
        for name, (ours, gloo) in self._rows.items():
            print(f"| {name} | {ours:.3f} | {gloo:.3f} | {gloo / ours:.2f} |")


def report(title: str, work: Callable[[Check], None], target: Target, logs: Path, end: float) -> bool:
    """Prints its row, and returns whether it has not failed."""
    log = logs / f"{'-'.join(''.join(filter(str.isalnum, word)) for word in title.lower().split())}.log"
    log.unlink(missing_ok=True)
    start, outcome = time.monotonic(), "passed"
    try:
        work(Check(target, log, end))
    except Skipped as reason:
        outcome = f"skipped: {reason}"
    except Exception as cause:
        outcome = f"FAILED: {cause if isinstance(cause, Failed) else repr(cause)}; see {log}"
    print(f"| {title} | {time.monotonic() - start:.0f} | {outcome} |\n", end="", flush=True)
    return not outcome.startswith("FAILED")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="use the fake GPU and the CPU")
    parser.add_argument("--elements", type=int, help="of the timings: 256 Mi, or 4,096 in a rehearsal")
    parser.add_argument("--logs", type=Path, default=HERE / "logs", metavar="FOLDER")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose title has this")
    flags = parser.parse_args()
    target = Target("fake", "cpu", "cpu") if flags.rehearse else Target("gpu", "gpu", "cuda")
    logs = flags.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)

    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--upgrade",
        "--target",
    )
    if subprocess.run([*pip, SITE, *HERE.glob("*.whl")]).returncode != 0:
        sys.exit("the wheel needs pip, Python 3.12 or later, and a glibc as new as its name says")
    try:
        listing = Check(target, logs / "devices.log", LISTING_END).run(TROUPE, "devices")
    except Failed as cause:
        print(f"Listing the devices FAILED: {cause}; see {logs / 'devices.log'}")
        return 1
    print(listing)
    if not flags.rehearse and "device:GPU" not in listing:
        print("There is no GPU to check. --rehearse runs the same on the fake GPU and the CPU.")
        return 2

    def run_rows(rows: Mapping[str, Callable[[Check], None]], at_once: int, end: float) -> list[bool]:
        titles = [title for title in rows if flags.only.lower() in title.lower()]
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda title: report(title, rows[title], target, logs, end), titles))

    print("| Check | Seconds | Outcome |\n|---|---|---|", flush=True)
    timings = Timings(flags.elements or (4096 if flags.rehearse else 256 << 20))
    jobs = JobTimings(small=flags.rehearse)
    timed = {
        "Timings of Troupe's kernels": timings.time_troupe,
        "Timings of PyTorch's kernels": timings.time_pytorch,
        "Timings of all_reduce": jobs.time_allreduce,
        "Timings of a step": jobs.time_steps,
    }
    outcomes = run_rows(timed, 1, TIMINGS_END)
    outcomes += run_rows(CHECKS, max(2, len(os.sched_getaffinity(0)) // 4), CHECKS_END)
    timings.print()
    jobs.print()
    if flags.rehearse:
        print("\nThis was a rehearsal: nothing has run on a GPU, and the times mean nothing.")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
