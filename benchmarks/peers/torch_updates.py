"""PyTorch's side of ../updates.cpp: torch_updates.py step, or torch_updates.py kernels ELEMENTS."""

import os
import sys
import tempfile
from typing import Any

import torch
from timing import median_microseconds, print_figure
from torch import distributed, optim

OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "sgd": (optim.SGD, {}),
    "momentum": (optim.SGD, {"momentum": 0.9}),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "adagrad": (optim.Adagrad, {}),
    "adadelta": (optim.Adadelta, {}),
    "rmsprop": (optim.RMSprop, {}),
    "adam": (optim.Adam, {}),
    "adamw": (optim.AdamW, {}),
}


def time_step(rank: int, store: str) -> None:
    """The division is left out, since a caller can fold it into the loss."""
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    weights = torch.zeros(16 << 20, requires_grad=True)
    weights.grad = gradient = torch.empty_like(weights)
    adam = optim.Adam([weights], lr=0.001, fused=True)

    def fill() -> None:
        gradient.fill_(rank + 1)
        distributed.barrier()

    def step() -> None:
        distributed.all_reduce(gradient)
        adam.step()

    print_figure("step", median_microseconds(15, fill, step))
    if not bool(((weights + 0.018).abs() < 1e-5).all()):
        raise RuntimeError("the result is wrong")
    distributed.destroy_process_group()


def time_kernel(name: str, size: int, subnormal: bool, form: dict[str, bool]) -> float:
    kind, settings = OPTIMIZERS[name]
    weights = torch.ones(size, requires_grad=True)
    weights.grad = torch.full((size,), 0.0 if subnormal else 0.5)
    optimizer = kind([weights], lr=0.001, **settings, **form)
    optimizer.step()
    for key, state in optimizer.state[weights].items():
        if key != "step":
            state.fill_(1e-39 if subnormal else 0.25)
    return median_microseconds(7, lambda: None, optimizer.step)


def time_kernels(size: int) -> None:
    torch.set_num_threads(1)
    for name in OPTIMIZERS:
        forms = [{"foreach": False}, {"foreach": True}]
        forms += [] if name in ("adadelta", "rmsprop") else [{"fused": True}]
        for subnormal in (False,) if name == "sgd" else (False, True):
            fastest = min(time_kernel(name, size, subnormal, form) for form in forms)
            print_figure(name + (", subnormal" if subnormal else ""), fastest)


if __name__ == "__main__":
    if sys.argv[1] == "kernels":
        time_kernels(int(sys.argv[2]))
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(time_step, (f"{folder}/store",), nprocs=2)
