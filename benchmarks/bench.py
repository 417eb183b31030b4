"""Troupe beside its peers. Run it through `./dev bench`, with nothing else running."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from collectives import cached, crowded, moves, numpy, shm, stalls, tcp
from deployment import shaped, start, stripes, tls, watching
from endurance import endurance
from growth import checkpoints, growth
from harness import BIN, TROUPE, compare, on_loopback_only, output_of, peer, records_of, take_turns
from large_models import bfloat16, packed, sharded, transformer
from parameters import optimizers, service, step, tensors
from python_actors import actors
from pytorch import awkward, backend, ddp
from recovery import heads, kills, limping, recovery, replicas, torchft
from tables import tables

ROUNDS = 3


def epoch_seconds(*command: object) -> Callable[[], list[float]]:
    def measure() -> list[float]:
        epochs = [record for record in records_of(*command) if record["event"] == "epoch"]
        if epochs[-1]["test_accuracy"] < 0.85:
            raise RuntimeError(f"{command} did not learn")
        return [epoch["seconds"] for epoch in epochs[1:]]  # The first warms up.

    return measure


def training() -> None:
    """an epoch of Fashion-MNIST, beside PyTorch"""
    with tempfile.TemporaryDirectory() as folder:
        timed = ("time", "--format=%M", f"--output={folder}/peak", TROUPE)
        done = records_of(*timed, "train", "-n", 2, "--json", "--save", f"{folder}/weights")[-1]
        megabytes = int(Path(folder, "peak").read_text()) * 1024 / 1e6
        reloaded = float(output_of(*peer("torch_accuracy.py"), f"{folder}/weights"))
    print(f"\nThe largest process of `troupe train -n 2` peaked at {megabytes:.0f} MB.")
    print(
        f"Test accuracy: {done['test_accuracy']:.2%}, and {reloaded:.2%} with the saved weights in PyTorch."
    )
    troupe = (TROUPE, "train", "--json", "--epochs", 4)
    torch = on_loopback_only(*peer("torch_training.py"))
    contenders = {
        "Troupe, 2 processes": epoch_seconds(*troupe, "-n", 2),
        "PyTorch DDP, 2 processes": epoch_seconds(*torch, 2, 1, 4),
        "PyTorch, 1 process with 2 threads": epoch_seconds(*torch, 1, 2, 4),
        "Troupe, 1 process": epoch_seconds(*troupe),
        "Troupe, 2 processes, `tcp` lane": epoch_seconds(*troupe, "-n", 2, "--lane", "tcp"),
        "Troupe, 2 processes, 8 slices": epoch_seconds(*troupe, "-n", 2, "--slices", 8),
    }
    compare("Seconds an epoch", take_turns(contenders, ROUNDS))


def calls() -> None:
    """a call to an actor in another process, beside Ray and plain CAF"""

    def microseconds(*command: object) -> Callable[[], list[float]]:
        return lambda: [records_of(*on_loopback_only(*command))[-1]["microseconds"]]

    def contenders(in_flight: int) -> dict[str, Callable[[], list[float]]]:
        troupe = (BIN / "bench_calls", 2, 1, *([in_flight] if in_flight > 1 else []))
        return {
            f"Troupe, `{lane}` lane": microseconds(TROUPE, "run", "-n", 2, "--lane", lane, "--", *troupe)
            for lane in ("shm", "tcp")
        } | {
            f"CAF (TCP), work {policy}": microseconds(BIN / "bench_caf", in_flight, 1, policy)
            for policy in ("sharing", "stealing")
        }

    ray = {"Ray (TCP)": microseconds(*peer("ray_calls.py"), 2)}
    compare("Microseconds a call", take_turns(contenders(1) | ray, ROUNDS))
    compare("Microseconds a call, 256 in flight", take_turns(contenders(256), ROUNDS))


def simulation() -> None:
    """1,000 seeds of a 4-node job, and one of 128 nodes"""
    print("\n| Simulated nodes | Seeds | Seconds |\n|---|---|---|")
    for nodes, seeds in ((4, 1000), (128, 1)):
        start = time.perf_counter()
        output_of(BIN / "bench_simulation", nodes, seeds)
        print(f"| {nodes} | {seeds} | {time.perf_counter() - start:.1f} |", flush=True)


def soak() -> None:
    """ten minutes of calls, to show that memory and latency stay flat; only when named"""
    print("\n| Minute | Calls | Median microseconds | Caller, MB | Callee, MB |\n|---|---|---|---|---|")
    for minute, row in enumerate(records_of(TROUPE, "run", "-n", 2, "--", BIN / "bench_calls", 10, 60), 1):
        figures = " | ".join(f"{row[key]:.1f}" for key in ("microseconds", "caller_mb", "callee_mb"))
        print(f"| {minute} | {row['calls']} | {figures} |")


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark
        for benchmark in (
            training,
            step,
            optimizers,
            tensors,
            service,
            tables,
            growth,
            checkpoints,
            recovery,
            replicas,
            kills,
            torchft,
            heads,
            limping,
            transformer,
            sharded,
            bfloat16,
            packed,
            shm,
            cached,
            tcp,
            crowded,
            moves,
            stalls,
            numpy,
            backend,
            awkward,
            ddp,
            start,
            shaped,
            tls,
            stripes,
            watching,
            calls,
            actors,
            simulation,
            soak,
            endurance,
        )
    }
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    listing = "; ".join(f"{name}: {benchmark.__doc__}" for name, benchmark in benchmarks.items())
    parser.add_argument("names", nargs="*", metavar="NAME", help=listing)
    names = parser.parse_args().names or benchmarks.keys() - {"soak", "endurance"}
    if unknown := set(names) - benchmarks.keys():
        parser.error(f"there is no benchmark named {unknown.pop()}")
    for name, benchmark in benchmarks.items():
        if name in names:
            benchmark()


if __name__ == "__main__":
    main()
