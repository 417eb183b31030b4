"""Trains a transformer of 25 M parameters: torch_transformer.py trainer|run|ddp SEQUENCES STEPS

SEQUENCES counts those of one process in a step.
The memory is its peak proportional set, above that after importing.
"""

import itertools
import json
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, distributed, nn

import troupe.torch

WIDTH, LAYERS, HEADS, TOKENS, LENGTH = 512, 8, 8, 256, 64
WARM_UP = 3


def proportional_megabytes() -> float:
    return int(re.findall(r"^Pss:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)[0]) / 1024


def sample_memory(samples: list[float]) -> None:
    while True:
        time.sleep(0.25)
        samples.append(proportional_megabytes())


def transformer() -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        for _ in range(LAYERS)
    )
    return nn.Sequential(nn.Embedding(TOKENS, WIDTH), *blocks, nn.Linear(WIDTH, TOKENS))


def next_token_loss(model: nn.Module, texts: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(texts[:, :-1]).flatten(0, 1), texts[:, 1:].flatten())


def with_trainer(model: nn.Module, texts: Tensor, batch: int) -> Iterator[object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with troupe.join() as node:
        yield from troupe.torch.Trainer(
            node, model, optimizer, texts, lambda own: next_token_loss(model, own), batch=batch, shuffle=False
        )


def with_run(model: nn.Module, texts: Tensor, batch: int) -> Iterator[object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with troupe.join() as node:
        for step in troupe.torch.Run(node, model, texts, batch=batch, shuffle=False, state=[optimizer]):
            for own in step:
                step.backward(next_token_loss(model, own))
            yield optimizer.step()


def with_ddp(model: nn.Module, texts: Tensor, batch: int) -> Iterator[object]:
    distributed.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for step in texts.split(batch):
        optimizer.zero_grad()
        next_token_loss(wrapped, step.chunk(distributed.get_world_size())[distributed.get_rank()]).backward()
        yield optimizer.step()
    distributed.destroy_process_group()


def main() -> None:
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # Its first use imports much of PyTorch.
    memory = [proportional_megabytes()]
    threading.Thread(target=sample_memory, args=(memory,), daemon=True).start()
    model = transformer()
    batch = int(sys.argv[2]) * int(os.environ["WORLD_SIZE"])
    texts = torch.randint(TOKENS, (batch * int(sys.argv[3]), LENGTH + 1))
    train = {"trainer": with_trainer, "run": with_run, "ddp": with_ddp}[sys.argv[1]]
    # The last step is left out, since it ends the run.
    moments = [time.perf_counter() for _ in train(model, texts, batch)][WARM_UP:-1]
    seconds = statistics.mean(later - earlier for earlier, later in itertools.pairwise(moments))
    peak = max(memory) - memory[0]
    print(
        json.dumps({"seconds": seconds, "megabytes": peak, "loss": next_token_loss(model, texts[:4]).item()})
    )


if __name__ == "__main__":
    main()
