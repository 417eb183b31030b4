"""Starting a job, slow links, TLS, and being watched."""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from collectives import gloo, open_mpi, table
from harness import (
    BIN,
    TROUPE,
    compare,
    on_loopback_only,
    output_of,
    records_of,
    records_of_all,
    spread,
    take_turns,
)
from hosts import available, hosts, mpirun

SHAPED_BYTES = 64 << 20
LINK_BITS_PER_SECOND = 1e9


def start() -> None:
    """from the command to the end of 64 processes that make one small allreduce, beside mpirun"""

    def seconds(*command: object) -> Callable[[], list[float]]:
        def measure() -> list[float]:
            began = time.perf_counter()
            output_of(*on_loopback_only(*command))
            return [time.perf_counter() - began]

        return measure

    with tempfile.TemporaryDirectory() as folder:
        output_of(TROUPE, "certs", folder)
        launcher = (TROUPE, "run", "-n", 64)
        mpi = open_mpi("vader", ranks=64)[:-2]
        contenders = {
            "`troupe run`": seconds(*launcher, "--", BIN / "allreduce"),
            "`troupe run --tls`": seconds(*launcher, "--tls", folder, "--", BIN / "allreduce"),
            "Troupe under mpirun": seconds(*mpi, BIN / "allreduce"),
            "Open MPI": seconds(*mpi, BIN / "bench_mpi", "once"),
        }
        compare("Seconds for 64 processes", take_turns(contenders, 5))


def slowest_of(commands: Sequence[Sequence[object]]) -> list[float]:
    """In milliseconds."""
    return [max(record["microseconds"] for record in records_of_all(commands)) / 1e3]


def shaped() -> None:
    """a 64 MiB allreduce on 4 hosts with 1 Gbit/s links, beside Gloo and Open MPI"""
    if not available():
        print("\n`shaped` is left out: this user cannot make network namespaces.")
        return
    with hosts(4) as four, tempfile.TemporaryDirectory() as folder:
        for host in four:
            host.shape("1gbit")
        work = ("allreduce", SHAPED_BYTES)

        def troupe(*flags: object) -> list[float]:
            where = f"{four[0].address}:7000"
            launcher = (TROUPE, "run", "--hosts", len(four), *flags)
            program = ("--", BIN / "bench_collectives", "ordinary", *work)
            return slowest_of(
                [
                    (*host.enter, *launcher, "--listen" if host is four[0] else "--join", where, *program)
                    for host in four
                ]
            )

        def with_gloo() -> list[float]:
            program = ("env", "GLOO_SOCKET_IFNAME=eth0", BIN / "bench_gloo", tempfile.mkdtemp(dir=folder))
            return slowest_of(
                [(*host.enter, *program, rank, len(four), *work) for rank, host in enumerate(four)]
            )

        def with_mpi(*settings: object) -> list[float]:
            usual = ("--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "mpi_yield_when_idle", 1)
            return slowest_of(
                [(*mpirun(four, Path(folder, "agent")), *usual, *settings, BIN / "bench_mpi", *work)]
            )

        ring = ("--mca", "coll_tuned_use_dynamic_rules", 1, "--mca", "coll_tuned_allreduce_algorithm", 4)
        contenders: dict[str, Callable[[], Sequence[float]]] = {
            "Troupe": troupe,
            "Troupe, `--plain-text`": lambda: troupe("--plain-text"),
            "Gloo": with_gloo,
            "Open MPI": with_mpi,
            "Open MPI, told to use its ring": lambda: with_mpi(*ring),
        }
        times = take_turns(contenders, 3)
    # No allreduce can send less from each host than this.
    least = 2 * (len(four) - 1) / len(four) * SHAPED_BYTES * 8 / LINK_BITS_PER_SECOND * 1e3
    print(
        f"\n| Allreduce of 64 MiB, where the links allow {least:.0f} ms | Milliseconds | Share of the links |"
    )
    print("|---|---|---|")
    for name, values in times.items():
        print(f"| {name} | {spread(values)} | {least / statistics.median(values):.1%} |", flush=True)


def tls() -> None:
    """allreduce over TCP with and without TLS, beside Gloo without"""
    with tempfile.TemporaryDirectory() as folder:
        output_of(TROUPE, "certs", folder)
        launcher = (TROUPE, "run", "-n", 2, "--lane", "tcp")
        program = ("--", BIN / "bench_collectives", "ordinary", "allreduce")
        contenders = {
            "Troupe": (*launcher, *program),
            "Troupe, TLS": (*launcher, "--tls", folder, *program),
            "Gloo, no TLS": gloo(folder),
        }
        add_ratio = table("Allreduce, TCP", contenders, ["8 B", "64 KiB", "1 MiB", "16 MiB"])
    add_ratio("Troupe, TLS / Troupe", ["Troupe, TLS"], "Troupe")


def stripes() -> None:
    """a lane with one thread and with several"""
    cores = len(os.sched_getaffinity(0))
    counts = [count for count in (1, 2, 4, 8) if count <= cores]

    def milliseconds(*words: object) -> Callable[[], list[float]]:
        return lambda: [records_of(*on_loopback_only(BIN / "bench_stripes", *words))[-1]["value"] / 1e3]

    for kind in ("tls", "plain"):
        ends = {f"`--lane-threads {count}`": milliseconds(kind, count) for count in counts}
        compare(f"64 MiB sent and received, {kind}, ms", take_turns(ends, 5))
    with tempfile.TemporaryDirectory() as folder:
        output_of(TROUPE, "certs", folder)
        launcher = (TROUPE, "run", "-n", 2, "--lane", "tcp", "--tls", folder, "--lane-threads")
        program = ("--", BIN / "bench_collectives", "ordinary", "allreduce")
        jobs = {f"`--lane-threads {count}`": (*launcher, count, *program) for count in counts}
        table("Allreduce, TLS", jobs, ["8 B", "64 KiB", "1 MiB", "16 MiB"])


def watching() -> None:
    """what the status, metrics and a timeline cost an epoch of Fashion-MNIST"""

    def epochs(*flags: object, is_watched: bool = False) -> list[float]:
        words = (TROUPE, "train", "--json", "-n", 2, "--epochs", 6, "--listen", "127.0.0.1:7000", *flags)
        script = (
            '"$@" & "$1" status 127.0.0.1:7000 --watch >/dev/null; wait $!' if is_watched else 'exec "$@"'
        )
        records = records_of(*on_loopback_only("sh", "-c", script, "sh", *words))
        return [
            statistics.median([record["seconds"] for record in records if record["event"] == "epoch"][1:])
        ]

    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Callable[[], list[float]]] = {
            "Nothing": epochs,
            "`--metrics`, and `status --watch`": lambda: epochs("--metrics", "127.0.0.1:0", is_watched=True),
            "`--trace`": lambda: epochs("--trace", f"{folder}/trace"),
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(11):
            for name in random.sample(list(contenders), len(contenders)):
                times[name] += contenders[name]()
        compare("Seconds an epoch", times)
    nanoseconds = records_of(BIN / "bench_meter")[0]["nanoseconds"]
    share = nanoseconds * 1e-9 * 469 / statistics.median(times["Nothing"])
    print(f"\nWith nobody watching, a step's counters take {nanoseconds:.0f} ns, which is {share:.3%} of it.")
