"""Collectives beside Open MPI, MPICH and Gloo."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness import BIN, HERE, TROUPE, on_loopback_only, output_of, peer, records_of

ROUNDS = 5
SIZES = {
    "8 B": 8,
    "4 KiB": 4 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "128 MiB": 128 << 20,
}
PYPI_BIN = Path(sys.executable).parent

Command = Sequence[object]
"""A contender's command, up to the sizes."""


def troupe(lane: str, mode: str = "ordinary", operation: str = "allreduce", ranks: int = 2) -> Command:
    return TROUPE, "run", "-n", ranks, "--lane", lane, "--", BIN / "bench_collectives", mode, operation


def open_mpi(transport: str, operation: str = "allreduce", ranks: int = 2) -> Command:
    settings = {
        "pml": "ob1",
        "btl": f"self,{transport}",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
    }
    flags = [word for name, value in settings.items() for word in ("--mca", name, value)]
    crowded = ("--oversubscribe", "--mca", "mpi_yield_when_idle", 1) if ranks > 2 else ()
    return (
        "mpirun.openmpi",
        "--allow-run-as-root",
        "-n",
        ranks,
        *flags,
        *crowded,
        BIN / "bench_mpi",
        operation,
    )


def mpich(operation: str = "allreduce") -> Command:
    return PYPI_BIN / "mpiexec", "-n", 2, "-bind-to", "core", BIN / "bench_mpich", operation


def gloo(folder: str) -> Command:
    script = 'store=$(mktemp -d -p "$1"); shift; "$0" "$store" 0 2 "$@" & "$0" "$store" 1 2 "$@" && wait $!'
    return "sh", "-c", script, BIN / "bench_gloo", folder, "allreduce"


def table(
    title: str, contenders: Mapping[str, Command], labels: Sequence[str], rounds: int = ROUNDS
) -> Callable[..., None]:
    """Alternates the contenders, and prints each one's median with its range over the rounds.

    Returns a function that adds a row: the fastest of some contenders, divided by another.
    """
    sizes = [SIZES[label] for label in labels]
    times: dict[tuple[str, int], list[float]] = {(name, size): [] for name in contenders for size in sizes}
    for _ in range(rounds):
        for name, command in contenders.items():
            records = records_of(*on_loopback_only(*command, *sizes))
            for size in sizes:  # A call takes as long as its slowest rank.
                times[name, size].append(
                    max(record["microseconds"] for record in records if record["bytes"] == size)
                )

    def figure(value: float) -> str:
        return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{round(value, -3):,.0f}"

    def cell(values: Sequence[float]) -> str:
        return f"{figure(statistics.median(values))} ({figure(min(values))}-{figure(max(values))})"

    def add_ratio(label: str, peers: Sequence[str], ours: str) -> None:
        medians = {key: statistics.median(values) for key, values in times.items()}
        ratios = {size: min(medians[name, size] for name in peers) / medians[ours, size] for size in sizes}
        mean = statistics.geometric_mean(ratio for size, ratio in ratios.items() if size >= SIZES["64 KiB"])
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios.values())
        print(f"| **{label}** (geometric mean from 64 KiB: {mean:.2f}) | {cells} |", flush=True)

    print(f"\n| {title}, µs | {' | '.join(labels)} |\n{'|---' * (len(labels) + 1)}|")
    for name in contenders:
        print(f"| {name} | {' | '.join(cell(times[name, size]) for size in sizes)} |", flush=True)
    return add_ratio


def build_mpich() -> None:
    output_of(
        PYPI_BIN / "mpicxx",
        "-std=c++20",
        "-O3",
        "-march=native",
        HERE / "peers" / "mpi_collectives.cpp",
        "-o",
        BIN / "bench_mpich",
    )


def shm() -> None:
    """allreduce in shared memory, beside Open MPI and MPICH"""
    build_mpich()
    contenders = {
        "Troupe": troupe("shm"),
        "Troupe, its own memory": troupe("shm", "allocated"),
        "Open MPI": open_mpi("vader"),
        "MPICH": mpich(),
        "Troupe, star": troupe("shm", "star"),
    }
    add_ratio = table("Allreduce, shared memory", contenders, list(SIZES))
    add_ratio("Faster MPI / Troupe", ["Open MPI", "MPICH"], "Troupe")
    add_ratio("Faster MPI / Troupe, its own memory", ["Open MPI", "MPICH"], "Troupe, its own memory")


def cached() -> None:
    """the shared-memory sizes that fit in a cache, over many rounds, since core placement sways them most"""
    contenders = {"Troupe": troupe("shm"), "Open MPI": open_mpi("vader")}
    add_ratio = table("Allreduce, 31 rounds", contenders, ["8 B", "4 KiB", "64 KiB", "1 MiB"], 31)
    add_ratio("Open MPI / Troupe", ["Open MPI"], "Troupe")


def tcp() -> None:
    """allreduce over TCP, beside Open MPI and Gloo"""
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "Troupe": troupe("tcp"),
            "Open MPI": open_mpi("tcp"),
            "Gloo": gloo(folder),
            "Gloo in PyTorch": peer("torch_collectives.py"),
            "Troupe, star": troupe("tcp", "star"),
        }
        add_ratio = table("Allreduce, TCP", contenders, list(SIZES))
    add_ratio("Open MPI / Troupe", ["Open MPI"], "Troupe")
    add_ratio("Faster Gloo / Troupe", ["Gloo", "Gloo in PyTorch"], "Troupe")


def crowded() -> None:
    """allreduce with 4 and 8 processes, beside Open MPI"""
    for ranks in (4, 8):
        contenders = {"Troupe": troupe("shm", ranks=ranks), "Open MPI": open_mpi("vader", ranks=ranks)}
        add_ratio = table(f"Allreduce, {ranks} processes", contenders, ["8 B", "1 MiB", "16 MiB", "128 MiB"])
        add_ratio("Open MPI / Troupe", ["Open MPI"], "Troupe")


def moves() -> None:
    """broadcast, allgather, reduce-scatter and all-to-all, beside Open MPI and MPICH"""
    build_mpich()
    sizes = ["8 B", "64 KiB", "1 MiB", "16 MiB"]
    for operation in ("broadcast", "allgather", "reduce_scatter", "all_to_all"):
        title = operation.capitalize().replace("_", "-")
        on_host = {
            "Troupe": troupe("shm", operation=operation),
            "Open MPI": open_mpi("vader", operation),
            "MPICH": mpich(operation),
        }
        add_ratio = table(f"{title}, shared memory", on_host, sizes)
        add_ratio("Faster MPI / Troupe", ["Open MPI", "MPICH"], "Troupe")
        if operation in ("broadcast", "allgather"):
            over_tcp = {"Troupe": troupe("tcp", operation=operation), "Open MPI": open_mpi("tcp", operation)}
            table(f"{title}, TCP", over_tcp, sizes)


def numpy() -> None:
    """Group.allreduce on NumPy arrays, beside mpi4py"""
    program = peer("numpy_collectives.py")
    contenders = {
        "Troupe": (TROUPE, "run", "-n", 2, "--", *program, "troupe"),
        "Open MPI in mpi4py": (*open_mpi("vader")[:-2], "env", "MPI4PY_LIBMPI=libmpi.so.40", *program, "mpi"),
        "MPICH in mpi4py": (*mpich()[:-2], *program, "mpi"),
    }
    add_ratio = table("Allreduce of a NumPy array", contenders, ["8 B", "4 KiB", "64 KiB", "1 MiB", "16 MiB"])
    add_ratio("Faster MPI / Troupe", ["Open MPI in mpi4py", "MPICH in mpi4py"], "Troupe")


def stalls() -> None:
    """what a waiting rank costs, and how soon the others know of a death"""
    print("\n| Lane | Share of a core while waiting | Death known, ms | Smaller group has summed, ms |")
    print("|---|---|---|---|")
    for lane in ("shm", "tcp"):
        command = TROUPE, "run", "-n", 3, "--lane", lane, "--", BIN / "bench_stalls"
        records = [record for _ in range(3) for record in records_of(*command)]
        share, heard, resumed = (
            max(record[key] for record in records) for key in ("core_share", "heard", "resumed")
        )
        print(f"| `{lane}` | {share:.2%} | {heard * 1e3:.0f} | {resumed * 1e3:.0f} |", flush=True)
