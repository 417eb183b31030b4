"""A transformer under Troupe's loops, beside DDP and FSDP2 on Gloo."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from harness import KEEPS_MEMORY, TROUPE, on_loopback_only, peer, records_of, records_of_all, spread
from hosts import available, hosts

Job = Callable[[str], list[dict[str, Any]]]

SMALL, LARGE = (512, 8), (768, 10)  # The width and the layers, of 25 M and 71 M parameters.
PROGRAM = (*KEEPS_MEMORY, *peer("torch_transformer.py"))


def on_this_host(processes: int, size: tuple[int, ...], loop: str) -> list[dict[str, Any]]:
    words = (TROUPE, "run", "-n", processes, "--", "env", "GLOO_SOCKET_IFNAME=lo", *PROGRAM, loop, *size)
    return records_of(*on_loopback_only(*words))


def on_slow_links(count: int, size: tuple[int, ...], loop: str, each: int = 1) -> list[dict[str, Any]]:
    """Every record also has the bytes that a host has sent, on average."""
    with hosts(count) as machines:
        commands = []
        for host in machines:
            host.shape("1gbit")
            role = "--listen" if host is machines[0] else "--join"
            launcher = (
                TROUPE,
                "run",
                "-n",
                each,
                "--hosts",
                count,
                role,
                f"{machines[0].address}:7000",
                "--",
            )
            commands.append((*host.enter, *launcher, "env", "GLOO_SOCKET_IFNAME=eth0", *PROGRAM, loop, *size))
        records = records_of_all(commands)
        sent = statistics.mean(host.sent_bytes() for host in machines)
    return [{**record, "sent": sent} for record in records]


def print_heading() -> None:
    print(
        "\n| Job | Loop | Seconds a step | DDP's / its | Peak MB | Its / DDP's |\n|---|---|---|---|---|---|"
    )


def print_rows(label: str, job: Job, loops: Mapping[str, str], rounds: int) -> None:
    """The first loop is DDP. One on the meta device has other first weights."""
    runs: dict[str, list[dict[str, Any]]] = {loop: [] for loop in loops}
    for _ in range(rounds):
        for loop, records in runs.items():
            records.append(max(job(loop), key=lambda record: record["megabytes"]))
    seconds = {loop: [record["seconds"] for record in own] for loop, own in runs.items()}
    peaks = {loop: max(record["megabytes"] for record in own) for loop, own in runs.items()}
    for loop, name in loops.items():
        if not math.isclose(
            runs[loop][0]["loss"], runs["ddp"][0]["loss"], rel_tol=0.05 if "meta" in loop else 1e-3
        ):
            raise RuntimeError(f"they have learnt different things: {runs}")
        speed = statistics.median(seconds["ddp"]) / statistics.median(seconds[loop])
        memory = f"{peaks[loop]:.0f} | {peaks[loop] / peaks['ddp']:.2f}"
        print(f"| {label} | {name} | {spread(seconds[loop])} | {speed:.2f} | {memory} |", flush=True)


def transformer() -> None:
    """a transformer of 25 M parameters on one host, and on 2 and 4 at 1 Gbit/s, beside DDP on Gloo"""
    print_heading()
    loops = {"ddp": "DDP", "run": "`Run`", "trainer": "`Trainer`"}
    print_rows("2 processes", functools.partial(on_this_host, 2, (*SMALL, 4, 14)), loops, 3)
    for count in (2, 4) if available() else ():
        print_rows(
            f"{count} hosts at 1 Gbit/s", functools.partial(on_slow_links, count, (*SMALL, 8, 9)), loops, 2
        )


def sharded() -> None:
    """71 M parameters with sharded weights, on 4 and 8 processes, beside DDP and FSDP2 on Gloo"""
    print_heading()
    loops = {
        "ddp": "DDP",
        "fsdp": "FSDP2",
        "sharded": "`shard_weights`",
        "sharded-meta": "the same, from `meta`",
    }
    for count, rounds in ((4, 2), (8, 1)):
        print_rows(
            f"{count} processes", functools.partial(on_this_host, count, (*LARGE, 1, 8)), loops, rounds
        )


def bfloat16() -> None:
    """25 M parameters with bfloat16 gradients on 2 hosts at 1 Gbit/s, beside DDP with and without its hook"""
    loops = {
        "ddp": "DDP",
        "ddp-bfloat16": "DDP with its bfloat16 hook",
        "run-bfloat16": "`Run`, bfloat16",
        "trainer-bfloat16": "`Trainer`, bfloat16",
    }
    if available():
        print_heading()
        print_rows("2 hosts at 1 Gbit/s", functools.partial(on_slow_links, 2, (*SMALL, 1, 14)), loops, 2)


def packed() -> None:
    """25 M parameters on 2 hosts at 1 Gbit/s, with 1 and 4 processes on each: a step's time and bytes"""
    if not available():
        return
    print(
        "\n| Processes on each host | Loop | Seconds a step | DDP's / its | MB that a host sends in a step |"
    )
    print("|---|---|---|---|---|")
    few, many = 8, 14  # Steps. The difference leaves out the bytes of the start.
    for each in (1, 4):
        seconds = {}
        for loop, name in {"ddp": "DDP", "run": "`Run`", "trainer": "`Trainer`"}.items():
            short, long = (on_slow_links(2, (*SMALL, 1, steps), loop, each)[0] for steps in (few, many))
            seconds[loop] = long["seconds"]
            sent = (long["sent"] - short["sent"]) / (many - few) / 1e6
            speed = seconds["ddp"] / seconds[loop]
            print(f"| {each} | {name} | {seconds[loop]:.2f} | {speed:.2f} | {sent:.0f} |", flush=True)
