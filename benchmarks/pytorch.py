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
    spread,
    take_turns,
)
from parameters import figures_of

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


def awkward() -> None:
    """the calls of torch.distributed on 3, 5 and 7 processes, with odd lengths, beside Gloo"""
    sizes = {"12 kB": 3001, "12 MB": 3_000_017}
    ratios: dict[str, list[str]] = {}
    for ranks in (3, 5, 7):
        program = (*KEEPS_MEMORY, "GLOO_SOCKET_IFNAME=lo", *peer("torch_awkward.py"))
        ours, gloo = (
            figures_of((TROUPE, "run", "-n", ranks, "--", *program, name, *sizes.values()))
            for name in ("troupe", "gloo")
        )
        for call in sorted({name.rpartition(" ")[0] for name in ours}, key=str.casefold):
            own = (gloo[f"{call} {size}"] / ours[f"{call} {size}"] for size in sizes.values())
            ratios.setdefault(call, []).extend(f"{ratio:.1f}" for ratio in own)
    columns = [f"{ranks} ranks, {label}" for ranks in (3, 5, 7) for label in sizes]
    print(f"\n| Gloo's time / Troupe's | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for call, row in ratios.items():
        print(f"| {call} | {' | '.join(row)} |", flush=True)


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
