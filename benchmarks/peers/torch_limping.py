"""A loop whose ranks sleep for each slice: torch_limping.py run|ddp SLICES MILLISECONDS...

There is one time for each rank. Sleeping stands for a card's work, so that five ranks fit on two cores.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import troupe.torch

STEPS = 300
WIDTH = 64

loop, slices = sys.argv[1], int(sys.argv[2])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
pace = float(sys.argv[3 + rank]) / 1000
torch.manual_seed(0)
model = torch.nn.Linear(WIDTH, WIDTH)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
samples = torch.randn(STEPS * slices, WIDTH)


def with_run() -> float:
    with troupe.join() as node:
        data = TensorDataset(samples)
        run = troupe.torch.Run(node, model, data, batch=slices, slices=slices, state=[optimizer])
        start = 0.0
        for step in run:
            start = start or time.monotonic()
            for (batch,) in step:
                time.sleep(pace)
                step.backward(model(batch).square().mean())
            optimizer.step()
        return time.monotonic() - start


def with_ddp() -> float:
    """Its steps are all alike, so a tenth of them tells the whole time."""
    dist.init_process_group("gloo")
    wrapped = DistributedDataParallel(model)
    batches = samples.view(STEPS, ranks, -1, WIDTH)[: STEPS // 10, rank]
    wrapped(batches[0]).sum().backward()
    start = time.monotonic()
    for batch in batches:
        optimizer.zero_grad()
        time.sleep(pace * len(batch))
        wrapped(batch).square().mean().backward()
        optimizer.step()
    seconds = 10 * (time.monotonic() - start)
    dist.destroy_process_group()
    return seconds


seconds = with_run() if loop == "run" else with_ddp()
if rank == 0:
    print(json.dumps({"seconds": seconds}))
