import torch
from torch import nn

import troupe.torch

with torch.device("meta"):  # The model takes no memory yet.
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
points = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))

with troupe.join() as node:
    trainer = troupe.torch.Trainer(
        node,
        model,
        optimizer,
        points,
        lambda x: nn.functional.mse_loss(model(x), x),
        batch=16,
        epochs=5,
        slices=4,
        shard_weights=True,
    )
    for progress in trainer:
        if progress.ended_epoch and trainer.trainer == 0:
            print(f"step {progress.steps}: loss {progress.loss:.2f}")
