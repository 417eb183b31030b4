"""Three processes train 16 Mi parameters with Adam, and the last dies in the middle of a step.

`torch_kill.py trainer|run` is one process of a `troupe run`. `torch_kill.py torchft` starts its own.
The first prints the usual time from one step to the next, and the longest.
"""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

PROCESSES, OWN_BATCH, WIDTH = 3, 32, 2048
WARM_UP, FATAL_STEP, STEPS = 10, 20, 32
LIGHTHOUSE = "127.0.0.1:29510"

Loss = Callable[[Tensor], Tensor]


def with_trainer(model: nn.Module, samples: Tensor, loss: Loss) -> Iterator[int]:
    import troupe.torch

    optimizer = torch.optim.Adam(model.parameters())
    with troupe.join() as node:
        for progress in troupe.torch.Trainer(
            node, model, optimizer, samples, loss, batch=PROCESSES * OWN_BATCH
        ):
            yield progress.steps


def with_run(model: nn.Module, samples: Tensor, loss: Loss) -> Iterator[int]:
    import troupe.torch

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with troupe.join() as node:
        for step in troupe.torch.Run(node, model, samples, batch=PROCESSES * OWN_BATCH, state=[optimizer]):
            for batch in step:
                step.backward(loss(batch))
            optimizer.step()
            yield step.index + 1


def with_torchft(model: nn.Module, samples: Tensor, loss: Loss) -> Iterator[int]:
    """Its survivors leave out the samples of the process that has died."""
    import torchft

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=10)),
        state_dict=model.state_dict,
        load_state_dict=model.load_state_dict,
        init_sync=False,
        min_replica_size=PROCESSES - 1,
        replica_id=os.environ["RANK"],
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
    )
    optimizer = torchft.Optimizer(manager, torch.optim.Adam(model.parameters(), fused=True))
    # Its DDP wrapper does not survive a peer's death, so hooks start the reductions during the backward pass.
    reductions: list[Any] = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda own: reductions.append(manager.allreduce(own.grad))
        )
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        loss(samples[:OWN_BATCH]).backward()
        for reduction in reductions:
            reduction.wait()
        reductions.clear()
        optimizer.step()
        yield manager.current_step()


def train(rank: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    reached: dict[int, float] = {}

    def loss(batch: Tensor) -> Tensor:
        mean: Tensor = model(batch).square().mean()
        if rank == PROCESSES - 1 and FATAL_STEP in reached:
            os.kill(os.getpid(), signal.SIGKILL)
        return mean

    loop = {"trainer": with_trainer, "run": with_run, "torchft": with_torchft}[sys.argv[1]]
    for steps in loop(model, torch.randn(PROCESSES * OWN_BATCH * STEPS, WIDTH), loss):
        reached.setdefault(steps, time.perf_counter())
    waits = {later: reached[later] - reached[earlier] for earlier, later in itertools.pairwise(reached)}
    if rank == 0:
        usual = statistics.median(wait for steps, wait in waits.items() if WARM_UP <= steps < FATAL_STEP)
        longest = max(wait for steps, wait in waits.items() if FATAL_STEP <= steps < STEPS)
        print(json.dumps({"usual": usual, "longest": longest}), flush=True)


def launch_torchft() -> int:
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(
        bind=LIGHTHOUSE,
        min_replicas=PROCESSES - 1,
        join_timeout_ms=20_000,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=500,
    )
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv], env={**variables, "RANK": str(rank)})
        for rank in range(PROCESSES)
    ]
    statuses = [process.wait() for process in ranks]
    lighthouse.shutdown()
    return statuses[0]


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(launch_torchft())
    train(int(os.environ["RANK"]))
    if sys.argv[1] == "torchft":
        os._exit(0)  # Its threads would keep the process.
