"""Gloo's allreduce in PyTorch, by the method of collective_timing.hpp: torch_collectives.py BYTES..."""

import json
import os
import statistics
import sys
import tempfile
import time

import torch
from torch import distributed


def now(device: str) -> float:
    """The time at which the device has done what is queued."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def settle() -> None:
    """Processes start on one core, and the kernel takes a moment to spread them."""
    settled, late = time.monotonic() + 0.2, torch.zeros(1)
    while not late:
        distributed.all_reduce(late.fill_(time.monotonic() > settled))


def median_microseconds(rank: int, size: int, device: str = "cpu") -> float:
    values = torch.empty(size // 4, device=device)
    in_a_row = 16 if size <= 4096 else 1
    repeats = min(max((1 << 27) // size, 9), 100 // in_a_row + 9)
    times = []
    for _ in range(repeats + 3):
        values.fill_(rank + 1)
        distributed.barrier()
        start = now(device)
        for _ in range(in_a_row):
            distributed.all_reduce(values)
        times.append((now(device) - start) / in_a_row)
        distributed.barrier()
        if not bool((values == 1.5 * 2**in_a_row).all()):
            raise RuntimeError("allreduce gave a wrong result")
    return statistics.median(times[3:]) * 1e6


def measure(rank: int, sizes: list[int], store: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    settle()
    for size in sizes:
        record = {"bytes": size, "microseconds": median_microseconds(rank, size)}
        os.write(1, f"{json.dumps(record)}\n".encode())
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            measure, ([int(word) for word in sys.argv[1:]], f"{folder}/store"), nprocs=2
        )
