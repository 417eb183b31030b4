"""Data that has no length. A stream's position commits with the step, and any trainer can read on from it."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from .._error import Error
from .._slices import Slice, Step
from ._feed import Collate
from ._generators import seed_for, seed_generators
from ._notes import Notes, read_notes
from ._packing import is_plain
from ._tensors import host_bytes


def is_stream(dataset: object) -> bool:
    """Else it has indices and a length. Throws if it is neither."""
    if (
        not isinstance(dataset, IterableDataset)
        and isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
    ):
        return False
    if hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset):
        raise Error(f"a {type(dataset).__name__} is no dataset; give the one that it reads")
    if (
        isinstance(dataset, IterableDataset)
        or callable(dataset)
        or (isinstance(dataset, Iterable) and not isinstance(dataset, Iterator))
    ):
        return True
    raise Error(f"a {type(dataset).__name__} cannot be replayed; give a Dataset or an IterableDataset")


def _digest(sample: object) -> str:
    """Of as much as can be seen of it."""
    if isinstance(sample, Tensor):
        data = host_bytes(sample).tobytes()
    elif isinstance(sample, Mapping):
        data = _digest(list(sample.items())).encode()
    elif isinstance(sample, list | tuple):
        data = repr([one if isinstance(one, int) else _digest(one) for one in sample]).encode()
    elif isinstance(sample, str | bytes | int | float):
        data = repr(sample).encode()
    elif hasattr(sample, "tobytes") and getattr(sample, "dtype", None) != np.dtype(object):
        data = sample.tobytes()
    else:
        data = type(sample).__name__.encode()
    return hashlib.blake2b(data, digest_size=8).hexdigest()


class _Reader:
    """Reads one stream in lots, and starts it again when it ends.

    A position has the dataset's `state_dict`, and a digest of the next sample, which is read ahead. Not every
    state is whole: a shuffling buffer is often left out. If the next sample shows that, or there is no state,
    the reader gets there by reading from the start.
    """

    def __init__(self, make: Callable[[], Iterable[Any]], lot: int, seed: int) -> None:
        self._make = make
        self._lot = lot
        self._seed = seed
        self._lots = -1  # How many have been read, once it is open.
        self._last: list[Any] = []
        self._has_plain_state: bool | None = None
        self.position: dict[str, Any] = {}

    def read_at(self, position: Mapping[str, Any], *, keeps_state: bool) -> list[Any]:
        """The lot that starts there. `position` is then that after it."""
        wanted = position.get("lots", 0)
        if self._last and self._lots == wanted + 1 and ("state" in self.position or not keeps_state):
            return self._last
        if self._lots != wanted and not self._restore(position):
            self._replay(wanted)
        if position and _digest(self._next) != position["next"]:
            raise Error(
                "the stream gives other samples than before; it must be the same in every process, and take "
                "any randomness from a fixed seed or from the global generators"
            )
        return self._read_lot(keeps_state=keeps_state)

    def _restore(self, position: Mapping[str, Any]) -> bool:
        if position.get("state") is None:
            return False
        self._lots = position["lots"]
        self._seed_for("ahead")
        self._open(position["epoch"], position["state"])
        self._next = self._take()
        if _digest(self._next) == position["next"]:
            return True
        warnings.warn(
            "the stream's state_dict is not whole, so the stream is read again from its start", stacklevel=1
        )
        self._lots = -1
        return False

    def _replay(self, lots: int) -> None:
        if not 0 <= self._lots <= lots:
            self._lots = 0
            self._seed_for("ahead")
            self._open(0)
            self._next = self._take()
        while self._lots < lots:
            self._read_lot(keeps_state=False)

    def _seed_for(self, part: str) -> None:
        seed_generators(seed_for(self._seed, self._lots, part))

    def _open(self, epoch: int, state: object = None) -> None:
        self._epoch = epoch
        dataset: Any = self._make()
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if state is not None and hasattr(dataset, "load_state_dict"):
            dataset.load_state_dict(copy.deepcopy(state))
        self._iterator: Any = iter(dataset)
        self._stateful = dataset if hasattr(dataset, "load_state_dict") else self._iterator
        if state is not None and self._stateful is not dataset:
            self._iterator.load_state_dict(copy.deepcopy(state))

    def _take(self) -> Any:
        for sample in self._iterator:
            return sample
        self._open(self._epoch + 1)
        for sample in self._iterator:
            return sample
        raise Error("the stream is empty")

    def _state(self) -> object:
        if self._has_plain_state is False or not hasattr(self._stateful, "state_dict"):
            return None
        state = copy.deepcopy(self._stateful.state_dict())
        self._has_plain_state = self._has_plain_state or is_plain(state)
        return state if self._has_plain_state else None

    def _read_lot(self, *, keeps_state: bool) -> list[Any]:
        self._seed_for("rest")
        self._last = [self._next, *(self._take() for _ in range(self._lot - 1))]
        self._lots += 1
        self.position = {"lots": self._lots, "epoch": self._epoch}
        if keeps_state:
            self.position["state"] = self._state()
        self._seed_for("ahead")
        self._next = self._take()
        self.position["next"] = _digest(self._next)
        return self._last


class Streams:
    """A function gives each slice a stream of its own. A dataset is read by every trainer, which takes its
    slices' parts of each batch, and the first slice carries the position."""

    def __init__(self, source: Any, collate: Collate, batch: int, slices: int, seed: int) -> None:
        self._source = source
        self._is_one = isinstance(source, Iterable)
        self._collate = collate
        self._batch = batch
        self._slices = min(slices, batch)
        self._seed = seed
        self._readers: dict[int, _Reader] = {}

    def _reader(self, index: int, lot: int) -> _Reader:
        def make() -> Any:
            return copy.deepcopy(self._source) if self._is_one else self._source(index, self._slices)

        if index not in self._readers:
            self._readers[index] = _Reader(make, lot, seed_for(self._seed, "stream", index))
        return self._readers[index]

    def batch_of(self, step: Step, part: Slice, notes: Notes) -> Any:
        """It moves the position in `notes` on."""
        index = 0 if self._is_one else part.index
        reader = self._reader(index, self._batch if self._is_one else len(part.samples))
        samples = reader.read_at(read_notes(step, index).get("stream", {}), keeps_state=index == part.index)
        if index == part.index:
            notes["stream"] = reader.position
        first = part.samples[0] % self._batch if self._is_one else 0
        seed_generators(seed_for(part.seed, "collate"))
        # The loop may change its batch, and the slice may come again.
        return self._collate(copy.deepcopy(samples[first : first + len(part.samples)]))
