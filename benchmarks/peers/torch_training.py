"""The job of `troupe train` in PyTorch: torch_training.py PROCESSES THREADS EPOCHS.

It has the fastest settings that we know: all data as float tensors in memory with no DataLoader, fused Adam,
gradients as views of DDP's bucket, and a static graph. Prints one line of JSON for each epoch.
"""

import gzip
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128


def load(part: str) -> tuple[Any, Any]:
    def read(name: str, header: int) -> Any:
        contents = gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(contents, np.uint8, offset=header).copy())

    return read("images-idx3", 16).view(-1, 784).float() / 255, read("labels-idx1", 8).long()


def network() -> Any:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def accuracy(model: Any) -> float:
    images, labels = load("t10k")
    with torch.no_grad():
        return float((model(images).argmax(1) == labels).double().mean())


def train(rank: int, processes: int, threads: int, epochs: int, store: str) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    images, labels = load("train")
    model = wrapped = network()
    if processes > 1:
        distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=processes)
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001, fused=True)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * math.ceil(len(labels) / BATCH))
    for _ in range(epochs):
        start = time.perf_counter()
        for batch in torch.randperm(len(labels)).split(BATCH):
            mine = batch.chunk(processes)[rank]
            optimizer.zero_grad()
            nn.functional.cross_entropy(wrapped(images.index_select(0, mine)), labels[mine]).backward()
            optimizer.step()
            rates.step()
        seconds = time.perf_counter() - start
        score = accuracy(model)  # On every rank, so that none starts its next epoch's clock early.
        if rank == 0:
            print(json.dumps({"event": "epoch", "seconds": seconds, "test_accuracy": score}), flush=True)
    if processes > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    counts = [int(word) for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (*counts, f"{folder}/store"), nprocs=counts[0])
