"""A plain PyTorch script. own_loop.py is the same on any number of processes."""

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True).sin())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
adam = torch.optim.RAdam(model.parameters(), 0.02)
decay = torch.optim.lr_scheduler.ExponentialLR(adam, 0.99)

for _ in range(5):
    for x, y in torch.utils.data.DataLoader(data, 64):
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        decay.step()
print(f"error {nn.functional.mse_loss(model(points), data.tensors[1]):.3f}")
