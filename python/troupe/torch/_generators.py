"""The global random generators. A run borrows them for each slice, and gives them back as they were."""

import contextlib
import hashlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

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


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest())


class Generators:
    """Their part in a run's state."""

    def __init__(self, device: torch.device) -> None:
        self._of_torch = _of_torch(device)

    def state_dict(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": [generator.get_state() for generator in self._of_torch],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for generator, values in zip(self._of_torch, state["torch"], strict=False):  # The device may be new.
            generator.set_state(values)


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """A step pays for this, so it takes the shortest way that each library has."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    of_torch = [(generator, generator.get_state()) for generator in _of_torch(device)]
    try:
        yield
    finally:
        random.setstate(of_python)
        if "key" in (state := of_numpy["state"]):  # It would read an array one element at a time.
            state["key"] = state["key"].tolist()
        np.random.set_state(of_numpy)
        for generator, values in of_torch:
            generator.set_state(values)
