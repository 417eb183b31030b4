"""A click model: troupe run -n 2 -- python clicks.py DAY.csv FOLDER [YESTERDAYS_FOLDER]

The file has a header, and rows of a label and one id for each table. One is made up if it is missing.
"""

import csv
import os
import sys

import numpy as np
import torch
from torch import Tensor, nn

import troupe.torch


class Clicks(nn.Module):
    def __init__(self, columns: list[str]) -> None:
        super().__init__()
        adagrad = troupe.Optimizer("rowwise_adagrad", 0.05)
        tables = [troupe.torch.Embedding(16, optimizer=adagrad, max_rows=2**21) for _ in columns]
        self.tables = nn.ModuleDict({f"of {name}": one for name, one in zip(columns, tables, strict=True)})
        self.head = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))

    def forward(self, ids: Tensor) -> Tensor:
        rows = [table(column) for table, column in zip(self.tables.values(), ids.unbind(1), strict=True)]
        logits: Tensor = self.head(sum(rows[1:], rows[0]))
        return logits


def read_day(path: str) -> tuple[list[str], Tensor]:
    if not os.path.exists(path):  # Skewed ids, of which every third makes a click likelier.
        random = np.random.default_rng(list(os.path.basename(path).encode()))
        ids = random.zipf(1.2, (50_000, 3)) % 10**9 * random.choice([-1, 1], (50_000, 3))
        rows = np.column_stack([random.logistic(size=len(ids)) < 2 * (ids % 3 == 0).sum(1) - 2, ids])
        np.savetxt(f"{path}.{os.getpid()}", rows, "%d", ",", header="clicked,user,item,site", comments="")
        os.replace(f"{path}.{os.getpid()}", path)
    with open(path, encoding="utf-8-sig") as file:
        columns = [name.strip().replace(".", "_") for name in next(csv.reader(file))[1:]]
        return columns, torch.from_numpy(np.loadtxt(file, np.int64, delimiter=",", quotechar='"', ndmin=2))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    columns, day = read_day(sys.argv[1])
    model, saved = Clicks(columns), troupe.Checkpoints(sys.argv[2], settings={"data": f"{day.sum()}"})
    adam = torch.optim.Adam(model.parameters(), 0.003)
    run = troupe.torch.Run(
        troupe.join(), model, day, batch=512, slices=4, state=[adam], checkpoints=saved,
        start_from=sys.argv[3] if sys.argv[3:] else None, with_optimizer_state=True,
    )  # fmt: skip
    for step in run:
        for rows in step:
            step.backward(nn.BCEWithLogitsLoss()(model(rows[:, 1:]), rows[:, 0].float()))
        adam.step()
        if step.index % 20 == 0 and run.trainer == 0:
            print(f"step {step.index}: loss {step.loss:.4f}", flush=True)
    print("scores", model(day[:3, 1:]).sigmoid().tolist())
