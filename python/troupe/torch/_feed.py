"""Reads a Dataset's samples for the slices, ahead of time, and the same whenever a slice comes again."""

import collections
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset

from .. import _native
from .._slices import Slice, Step
from .._training import Training
from ._generators import seed_generators
from ._notes import Notes

Collate = Callable[[list[Any]], Any]


class Batches(Dataset[Any]):
    """Its keys are a seed and a list of samples."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, key: tuple[int, list[int]]) -> Any:
        seed, samples = key
        seed_generators(seed ^ 0x5555_5555_5555_5555)  # Another stream than the model's.
        read_all = getattr(self._dataset, "__getitems__", None)
        return self._collate(read_all(samples) if read_all else [self._dataset[index] for index in samples])


class _Keys:
    """The keys of a trainer's slices, from a step to the end of its epoch."""

    def __init__(self, run: Training) -> None:
        self._run = run
        self.first_step = 0
        self.given: collections.deque[tuple[int, list[int]]] = collections.deque()

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        self.given.clear()
        per_epoch = self._run.progress.steps_per_epoch
        for step in range(self.first_step, (self.first_step // per_epoch + 1) * per_epoch):
            for plan in self._run.upcoming(step):
                self.given.append((plan.seed, plan.samples))
                yield self.given[-1]


def _as_it_is(batch: Any) -> Any:
    return batch


def _outlive_stop_signals(trainer: int, _worker: int) -> None:
    _native.outlive_stop_signals(trainer)


class Feed:
    """Its workers start anew in each epoch, and so see what the loop has done to the dataset."""

    def __init__(self, run: Training, batches: Batches, workers: int) -> None:
        self._batches = batches
        self._keys = _Keys(run)
        self._ahead: Iterator[Any] = iter(())
        self._loader = (
            None
            if workers == 0
            else DataLoader(
                batches,
                batch_size=None,
                sampler=self._keys,
                num_workers=workers,
                collate_fn=_as_it_is,
                worker_init_fn=functools.partial(_outlive_stop_signals, os.getpid()),
            )
        )

    def batch_of(self, step: Step, part: Slice, _notes: Notes) -> Any:
        key = (part.seed, part.samples)
        if self._loader is None:
            return self._batches[key]
        if not self._keys.given or self._keys.given[0] != key:  # A new epoch, or other slices.
            self._keys.first_step = step.index
            self._ahead = iter(self._loader)
        while True:
            batch = next(self._ahead)
            if self._keys.given.popleft() == key:
                return batch
