"""A worker under torchrun that is killed once: torch_restart.py default|dense|table FOLDER.

It is given every advantage: the checkpoint is of the very last step and still in the page cache, and there is
no data to load. Prints when rank 1 was killed, and when the first step after the restart was applied.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn


def build(kind: str) -> tuple[Any, Any]:
    """The model, whose values come later, and a batch."""
    with torch.device("meta"):
        if kind == "table":  # Each rank has half of the rows.
            return nn.Embedding(5_000_000, 16, sparse=True), torch.arange(4096, device="cpu")
        if kind == "dense":
            return nn.Linear(4096, 4096, bias=False), torch.ones(1, 4096, device="cpu")
        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        return nn.Sequential(*layers), torch.ones(64, 784, device="cpu")


def tell(name: str) -> None:
    os.write(1, (json.dumps({"name": name, "value": time.monotonic()}) + "\n").encode())  # In one piece.


def main(kind: str, folder: Path) -> None:
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    distributed.init_process_group("gloo", init_method=f"file://{folder}/{attempt}", rank=rank, world_size=2)
    model, batch = build(kind)
    model.to_empty(device="cpu")
    weights = list(model.parameters())
    optimizer = torch.optim.Adagrad(weights) if kind == "table" else torch.optim.Adam(weights, fused=True)
    saved = folder / f"rank{rank}.pt"
    if attempt == "0":
        for weight in weights:
            nn.init.zeros_(weight)
    else:
        stored = torch.load(saved, mmap=True)
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
    wrapped = model if kind == "table" else nn.parallel.DistributedDataParallel(model)
    wrapped(batch).sum().backward()
    optimizer.step()
    distributed.barrier()
    if attempt != "0":
        tell("resumed at")
        return
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, saved)
    distributed.barrier()
    if rank == 1:
        tell("killed at")
        os.kill(os.getpid(), signal.SIGKILL)
    distributed.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(sys.argv[1], Path(sys.argv[2]))
