"""A Trainer whose every tensor has a group of its own, under a scheduler: torch_groups.py COUNT"""

import itertools
import statistics
import sys
import time

import torch
from timing import print_figure
from torch import nn

import troupe.torch

STEPS = 10


def main(count: int) -> None:
    torch.set_num_threads(1)
    model = nn.ParameterList(torch.zeros(64) for _ in range(count))
    tensors = list(model)
    optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in tensors], lr=1)
    with troupe.join() as node:
        moments = [time.perf_counter()]
        run = troupe.torch.Trainer(
            node,
            model,
            optimizer,
            range(2 * STEPS),
            lambda _: torch.stack(tensors).sum(),
            batch=2,
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        )
        moments += [time.perf_counter(), *(time.perf_counter() for _ in run)]
    torch.testing.assert_close(torch.stack(tensors), torch.full((count, 64), 2 * 0.5**STEPS - 2))
    start, *steps = [later - earlier for earlier, later in itertools.pairwise(moments)]
    print_figure("Start, ms", start * 1000)
    print_figure("A step, ms", statistics.median(steps) * 1000)


if __name__ == "__main__":
    main(int(sys.argv[1]))
