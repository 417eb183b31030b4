"""The smallest model with a table: troupe run -n 2 -- python embedding.py"""

import torch
from torch import nn

import troupe.torch

torch.manual_seed(0)
ids = torch.randint(2**62, (100,)).repeat(20)  # 100 users, whose ids are far too large for nn.Embedding.
data = torch.utils.data.TensorDataset(ids, (ids % 2).float())
users = troupe.torch.Embedding(8, optimizer=troupe.Optimizer("rowwise_adagrad", 0.1))
model = nn.Sequential(users, nn.Linear(8, 1), nn.Flatten(0))
adam = torch.optim.Adam(model.parameters(), 0.02)  # It trains only the linear layer.

run = troupe.torch.Run(troupe.join(), model, data, batch=100, epochs=3, slices=4, state=[adam])
for step in run:
    for user, clicked in step:
        step.backward(nn.functional.binary_cross_entropy_with_logits(model(user), clicked))
    adam.step()
    if step.ends_epoch and run.trainer == 0:
        print(f"epoch {step.epoch}: loss {step.loss:.3f}, {len(users.ids())} rows")
