"""The calls of torch.distributed on odd lengths, under `troupe run`: torch_awkward.py BACKEND ELEMENTS..."""

import sys
from collections.abc import Callable

import torch
from timing import median_microseconds, print_figure
from torch import Tensor, distributed

Case = tuple[Callable[[], object], Tensor, Tensor, float]
"""The call, the tensor that each rank fills with its number plus 1, the result, and its last element."""


def cases(elements: int) -> dict[str, Case]:
    ranks = distributed.get_world_size()
    total = ranks * (ranks + 1) / 2
    part = torch.empty(elements // ranks | 1)
    whole, other = (torch.empty(len(part) * ranks) for _ in range(2))
    halves = whole.half()
    turned = torch.empty(127, len(whole) // 127).t()
    parts = [torch.empty_like(part) for _ in range(ranks)]
    return {
        "`all_reduce`": (lambda: distributed.all_reduce(whole), whole, whole, total),
        "`all_reduce`, float16": (lambda: distributed.all_reduce(halves), halves, halves, total),
        "`all_reduce`, transposed": (lambda: distributed.all_reduce(turned), turned, turned, total),
        "`broadcast`": (lambda: distributed.broadcast(whole, ranks - 1), whole, whole, ranks),
        "`all_gather`": (lambda: distributed.all_gather(parts, part), part, parts[-1], ranks),
        "`all_gather_single`": (lambda: distributed.all_gather_single(whole, part), part, whole, ranks),
        "`reduce_scatter_single`": (
            lambda: distributed.reduce_scatter_single(part, whole),
            whole,
            part,
            total,
        ),
        "`all_to_all_single`": (lambda: distributed.all_to_all_single(other, whole), whole, other, ranks),
    }


def measure(name: str, case: Case, repeats: int) -> None:
    call, given, result, last = case

    def refill() -> None:
        distributed.barrier()
        given.fill_(distributed.get_rank() + 1)
        distributed.barrier()

    print_figure(name, median_microseconds(repeats, refill, call))
    if result.flatten()[-1] != last:
        raise RuntimeError(f"{name} gave a wrong result")


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group(sys.argv[1])
    for elements in map(int, sys.argv[2:]):
        for name, case in cases(elements).items():
            measure(f"{name} {elements}", case, 9 if elements > 1_000_000 else 25)
    distributed.destroy_process_group()
