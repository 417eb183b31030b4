"""Shards, optimizers and tables beside their peers."""

import statistics
from collections.abc import Callable, Mapping

from collectives import Command, open_mpi
from harness import BIN, TROUPE, compare, on_loopback_only, peer, records_of, spread, take_turns

ROUNDS = 5
LARGE = ("dense", 1, 64 << 20)


def figures_of(command: Command) -> dict[str, float]:
    """Of two ranks that time the same thing, the slower counts."""
    records = sorted(records_of(*on_loopback_only(*command)), key=lambda record: record["value"])
    return {record["name"]: record["value"] for record in records}


def compare_times(title: str, commands: Mapping[str, Command], unit: float = 1000) -> None:
    def timer(command: Command) -> Callable[[], list[float]]:
        return lambda: [value / unit for value in figures_of(command).values()]

    compare(title, take_turns({name: timer(command) for name, command in commands.items()}, ROUNDS))


def job(program: str, *words: object, lane: str = "shm") -> Command:
    return TROUPE, "run", "-n", 2, "--lane", lane, "--", BIN / program, *words


def step() -> None:
    """averaging and Adam on 16 Mi parameters, beside Gloo with PyTorch, and MPI"""
    contenders = {
        "Troupe": job("bench_updates", "step", "ignore"),
        "Troupe, with the finite check": job("bench_updates", "step", "error"),
        "Troupe, with clipping": job("bench_updates", "step", "clip"),
        "Open MPI, then Troupe's Adam": (*open_mpi("vader")[:-2], BIN / "bench_mpi_step"),
        "Gloo, then PyTorch's fused Adam": (*peer("torch_updates.py"), "step"),
    }
    compare_times("A step of 2 trainers, ms", contenders)


def optimizers() -> None:
    """each optimizer on one thread, beside PyTorch's fastest form"""
    size = 16 << 20
    commands = (BIN / "bench_updates", "kernels", size), (*peer("torch_updates.py"), "kernels", size)
    ours, theirs = zip(*([figures_of(command) for command in commands] for _ in range(ROUNDS)), strict=True)
    print("\n| 16 Mi parameters, ms | Troupe | PyTorch | PyTorch / Troupe |\n|---|---|---|---|")
    for name in sorted(ours[0]):
        own, other = ([figures[name] / 1000 for figures in rounds] for rounds in (ours, theirs))
        ratio = statistics.median(other) / statistics.median(own)
        print(f"| {name} | {spread(own)} | {spread(other)} | {ratio:.2f} |", flush=True)


def tensors() -> None:
    """the host's time for each of 1,000 tiny tensors in Adam, beside PyTorch's fused form"""
    contenders = {
        "Troupe, queueing for a GPU": (BIN / "bench_tensors", "gpu", "variables"),
        "The same, with the caller's arrays as bindings": (BIN / "bench_tensors", "gpu", "bindings"),
        "Troupe, the whole update on the CPU": (BIN / "bench_tensors", "cpu", "variables"),
        "The same, from Python": (*peer("tiny_tensors.py"), "troupe"),
        "PyTorch's fused Adam on the CPU": (*peer("tiny_tensors.py"), "torch"),
    }
    compare_times("A tiny tensor, µs", contenders, unit=1)


def service() -> None:
    """push, SGD and pull, beside a Ray actor and a bare socket"""
    on_host = {
        "Troupe": job("bench_service", "ignore", *LARGE),
        "Troupe, with the finite check": job("bench_service", "error", *LARGE),
        "Troupe, gradient in its own memory": job("bench_service", "ignore", "own", *LARGE[1:]),
        "Ray": peer("ray_parameters.py"),
    }
    compare_times("64 MiB on one host, ms", on_host)
    over_tcp = {
        "Troupe": job("bench_service", "ignore", *LARGE, lane="tcp"),
        "Troupe, with the finite check": job("bench_service", "error", *LARGE, lane="tcp"),
        "A bare socket, with no SGD": (BIN / "bench_socket",),
    }
    compare_times("64 MiB over TCP, ms", over_tcp)
    small = {
        "1 parameter": job("bench_service", "ignore", "dense", 1, 400 << 10),
        "100 parameters": job("bench_service", "ignore", "dense", 100, 4 << 10),
        "100 parameters, with the finite check": job("bench_service", "error", "dense", 100, 4 << 10),
    }
    compare_times("400 KiB on one host, µs", small, unit=1)
