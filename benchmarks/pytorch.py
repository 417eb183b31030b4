"""PyTorch on Troupe, beside PyTorch on Gloo."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from harness import (
    KEEPS_MEMORY,
    TROUPE,
    compare,
    on_loopback_only,
    peer,
    records_of,
    records_of_all,
    spread,
    take_turns,
)
from hosts import available, hosts

ROUNDS = 5
SIZES = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}


def job(*words: object) -> list[dict[str, Any]]:
    program = (*KEEPS_MEMORY, "GLOO_SOCKET_IFNAME=lo", *peer("torch_job.py"), *words)
    return records_of(*on_loopback_only(TROUPE, "run", "-n", 2, "--", *program))


def backend() -> None:
    """torch.distributed.all_reduce on one host, beside Gloo"""
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(ROUNDS):
        for name in ("troupe", "gloo"):
            records = job("allreduce", name, *SIZES.values())
            for size in SIZES.values():
                slowest = max(record["microseconds"] for record in records if record["bytes"] == size)
                times.setdefault((name, size), []).append(slowest)
    print("\n| `all_reduce`, µs | Troupe | Gloo | Gloo / Troupe |\n|---|---|---|---|")
    for label, size in SIZES.items():
        ours, gloo = times["troupe", size], times["gloo", size]
        ratio = statistics.median(gloo) / statistics.median(ours)
        print(f"| {label} | {spread(ours)} | {spread(gloo)} | {ratio:.1f} |", flush=True)


def ddp() -> None:
    """a PyTorch step of 16 Mi parameters, beside DistributedDataParallel on Gloo"""
    losses: list[float] = []

    def milliseconds(*words: object) -> Callable[[], list[float]]:
        def measure() -> list[float]:
            records = job(*words)
            losses.extend(record["loss"] for record in records)
            if not math.isclose(min(losses), max(losses), rel_tol=1e-4):
                raise RuntimeError(f"{words} has learnt something else: {losses}")
            return [max(record["ms"] for record in records)]

        return measure

    contenders = {
        "`troupe.torch.Trainer`": milliseconds("trainer"),
        "DDP on Troupe": milliseconds("ddp", "troupe"),
        "DDP on Gloo": milliseconds("ddp", "gloo"),
    }
    compare("A step of 2 processes, ms", take_turns(contenders, ROUNDS))


def transformer_on(count: int, mode: str) -> list[dict[str, Any]]:
    """On that many hosts with links of 1 Gbit/s, or with 1 as two processes of this host."""
    program = (*KEEPS_MEMORY, *peer("torch_transformer.py"))
    if count == 1:
        words = (TROUPE, "run", "-n", 2, "--", "env", "GLOO_SOCKET_IFNAME=lo", *program, mode, 4, 14)
        return records_of(*on_loopback_only(*words))
    with hosts(count) as machines:
        commands = []
        for host in machines:
            host.shape("1gbit")
            role = "--listen" if host is machines[0] else "--join"
            launcher = (TROUPE, "run", "--hosts", count, role, f"{machines[0].address}:7000", "--")
            commands.append((*host.enter, *launcher, "env", "GLOO_SOCKET_IFNAME=eth0", *program, mode, 8, 9))
        return records_of_all(commands)


def transformer() -> None:
    """a transformer of 25 M parameters on one host, and on 2 and 4 at 1 Gbit/s, beside DDP on Gloo"""
    print(
        "\n| Job | Loop | Seconds a step | DDP's / its | Peak MB | Its / DDP's |\n|---|---|---|---|---|---|"
    )
    layouts = {"2 processes": 1, "2 hosts at 1 Gbit/s": 2, "4 hosts at 1 Gbit/s": 4}
    loops = {"ddp": "DDP", "run": "`Run`", "trainer": "`Trainer`"}
    for label, count in layouts.items() if available() else [("2 processes", 1)]:
        runs: dict[str, list[dict[str, Any]]] = {mode: [] for mode in loops}
        for _ in range(3 if count == 1 else 2):
            for mode, records in runs.items():
                records.append(max(transformer_on(count, mode), key=lambda record: record["megabytes"]))
        seconds = {mode: [record["seconds"] for record in own] for mode, own in runs.items()}
        peaks = {mode: max(record["megabytes"] for record in own) for mode, own in runs.items()}
        for mode, name in loops.items():
            if not math.isclose(runs[mode][0]["loss"], runs["ddp"][0]["loss"], rel_tol=1e-3):
                raise RuntimeError(f"they have learnt different things: {runs}")
            speed = statistics.median(seconds["ddp"]) / statistics.median(seconds[mode])
            memory = f"{peaks[mode]:.0f} | {peaks[mode] / peaks['ddp']:.2f}"
            print(f"| {label} | {name} | {spread(seconds[mode])} | {speed:.2f} | {memory} |", flush=True)
