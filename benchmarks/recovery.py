"""Losing a process, beside torchrun and torchft, and what the replicas cost."""

import contextlib
import json
import os
import random
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from endurance import JOB, run_with_kills
from harness import BIN, HERE, KEEPS_MEMORY, TROUPE, compare, on_loopback_only, peer, records_of, spread

ROUNDS = 3
Figures = dict[str, float]


def largest_of(*command: object) -> Figures:
    records = sorted(records_of(*on_loopback_only(*command)), key=lambda record: record["value"])
    return {record["name"]: record["value"] for record in records}


def first_record(*command: object) -> Figures:
    return records_of(*on_loopback_only(*command))[0]


def default_job() -> Figures:
    figures: Figures = {}
    words = [str(TROUPE), "train", "-n", "2", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        for event in map(json.loads, job.stdout or ()):
            if event["event"] == "start":
                pids = [node["pid"] for node in event["nodes"]]
            elif event["event"] == "epoch" and event["epoch"] == 2:
                time.sleep(random.random())
                figures["killed at"] = time.monotonic()
                os.kill(pids[1], signal.SIGKILL)
            elif event["event"] == "resumed":
                figures["resumed at"] = time.monotonic()
                if event["steps_redone"] > 0:
                    sys.exit("the job has gone back, so this is not the whole cost of the kill")
                peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pids[0]}/status").read_text())
                figures["megabytes"] = int(peak[0]) * 1024 / 1e6
                job.kill()
    return figures


def own_loop(kind: str, copies: int, processes: int) -> Figures:
    return largest_of(TROUPE, "run", "-n", processes, "--", BIN / "bench_recovery", kind, copies)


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
    peak = max(column(ours, "megabytes"))
    cells = spread(pauses(ours)), spread(pauses(theirs)), f"{ratio:.1f}", f"{peak:.0f}"
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def recovery() -> None:
    """from a kill to the next step, beside torchrun's restart, and the cost of replicas"""
    titles = "Troupe", "torchrun", "torchrun / Troupe", "Peak MB"
    print(f"\n| Kill to next step, ms | {' | '.join(titles)} |\n|---|---|---|---|---|")
    show_loss("`troupe train -n 2`", *in_turn([default_job, partial(torchrun, "default")], 5))
    costs = []
    for kind, job in (("dense", "16 Mi parameters"), ("table", "10 million rows")):
        ours = [partial(own_loop, kind, *layout) for layout in ((2, 2), (1, 2), (2, 3))]
        contenders = [*ours, partial(torchrun, kind)]
        protected, bare, apart, theirs = in_turn(contenders, ROUNDS)
        show_loss(job, protected, theirs)
        show_loss(f"{job}, shard apart", apart, theirs)
        costs.append((job, protected, bare))

    print("\n| Job | A step with 1 copy, ms | With 2 | Ratio | Peak MB with 1 | With 2 | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for job, protected, bare in costs:
        one, two = (column(runs, "seconds a step", 1000) for runs in (bare, protected))
        least, most = (max(column(runs, "megabytes")) for runs in (bare, protected))
        times = f"{spread(one)} | {spread(two)} | {statistics.median(two) / statistics.median(one):.2f}"
        print(f"| {job} | {times} | {least:.0f} | {most:.0f} | {most / least:.2f} |")


def replicas() -> None:
    """the default job with one copy of each piece, and with two"""
    times: dict[str, list[float]] = {"`--copies 1`": [], "`--copies 2`, the default": []}
    for _ in range(10):  # In random order, since a fixed place in it has an effect of its own.
        for copies, own in random.sample(list(enumerate(times.values(), 1)), len(times)):
            events = records_of(TROUPE, "train", "-n", 2, "--epochs", 4, "--copies", copies, "--json")
            own += [event["seconds"] for event in events if event["event"] == "epoch" and event["epoch"] > 1]
    compare("Seconds an epoch of `troupe train -n 2`", times)


def kills() -> None:
    """a job of 3 processes that loses one every second, beside the same undisturbed"""
    epochs = 20
    times: dict[str, list[float]] = {"Undisturbed": [], "One kill a second": []}
    for _ in range(ROUNDS):
        start = time.monotonic()
        expected = records_of(*JOB, "--epochs", epochs)[-1]["weights_sha256"]
        times["Undisturbed"].append(time.monotonic() - start)
        weights, seconds, struck = run_with_kills(epochs)
        if weights != expected or len(struck) < seconds - 3:
            sys.exit(f"{len(struck)} kills in {seconds:.0f} s have ended with {weights}, and not {expected}")
        times["One kill a second"].append(seconds)
    compare(f"Seconds for {epochs} epochs of `troupe train -n 3 --slices 6`", times)


def torchft() -> None:
    """the longest wait for a step around a kill, with 16 Mi parameters on 3 processes, beside torchft"""
    script = (*KEEPS_MEMORY, *peer("torch_kill.py"))
    commands = [(TROUPE, "run", "-n", 3, "--", *script, loop) for loop in ("run", "trainer")]
    runs = in_turn([partial(first_record, *command) for command in (*commands, (*script, "torchft"))], ROUNDS)
    print("\n| Seconds | Troupe | `Trainer` | torchft | Troupe / torchft | `Trainer` / torchft |")
    print("|---|---|---|---|---|---|")
    for label, name in (("A step", "usual"), ("The longest wait around the kill", "longest")):
        times = [column(own, name) for own in runs]
        ratios = [f"{statistics.median(ours) / statistics.median(times[-1]):.2f}" for ours in times[:-1]]
        print(f"| {label} | {' | '.join([*map(spread, times), *ratios])} |")


def lost_head(hosts: int) -> Figures:
    """Launchers with one trainer each, of which the first is killed with its trainer."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def launch(*flags: object) -> subprocess.Popen[str]:
            words = list(map(str, (TROUPE, "train", "--json", *flags)))
            job = stack.enter_context(
                subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            )
            stack.callback(job.kill)
            return job

        first = launch("--slices", hosts, "--epochs", 50, "--checkpoint", folder)
        others: list[subprocess.Popen[str]] = []
        for event in map(json.loads, first.stdout or ()):
            if event["event"] == "start":
                others = [launch("--join", folder) for _ in range(hosts - 1)]
            elif event["event"] == "resumed" and event["trainers"] == hosts:
                break
        time.sleep(1 + random.random())
        figures = {"killed at": time.monotonic()}
        first.kill()
        successor = select.select([job.stdout for job in others if job.stdout], [], [], 60)[0][0]
        resumed = next(event for event in map(json.loads, successor) if event["event"] == "resumed")
        if resumed["from"] != "memory":
            sys.exit("the job has gone back, so this is not the whole cost of the kill")
        return {**figures, "resumed at": time.monotonic()}


def heads() -> None:
    """from a killed head to the next step, and what a job's log costs while nothing fails"""
    print("\n| From a killed head to the next step | ms |\n|---|---|")
    for hosts in (2, 3, 5):
        print(f"| {hosts} launchers | {spread(pauses([lost_head(hosts) for _ in range(5)]))} |", flush=True)
    times: dict[str, list[float]] = {"No folder": [], "A folder, and so a log": []}
    for _ in range(6):
        for has_log, own in random.sample(list(enumerate(times.values())), len(times)):
            with tempfile.TemporaryDirectory() as folder:
                flags = ("--checkpoint", folder, "--checkpoint-every", 10**6) if has_log else ()
                events = records_of(TROUPE, "train", "-n", 2, "--epochs", 4, *flags, "--json")
            own += [event["seconds"] for event in events if event["event"] == "epoch" and event["epoch"] > 1]
    compare("Seconds an epoch of `troupe train -n 2`", times)


def limping() -> None:
    """jobs with slow workers, beside DDP"""
    jobs = {
        "All at 20 ms": (20, (20, 20, 20, 20, 20)),
        "One at 160 ms": (20, (20, 20, 20, 160, 20)),
        "The first at 160 ms": (20, (160, 20, 20, 20, 20)),
        "Two at 15 ms and three at 45, with 45 slices": (45, (15, 45, 15, 45, 45)),
    }
    print(
        "\n| Seconds for 300 steps | Troupe | DDP | DDP / Troupe | Troupe / first row | Of the summed rate |"
    )
    print("|---|---|---|---|---|---|")
    healthy = 0.0
    for label, (slices, paces) in jobs.items():
        start = (
            TROUPE,
            "run",
            "-n",
            len(paces),
            "--",
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            *peer("torch_limping.py"),
        )
        runs = in_turn([partial(first_record, *start, loop, slices, *paces) for loop in ("run", "ddp")], 1)
        ours, theirs = (own[0]["seconds"] for own in runs)
        healthy = healthy or ours
        least = 300 * slices / sum(1000 / pace for pace in paces)
        beside = f"{ours / healthy:.2f}" if slices == 20 else ""
        print(
            f"| {label} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {beside} | {least / ours:.0%} |"
        )
