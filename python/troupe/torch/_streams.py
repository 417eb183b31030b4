"""Data that has no length. A stream's position commits with the step, and any trainer can read on from it."""

import collections
import copy
import dataclasses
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

# A small shuffling buffer that has been lost can give the right sample by chance, but not this many.
_CHECKED_SAMPLES = 32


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


def _bytes_in(sample: object) -> Iterator[bytes | None]:
    """None for a part that cannot be looked into."""
    if isinstance(sample, Tensor):
        yield host_bytes(sample).tobytes()
    elif isinstance(sample, str | bytes | int | float | None) or (
        isinstance(sample, list) and all(type(one) is int for one in sample)
    ):
        yield repr(sample).encode()
    elif isinstance(sample, Mapping | list | tuple):
        for one in sample.items() if isinstance(sample, Mapping) else sample:
            yield from _bytes_in(one)
    elif dataclasses.is_dataclass(sample):
        yield from _bytes_in([getattr(sample, field.name) for field in dataclasses.fields(sample)])
    elif hasattr(sample, "tobytes") and getattr(sample, "dtype", None) != np.dtype(object):
        yield sample.tobytes()
    else:
        yield None


@dataclasses.dataclass
class _Lot:
    epoch: int
    state: object  # These two before it.
    samples: list[Any]
    digest: bytes


class _Reader:
    """Reads one stream in lots, and starts it again when it ends.

    A position has the dataset's `state_dict`, and a digest of the next samples, which are read ahead. Not
    every state is whole: a shuffling buffer is often left out. If those samples show that, or there is no
    state, the reader gets there by reading from the start.
    """

    def __init__(self, make: Callable[[], Iterable[Any]], lot: int, seed: int) -> None:
        self._make = make
        self._lot = lot
        self._seed = seed
        self._lots = -1  # Before those that are read ahead, once it is open.
        self._ahead: collections.deque[_Lot] = collections.deque()
        self._last: list[Any] = []
        self._trusts_state: bool | None = None

    @property
    def position(self) -> dict[str, Any]:
        first = self._ahead[0]
        digest = hashlib.blake2b(b"".join(lot.digest for lot in self._ahead), digest_size=8).hexdigest()
        state = first.state if self._trusts_state else None
        return {"lots": self._lots, "epoch": first.epoch, "state": state, "next": digest}

    def read_at(self, position: Mapping[str, Any]) -> list[Any]:
        """The lot that starts there. `position` is then that after it."""
        wanted = position.get("lots", 0)
        if self._last and self._lots == wanted + 1:
            return self._last
        if self._lots != wanted and not self._restore(position):
            if not 0 <= self._lots <= wanted:
                self._start(0, 0, None)
            while self._lots < wanted:
                self._move_on()
        if position and self.position["next"] != position["next"]:
            raise Error(
                "the stream gives other samples than before; it must be the same in every process, and take "
                "any randomness from a fixed seed or from the global generators"
            )
        self._last = self._move_on()
        return self._last

    def _restore(self, position: Mapping[str, Any]) -> bool:
        if position.get("state") is None:
            return False
        self._start(position["lots"], position["epoch"], position["state"])
        if self.position["next"] == position["next"]:
            return True
        warnings.warn(
            "the stream's state_dict is not whole, so the stream is read again from its start", stacklevel=1
        )
        self._lots, self._trusts_state = -1, False
        return False

    def _start(self, lots: int, epoch: int, state: object) -> None:
        self._lots = lots
        self._ahead.clear()
        seed_generators(seed_for(self._seed, "start"))
        self._open(epoch, state)
        self._read_ahead()
        self._ahead[0].state = state

    def _move_on(self) -> list[Any]:
        samples = self._ahead.popleft().samples
        self._lots += 1
        self._read_ahead()
        return samples

    def _read_ahead(self) -> None:
        while len(self._ahead) * self._lot < _CHECKED_SAMPLES:
            seed_generators(seed_for(self._seed, self._lots + len(self._ahead)))
            epoch, state = self._epoch, self._state()
            samples = [self._take() for _ in range(self._lot)]
            digest = hashlib.blake2b(digest_size=8)
            for part in _bytes_in(samples):
                digest.update(part or b"")
                self._trusts_state = self._trusts_state and part is not None
            self._ahead.append(_Lot(epoch, state, samples, digest.digest()))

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
        if self._trusts_state is False or not hasattr(self._stateful, "state_dict"):
            self._trusts_state = False
            return None
        state = copy.deepcopy(self._stateful.state_dict())
        self._trusts_state = self._trusts_state or is_plain(state)
        return state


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
        samples = reader.read_at(read_notes(step, index).get("stream", {}))
        if index == part.index:
            notes["stream"] = reader.position
        first = part.samples[0] % self._batch if self._is_one else 0
        seed_generators(seed_for(part.seed, "collate"))
        # The loop may change its batch, and the slice may come again.
        return self._collate(copy.deepcopy(samples[first : first + len(part.samples)]))
