"""torch.distributed.checkpoint on the state of ../growth.cpp: torch_checkpoint.py COUNT SIZE FOLDER"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from timing import print_figure
from torch import Tensor, distributed
from torch.distributed import checkpoint


def make_state(make: Callable[[int], Tensor]) -> dict[str, Tensor]:
    """Weights and Adam's two moments, whole in each process, as under DDP."""
    slots = ("weight", "exp_avg", "exp_avg_sq")
    return {
        f"{number}.{slot}": make(int(sys.argv[2])) for number in range(int(sys.argv[1])) for slot in slots
    }


def print_milliseconds(name: str, work: Callable[[], object]) -> None:
    distributed.barrier()
    start = time.perf_counter()
    work()
    print_figure(name, (time.perf_counter() - start) * 1e3)


def main() -> None:
    folder = Path(sys.argv[3])
    state = make_state(torch.ones)
    time.sleep(
        5
    )  # As long as the other trains. A virtual machine is much faster with memory that was just freed.
    print_milliseconds("Saving", lambda: checkpoint.save(state, checkpoint_id=folder))
    state.clear()
    for file in folder.iterdir():  # Both resume from the disk.
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def resume() -> None:
        state.update(make_state(torch.empty))
        checkpoint.load(state, checkpoint_id=folder)

    print_milliseconds("Resuming", resume)
    if any(values[-1] != 1 for values in state.values()):
        raise RuntimeError("the state is wrong")


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    main()
    distributed.destroy_process_group()
