"""The method of ../timing.hpp."""

import json
import os
import statistics
import time
from collections.abc import Callable


def median_microseconds(repeats: int, prepare: Callable[[], object], work: Callable[[], object]) -> float:
    times = []
    for _ in range(repeats + 3):
        prepare()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:]) * 1e6


def print_figure(name: str, value: float) -> None:
    os.write(1, f"{json.dumps({'name': name, 'value': value})}\n".encode())
