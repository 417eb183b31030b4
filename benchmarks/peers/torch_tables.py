"""Times steps on tables: torch_tables.py rows|clicks client|module|fbgemm [ROWS [COPIES]]

`rows` reads and updates 4,096 random rows of 64 floats with Adagrad. `clicks` is a step of the example's
model, with 26 tables and skewed ids. Under `troupe run`, the ranks after the first hold the shards.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from clicks import Clicks
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import Tensor, nn

import troupe.torch

WORK, KIND = sys.argv[1:3]
ROWS = int(sys.argv[3]) if sys.argv[3:] else 10**6
COPIES = int(sys.argv[4]) if sys.argv[4:] else 1
BATCH, WIDTH, TABLES, TIMED = 4096, 64, 26, 400
ADAGRAD = troupe.Optimizer("adagrad", 0.01)
RANDOM = np.random.default_rng(0)


def report(steps: Iterable[object], untimed: int) -> None:
    moments = [time.perf_counter() for _ in steps]
    print(json.dumps({"ms": np.median(np.diff(moments[untimed:])) * 1e3}))


def batches_of_rows() -> tuple[list[Tensor], int]:
    """The first ones make every row."""
    filling = np.resize(RANDOM.permutation(ROWS), (-(-ROWS // BATCH), BATCH))
    return list(torch.from_numpy(np.concatenate([filling, RANDOM.integers(ROWS, size=(TIMED, BATCH))]))), len(
        filling
    )


def batches_of_clicks() -> tuple[list[Tensor], int]:
    ranks = RANDOM.zipf(1.2, (TIMED, BATCH, 1 + TABLES)) % ROWS
    return list(torch.from_numpy(RANDOM.permutation(ROWS)[ranks])), TIMED // 4


def fbgemm_tables(count: int, width: int, optimizer: Any) -> Any:
    spec = (ROWS, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * count, optimizer=optimizer, learning_rate=0.05
    )


def click_loss(logits: Tensor, rows: Tensor) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(logits, (rows[:, 0] % 2).float())


def with_fbgemm(batches: list[Tensor]) -> Iterator[None]:
    if WORK == "rows":
        table, offsets = fbgemm_tables(1, WIDTH, fbgemm.OptimType.EXACT_ADAGRAD), torch.arange(BATCH + 1)
        gradient = torch.randn(BATCH, WIDTH)
        for ids in batches:
            yield table(ids, offsets).backward(gradient)
        return
    head = Clicks([]).head
    adam = torch.optim.Adam(head.parameters(), 0.003)
    tables = fbgemm_tables(TABLES, 16, fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD)
    offsets = torch.arange(TABLES * BATCH + 1)
    for rows in batches:
        pooled = tables(rows[:, 1:].t().reshape(-1), offsets)
        adam.zero_grad()
        click_loss(head(pooled.view(BATCH, TABLES, -1).sum(1)), rows).backward()
        yield adam.step()


def with_client(node: troupe.Node, batches: list[Tensor]) -> Iterator[object]:
    gradient = RANDOM.standard_normal((BATCH, WIDTH), np.float32)
    with troupe.ParameterClient(node, ranks=range(min(node.size - 1, 1), node.size)) as client:
        client.begin_init()
        client.init_table(troupe.Table("t", WIDTH, optimizer=ADAGRAD))
        client.finish_init(copies=COPIES)
        for ids in map(Tensor.numpy, batches):
            client.pull_rows("t", ids)
            yield client.push({"t": troupe.Rows(ids, gradient)})
        assert len(client.keys("t")) == ROWS


class Given(torch.autograd.Function):
    """A loss whose gradient is ready, as that which FBGEMM's module is given."""

    gradient = torch.randn(BATCH, WIDTH)

    @staticmethod
    def forward(ctx: Any, pooled: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Tensor:
        return Given.gradient


def with_modules(node: troupe.Node, batches: list[Tensor]) -> Iterator[object]:
    """Each of the dataset's samples is a whole batch, so that neither contender pays for collating."""
    loss: Callable[[Tensor], Any]
    if WORK == "rows":
        model: nn.Module = troupe.torch.EmbeddingBag(WIDTH, mode="sum", optimizer=ADAGRAD)
        optimizers, loss = [], lambda ids: Given.apply(model(ids[:, None]))
    else:
        model = Clicks([str(number) for number in range(TABLES)])
        optimizers = [torch.optim.Adam(model.parameters(), 0.003)]
        loss = lambda rows: click_loss(model(rows[:, 1:]), rows)  # noqa: E731
    options: dict[str, Any] = {
        "batch": 1,
        "shuffle": False,
        "collate_fn": lambda one: one[0],
        "copies": COPIES,
    }
    for step in troupe.torch.Run(node, model, batches, state=optimizers, **options):
        for batch in step:
            step.backward(loss(batch))
        yield [optimizer.step() for optimizer in optimizers]


def main() -> None:
    batches, untimed = batches_of_rows() if WORK == "rows" else batches_of_clicks()
    if KIND == "fbgemm":
        report(with_fbgemm(batches), untimed)
        return
    with troupe.join() as node:
        if KIND == "client" and (node.rank > 0 or node.size == 1):
            troupe.serve_parameters(node, wait=node.rank > 0)
        elif node.rank > 0:
            troupe.host_shard(node)
        if node.rank == 0:
            report((with_client if KIND == "client" else with_modules)(node, batches), untimed)


if __name__ == "__main__":
    main()
