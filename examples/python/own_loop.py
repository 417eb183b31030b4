"""plain_loop.py on any number of processes: troupe run -n 2 -- python own_loop.py"""

import torch
from torch import nn

import troupe.torch

torch.manual_seed(0)
points = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True).sin())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
adam = torch.optim.RAdam(model.parameters(), 0.02)
decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.99)

node = troupe.join()
run = troupe.torch.Run(node, model, data, batch=64, epochs=5, slices=4, shuffle=False, state=[adam, decay])
for step in run:
    for x, y in step:
        step.backward(nn.functional.mse_loss(model(x), y))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adam.step()
    adam.zero_grad()
    decay.step()
print(f"error {nn.functional.mse_loss(model(points), data.tensors[1]):.3f}")
