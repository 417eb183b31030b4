"""PyTorch's side of ../gpu.cpp: torch_gpu.py ELEMENTS [DEVICE]. Each line has a name and its milliseconds."""

import sys
from collections.abc import Callable

import torch
from timing import median_microseconds

STEPS_AT_ONCE = 10
SIZE = int(sys.argv[1])
DEVICE = torch.device(sys.argv[2] if len(sys.argv) > 2 else "cuda")


def milliseconds_of(step: Callable[[], object]) -> float:
    def several() -> None:
        for _ in range(STEPS_AT_ONCE):
            step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return median_microseconds(7, lambda: None, several) / STEPS_AT_ONCE / 1000


def weights_with(gradient: torch.Tensor) -> torch.Tensor:
    weights = torch.ones_like(gradient, requires_grad=True)
    weights.grad = gradient
    return weights


def time_adam(sizes: list[int], kind: Callable[..., torch.optim.Optimizer] = torch.optim.Adam) -> float:
    weights = [weights_with(torch.full((size,), 0.5, device=DEVICE)) for size in sizes]
    return milliseconds_of(kind(weights, lr=0.001, fused=True).step)


def time_sum_and_adam() -> float:
    """The gradients are rows of one matrix, which lets PyTorch sum them in one pass."""
    terms = torch.full((8, SIZE), 0.5, device=DEVICE)
    total = torch.empty(SIZE, device=DEVICE)
    adam = torch.optim.Adam([weights_with(total)], lr=0.001, fused=True)

    def step() -> None:
        torch.sum(terms, dim=0, out=total)
        adam.step()

    return milliseconds_of(step)


def mixed(total: int) -> list[int]:
    return [(total << (i % 10)) // 102_300 | 1 for i in range(1000)]


if __name__ == "__main__":
    print("adam", time_adam([SIZE]), sep="\t")
    print("adamw", time_adam([SIZE], torch.optim.AdamW), sep="\t")
    print("adam on 1000 tensors", time_adam(mixed(SIZE)), sep="\t")
    print("adam on 1000 tiny tensors", time_adam(mixed(16_000)), sep="\t")
    print("sum of 8 and adam", time_sum_and_adam(), sep="\t")
