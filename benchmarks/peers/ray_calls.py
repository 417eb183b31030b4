"""Calls a Ray actor, one call at a time, for SECONDS. Prints the median round trip as a line of JSON."""

import json
import os
import statistics
import sys
import tempfile
import time

import ray


class Counter:
    def __init__(self) -> None:
        self.total = 0

    def add(self, value: int) -> int:
        self.total += value
        return self.total


def measure(seconds: float) -> float:
    counter = ray.remote(Counter).options(enable_task_events=False).remote()
    ray.get([counter.add.remote(0) for _ in range(1000)])
    taken: list[float] = []
    end = time.perf_counter() + seconds
    while (before := time.perf_counter()) < end:
        total = ray.get(counter.add.remote(1))
        taken.append(time.perf_counter() - before)
        if total != len(taken):
            raise RuntimeError("a call was lost or repeated")
    return statistics.median(taken) * 1e6


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
        print(json.dumps({"microseconds": measure(float(sys.argv[1]))}))
        ray.shutdown()
