"""The work of ../tensors.cpp on the CPU, from Python: tiny_tensors.py troupe|torch"""

import sys

import numpy as np
import torch
from timing import median_microseconds, print_figure

import troupe

SIZES = [1 + i % 32 for i in range(1000)]
DECAYS = (0.01, 0.0)


def time_troupe() -> tuple[float, float]:
    with troupe.join() as node:
        device = troupe.Device(node, "cpu")
        step = []
        for i, size in enumerate(SIZES):
            names = {slot: f"layers.{i}.{slot}" for slot in ("Gradients", "Weights", "Mean", "MeanSquare")}
            for name in names.values():
                device.write(name, np.ones(size, "f4"))
            step.append(troupe.Operator("adam", rate=0.001, weight_decay=DECAYS[i % 2], **names))
        return median_microseconds(301, lambda: None, lambda: device.run(step)), device.read(
            names["Weights"]
        )[-1]


def time_torch() -> tuple[float, float]:
    torch.set_num_threads(1)
    weights = [torch.ones(size, requires_grad=True) for size in SIZES]
    for each in weights:
        each.grad = torch.ones_like(each)
    groups = [{"params": weights[turn::2], "weight_decay": decay} for turn, decay in enumerate(DECAYS)]
    adam = torch.optim.Adam(groups, lr=0.001, fused=True)
    return median_microseconds(101, lambda: None, adam.step), weights[-1][-1].item()


if __name__ == "__main__":
    microseconds, last_weight = {"troupe": time_troupe, "torch": time_torch}[sys.argv[1]]()
    if not last_weight < 1:
        raise RuntimeError("the result is wrong")
    print_figure("tensor", microseconds / len(SIZES))
