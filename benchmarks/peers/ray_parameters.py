"""Push, SGD and pull of 64 MiB, with a Ray actor for the shard."""

import os
import tempfile

import ray
import torch
from timing import median_microseconds, print_figure

SIZE = 16 << 20


class Shard:
    def __init__(self) -> None:
        self.weights = torch.zeros(SIZE)

    def push_pull(self, gradient: object) -> object:
        """NumPy arrays come out of Ray's object store with no copy."""
        return self.weights.add_(torch.as_tensor(gradient), alpha=-0.5).numpy()


def measure() -> float:
    shard = ray.remote(Shard).options(enable_task_events=False).remote()
    gradient = torch.empty(SIZE).numpy()
    last = [gradient]

    def call() -> None:
        last[0] = ray.get(shard.push_pull.remote(gradient))

    microseconds = median_microseconds(15, lambda: gradient.fill(2), call)
    if not (last[0] == -18).all():
        raise RuntimeError("the result is wrong")
    return microseconds


if __name__ == "__main__":
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1", _temp_dir=folder)
        print_figure("call", measure())
        ray.shutdown()
