"""The global random generators. The trainer borrows them for each slice, and gives them back as they were."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

_HOST = torch.device("cpu")


def _of_torch(device: torch.device) -> list[torch.Generator]:
    on_card = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_card]


def seed_generators(seed: int, device: torch.device = _HOST) -> None:
    """All 64 bits must be mixed: NumPy takes the upper half, and PyTorch on the host the lower."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    for generator in _of_torch(device):
        generator.manual_seed(seed)


def evaluation_seed(run_seed: int, first_sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{run_seed} {first_sample}".encode(), digest_size=8).digest())


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    states = [(generator, generator.get_state()) for generator in _of_torch(device)]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)
