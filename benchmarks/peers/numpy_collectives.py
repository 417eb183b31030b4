"""Allreduce on NumPy arrays, timed as in collective_timing.hpp: numpy_collectives.py troupe|mpi BYTES..."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import median_microseconds


def measure(rank: int, barrier: Callable[[], object], allreduce: Callable[[Any], object], size: int) -> None:
    values = np.empty(size // 4, np.float32)
    in_a_row = range(16 if size <= 4096 else 1)

    def refill() -> None:
        barrier()
        values.fill(rank + 1)
        barrier()

    def work() -> None:
        for _ in in_a_row:
            allreduce(values)

    microseconds = median_microseconds(min(max((1 << 29) // size, 9), 500), refill, work) / len(in_a_row)
    if not (values == 1.5 * 2 ** len(in_a_row)).all():
        raise RuntimeError("allreduce gave a wrong result")
    os.write(1, f"{json.dumps({'bytes': size, 'microseconds': microseconds})}\n".encode())


def measure_all(rank: int, barrier: Callable[[], object], allreduce: Callable[[Any], object]) -> None:
    # Processes start on one core, and the kernel takes a moment to spread them.
    settled, late = time.monotonic() + 0.2, np.zeros(1, np.float32)
    while not late[0]:
        late[0] = time.monotonic() > settled
        allreduce(late)
    for size in sys.argv[2:]:
        measure(rank, barrier, allreduce, int(size))


if __name__ == "__main__":
    if sys.argv[1] == "mpi":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        measure_all(world.rank, world.Barrier, functools.partial(world.Allreduce, MPI.IN_PLACE))
    else:
        import troupe

        with troupe.join() as node:
            group = troupe.Group(node)
            measure_all(group.rank, group.barrier, group.allreduce)
