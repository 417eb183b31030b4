"""Trains a transformer: torch_transformer.py LOOP WIDTH LAYERS SEQUENCES STEPS

LOOP is a key of LOOPS. SEQUENCES counts those of one process in a step.
The memory is its peak proportional set, above that after importing.
"""

import functools
import itertools
import json
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.fsdp import fully_shard

import troupe.torch

WIDTH, LAYERS, SEQUENCES, STEPS = map(int, sys.argv[2:])
HEADS, TOKENS, LENGTH = 8, 256, 64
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


def with_trainer(model: nn.Module, texts: Tensor, batch: int, **options: Any) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with troupe.join() as node:
        loss = functools.partial(next_token_loss, model)
        for _ in troupe.torch.Trainer(
            node, model, optimizer, texts, loss, batch=batch, shuffle=False, **options
        ):
            yield time.perf_counter()
        yield next_token_loss(model, texts[:4]).item()


def with_run(model: nn.Module, texts: Tensor, batch: int, **options: Any) -> Iterator[float]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    with troupe.join() as node:
        for step in troupe.torch.Run(
            node, model, texts, batch=batch, shuffle=False, state=[optimizer], **options
        ):
            for own in step:
                step.backward(next_token_loss(model, own))
            optimizer.step()
            yield time.perf_counter()
    yield next_token_loss(model, texts[:4]).item()


def with_gloo(model: nn.Module, texts: Tensor, batch: int, kind: str = "ddp") -> Iterator[float]:
    distributed.init_process_group("gloo")
    if kind == "fsdp":
        for module in (*list(model.children())[1:-1], model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
        if kind == "bfloat16":
            # `register_comm_hook` refuses that hook by its name, unless there is NCCL.
            model.register_comm_hook(None, lambda group, bucket: bf16_compress_hook(group, bucket))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for step in texts.split(batch):
        optimizer.zero_grad()
        next_token_loss(model, step.chunk(distributed.get_world_size())[distributed.get_rank()]).backward()
        optimizer.step()
        yield time.perf_counter()
    yield next_token_loss(model, texts[:4]).item()
    distributed.barrier()
    distributed.destroy_process_group()


# Each yields the time after every step, and then a loss.
LOOPS: dict[str, Callable[[nn.Module, Tensor, int], Iterator[float]]] = {
    "trainer": with_trainer,
    "trainer-bfloat16": functools.partial(with_trainer, gradient_type=torch.bfloat16),
    "sharded": functools.partial(with_trainer, shard_weights=True),
    "sharded-meta": functools.partial(with_trainer, shard_weights=True),
    "run": with_run,
    "run-bfloat16": functools.partial(with_run, gradient_type=torch.bfloat16),
    "ddp": with_gloo,
    "ddp-bfloat16": functools.partial(with_gloo, kind="bfloat16"),
    "fsdp": functools.partial(with_gloo, kind="fsdp"),
}


def main() -> None:
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # Its first use imports much of PyTorch.
    memory = [proportional_megabytes()]
    threading.Thread(target=sample_memory, args=(memory,), daemon=True).start()
    with torch.device("meta" if sys.argv[1].endswith("meta") else "cpu"):
        model = transformer()
    batch = SEQUENCES * int(os.environ["WORLD_SIZE"])
    texts = torch.randint(TOKENS, (batch * STEPS, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    figures = LOOPS[sys.argv[1]](model, texts, batch)
    # The last step is left out, since it ends the run.
    moments = list(itertools.islice(figures, STEPS))[WARM_UP:-1]
    seconds = statistics.mean(later - earlier for earlier, later in itertools.pairwise(moments))
    peak = max(memory) - memory[0]
    (loss,) = figures
    print(json.dumps({"seconds": seconds, "megabytes": peak, "loss": loss}))


if __name__ == "__main__":
    main()
