"""Whether time and memory grow in proportion to a model."""

import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping

from harness import HERE, TROUPE, peer, spread
from parameters import figures_of, job

ROUNDS = 3
Figures = Mapping[str, float]


def own_loop(count: int, size: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        return figures_of(job("bench_growth", count, size, folder))


def client(count: int, size: int) -> Figures:
    call = figures_of(job("bench_service", "error", "dense", count, 4 * size))["call"]
    return {"A client's push and pull, ms": call / 1000}


def pytorch(count: int) -> Figures:
    return figures_of((TROUPE, "run", "-n", 2, "--", sys.executable, HERE / "peers/torch_groups.py", count))


def tenfold(title: str, measure: Callable[[int], Figures]) -> None:
    """`measure` takes the factor."""
    small, large = zip(*((measure(1), measure(10)) for _ in range(ROUNDS)), strict=True)
    print(f"\n| {title} | As such | Ten times | Growth |\n|---|---|---|---|")
    for name in sorted(small[0]):
        before, after = ([figures[name] for figures in rounds] for rounds in (small, large))
        factor = statistics.median(after) / statistics.median(before)
        print(f"| {name} | {spread(before)} | {spread(after)} | {factor:.1f} |", flush=True)


def growth() -> None:
    """time and memory at ten times the parameters, and ten times the tensors"""

    def both(count: int, size: int) -> Figures:
        return {**own_loop(count, size), **client(count, size)}

    tenfold("100 tensors of 100,000 floats, each made larger", lambda factor: both(100, 100_000 * factor))
    tenfold("5,000 tensors of 64 floats, made more", lambda factor: both(5000 * factor, 64))
    tenfold("500 PyTorch groups, made more", lambda factor: pytorch(500 * factor))


def checkpoints() -> None:
    """saving and resuming 100 M parameters with Adam's state, beside torch.distributed.checkpoint"""
    size = 100, 1_000_000

    def ours() -> Figures:
        figures = own_loop(*size)
        saving = figures["The last step and a checkpoint, ms"] - figures["A step, ms"]
        return {"Saving": saving, "Resuming": figures["Resuming, ms"]}

    def theirs() -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            program = ("env", "GLOO_SOCKET_IFNAME=lo", *peer("torch_checkpoint.py"), *size, folder)
            return figures_of((TROUPE, "run", "-n", 2, "--", *program))

    rounds = [(ours(), theirs()) for _ in range(ROUNDS)]
    print("\n| 100 M parameters with Adam, ms | Troupe | PyTorch | PyTorch / Troupe |\n|---|---|---|---|")
    for name in ("Saving", "Resuming"):
        own, other = ([figures[name] for figures in side] for side in zip(*rounds, strict=True))
        ratio = statistics.median(other) / statistics.median(own)
        print(f"| {name} | {spread(own)} | {spread(other)} | {ratio:.2f} |", flush=True)
