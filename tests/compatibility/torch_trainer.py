"""Written against release 0.1, so do not change it: torch_trainer.py FOLDER

`torch_checkpoint` beside it is what two processes of it saved after step 4, and `torch_trainer.json` what
they printed: the whole state after that step, and at the end.
"""

import json
import sys

import torch
from torch import nn

import troupe
import troupe.torch


def waves(*shape):
    """Values that depend on no generator and no processor."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 - 5).view(shape) / 8


plain = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))
for parameter in plain.parameters():
    parameter.data = waves(*parameter.shape)
plain[0].bias.requires_grad_(False)
model = torch.compile(plain, backend="aot_eager")
temperature = nn.Parameter(torch.ones(()))
optimizer = torch.optim.AdamW([{"params": [temperature], "lr": 0.01}, {"params": model.parameters()}], 0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def loss(x):
    return (model(x) * temperature - x[:, :2]).square().mean()


def state():
    values = {name: values.tolist() for name, values in plain.state_dict().items()}
    return {**values, "temperature": temperature.item(), "rates": scheduler.get_last_lr()}


with troupe.join() as node:
    options = {"batch": 8, "epochs": 3, "slices": 2, "clip_norm": 1, "checkpoint_every": 4}
    saved = troupe.Checkpoints(sys.argv[1], keep=9)
    trainer = troupe.torch.Trainer(
        node, model, optimizer, waves(24, 3), loss, scheduler=scheduler, checkpoints=saved, **options
    )
    states = {progress.steps: state() for progress in trainer}
    if node.rank == 0:
        print(json.dumps({"first step": min(states), "saved": states[4], "last": states[9]}))
