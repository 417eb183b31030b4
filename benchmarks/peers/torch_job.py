"""One process of a PyTorch job under `troupe run`: torch_job.py allreduce|ddp|run|trainer BACKEND [BYTES...]

BENCH_DEVICE=cuda puts the tensors on a card, and BENCH_WIDTH sets the size of the network.
"""

import itertools
import json
import os
import statistics
import sys
from typing import Any

import torch
from torch import distributed, nn
from torch_collectives import median_microseconds, now, settle

import troupe.torch

BATCH, WARM_UP, STEPS = 32, 30, 45
DEVICE = os.environ.get("BENCH_DEVICE", "cpu")
WIDTH = int(os.environ.get("BENCH_WIDTH", 2048))


def network() -> tuple[Any, Any, Any]:
    """16 Mi parameters, their optimizer, and the samples of both processes."""
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())]
    model = nn.Sequential(*layers).to(DEVICE)
    samples = torch.randn((WARM_UP + STEPS) * 2 * BATCH, WIDTH).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), 1e-4, fused=True), samples


def loss_of(model: Any, samples: Any) -> Any:
    return nn.functional.mse_loss(model(samples), samples)


def report(moments: list[float], model: Any, samples: Any) -> None:
    steps = [later - earlier for earlier, later in itertools.pairwise(moments[WARM_UP - 1 :])]
    print(json.dumps({"ms": statistics.mean(steps) * 1e3, "loss": loss_of(model, samples[:256]).item()}))


def ddp() -> None:
    model, optimizer, samples = network()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    moments = []
    for own in samples.split(BATCH)[distributed.get_rank() :: 2]:
        optimizer.zero_grad()
        loss_of(wrapped, own).backward()
        optimizer.step()
        moments.append(now(DEVICE))
    report(moments, model, samples)


def own_loop() -> None:
    model, optimizer, samples = network()
    moments = []
    with troupe.join() as node:
        for step in troupe.torch.Run(node, model, samples, batch=2 * BATCH, shuffle=False, state=[optimizer]):
            for own in step:
                step.backward(loss_of(model, own))
            optimizer.step()
            moments.append(now(DEVICE))
        report(moments, model, samples)


def trainer() -> None:
    model, optimizer, samples = network()
    with troupe.join() as node:
        run = troupe.torch.Trainer(
            node, model, optimizer, samples, lambda own: loss_of(model, own), batch=2 * BATCH, shuffle=False
        )
        report([now(DEVICE) for _ in run], model, samples)


def allreduce() -> None:
    settle()
    for size in map(int, sys.argv[3:]):
        microseconds = median_microseconds(distributed.get_rank(), size, DEVICE)
        print(json.dumps({"bytes": size, "microseconds": microseconds}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if loop := {"run": own_loop, "trainer": trainer}.get(sys.argv[1]):
        loop()
    else:
        distributed.init_process_group(sys.argv[2])
        {"allreduce": allreduce, "ddp": ddp}[sys.argv[1]]()
        distributed.destroy_process_group()
