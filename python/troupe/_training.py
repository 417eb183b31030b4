"""The training loop."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, Self, SupportsFloat

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array, as_requests, as_sums
from ._error import Error
from ._node import Node
from ._options import Checkpoints, NonFinite, Optimizer, Table
from ._slices import SlicePlan, Step


@dataclass(frozen=True)
class Progress:
    """How far a run is, and how its last step went."""

    steps: int
    total_steps: int
    steps_per_epoch: int
    slices: int
    loss_sum: float
    weight: float
    norm: float | None
    """Before clipping, if there is a `clip_norm`."""
    skipped: bool
    is_replay: bool
    """The run has been here before, and has gone back to a checkpoint."""

    @property
    def loss(self) -> float:
        """The mean over the last step, or 0 if that had no weight."""
        return self.loss_sum / self.weight if self.weight else 0.0

    @property
    def ended_epoch(self) -> bool:
        return self.steps > 0 and self.steps % self.steps_per_epoch == 0


@dataclass(frozen=True)
class SavedCheckpoint:
    """A save that has ended, with either its own folder or an error. The run goes on either way."""

    step: int
    path: Path | None
    error: str | None


@dataclass(frozen=True)
class Deferred:
    """First values that are made only when the shards ask for them, under `shard_weights`."""

    shape: Sequence[int]
    make: Callable[[], Array]
    """It runs on another thread of the first trainer, perhaps several times, and must give the same."""
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"


class Pull:
    """Weights on their way."""

    def __init__(self, native: _native.PulledWeights) -> None:
        self._native = native
        self._arrays: list[Array] | None = None

    def get(self) -> list[Array]:
        if self._arrays is None:
            self._arrays = self._native.get()
        return self._arrays


class Training:
    """One trainer's side of a run. Every member of the job makes one, or calls `host_shard`.

        with troupe.Training(node, {"w": w}, samples=60_000, batch=128, slices=8) as run:
            for step in run:
                for part in step.slices:
                    part.report(backward(run.weight("w"), part.samples, part.gradient("w")))

    The slices of a lost trainer come to the others in that loop. Leaving it early ends the run for all.
    """

    def __init__(
        self,
        node: Node,
        parameters: Mapping[str, Array | Deferred],
        *,
        samples: int = 0,
        batch: int,
        epochs: int = 1,
        steps: int = 0,
        slices: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        optimizer: Optimizer | None = None,
        optimizers: Mapping[str, Optimizer] | None = None,
        own_optimizer: bool = False,
        tables: Iterable[Table] = (),
        consistency: str = "sync",
        clip_norm: float | None = None,
        non_finite: NonFinite = "error",
        shard_device: str = "",
        arrays_on: str = "",
        stream: int = 1,
        alignment: int = 4,
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int = 0,
        start_from: str | os.PathLike[str] = "",
        with_optimizer_state: bool = False,
        only_tables: bool = False,
        save_state: Callable[[], bytes | list[Array]] | None = None,
        load_state: Callable[[bytes], object] | None = None,
        state_on_demand: bool = False,
        min_trainers: int = 0,
        copies: int = 2,
        shard_weights: bool = False,
        gradient_type: Literal["float32", "bfloat16"] = "float32",
    ) -> None:
        """`parameters` are floats of 32 or 16 bits, and the first trainer's count.

        `optimizers` has exceptions, by name. With `only_tables`, nothing else comes from `start_from`.
        `save_state` may give a list of bytes and contiguous arrays, which count as joined.
        """
        own = optimizers or {}
        if unknown := own.keys() - parameters.keys():
            raise Error(f"'optimizers' has '{min(unknown)}', which is no parameter")
        if (save_state is None) != (load_state is None):
            raise Error("'save_state' and 'load_state' go together")
        options = SimpleNamespace(
            samples=samples,
            batch=batch,
            epochs=epochs,
            steps=steps,
            slices=slices,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            optimizer=optimizer,
            own_optimizer=own_optimizer,
            tables=tables,
            consistency=consistency,
            clip_norm=clip_norm,
            non_finite=non_finite,
            shard_device=shard_device,
            arrays_on=arrays_on,
            stream=stream,
            alignment=alignment,
            checkpoints=checkpoints,
            checkpoint_every=checkpoint_every,
            start_from=os.fsencode(start_from),
            with_optimizer_state=with_optimizer_state,
            only_tables=only_tables,
            state_on_demand=state_on_demand,
            min_trainers=min_trainers,
            copies=copies,
            shard_weights=shard_weights,
            gradient_type=gradient_type,
        )
        entries = [
            (name, None, own.get(name), values)
            if isinstance(values, Deferred)
            else (name, values, own.get(name), None)
            for name, values in parameters.items()
        ]
        self._native = _native.start_training(node._native, entries, options, save_state is not None)
        self._save_state = save_state
        self._load_state = load_state
        self._step: Step | None = None
        node._adopt(self)
        weakref.finalize(
            self, self._native.close
        ).atexit = False  # A step that is left over keeps no run going.

    def next(self) -> Step | None:
        """Applies the last step, once all trainers have reported its slices. Gives the next, or None."""
        opened = self._native.next(self._save, self._load_state)
        if self._step:
            self._step._run.is_over = True
        self._step = opened and Step(self._native, *opened[:2], [SlicePlan(*plan) for plan in opened[2]])
        return self._step

    def _save(self) -> list[Array]:
        state = self._save_state and self._save_state()
        if not isinstance(state, bytes | list):
            raise Error(f"'save_state' must give bytes, not {type(state).__name__}")
        return [state] if isinstance(state, bytes) else state

    def __iter__(self) -> Iterator[Step]:
        while step := self.next():
            yield step

    def weight(self, name: str) -> Array:
        """A read-only view, which follows the run. Read it between calls of `next`, or after the last."""
        return self._native.weight(name, False)

    def weights(self) -> Array:
        """All of them in a row."""
        return self._native.weight(None, False)

    def pull(self, names: Sequence[str]) -> list[Array]:
        """With `shard_weights`, in place of those two. Drop the arrays to free their memory."""
        return self.pull_async(names).get()

    def pull_async(self, names: Sequence[str]) -> Pull:
        """Several may be under way while slices are computed, but none during `next`."""
        return Pull(self._native.pull(list(names)))

    def rows(self, table: str, keys: ArrayLike) -> Array:
        """A matrix with a row for each key."""
        return self.tables({table: keys})[0]

    def tables(self, keys: Mapping[str, ArrayLike]) -> list[Array]:
        """`rows` for several tables, in one message to each shard."""
        self._native.ask_for_rows(as_requests(keys))
        return self._native.await_rows()

    def keys(self, table: str) -> Array:
        """Those that have rows, rising."""
        return self._native.keys(table)

    def upcoming(self, step: int) -> list[SlicePlan]:
        """This trainer's slices in any step, unless the trainers change. For prefetching."""
        return [SlicePlan(*plan) for plan in self._native.upcoming(step)]

    def evaluate(
        self, samples: int, metrics: Callable[[range], Iterable[SupportsFloat]], *, batch: int
    ) -> list[float]:
        """Shares ranges of `batch` samples among the trainers, and gives each the sums of their `metrics`.

        All trainers call it between the same two steps.
        """
        return self._native.evaluate(
            samples, batch, lambda first, count: as_sums(metrics(range(first, first + count)))
        )

    @property
    def progress(self) -> Progress:
        return Progress(*self._native.progress(), self._step is not None and self._step.is_replay)

    @property
    def trainer(self) -> int:
        """This one's number, from 0. `next` may change it."""
        return self._native.place()[0]

    @property
    def trainers(self) -> int:
        return self._native.place()[1]

    @property
    def interrupted(self) -> bool:
        """Whether rows, weights or sums were missing, as the run goes back. The step comes again."""
        return self._native.place()[2]

    @property
    def shared(self) -> bytes:
        """What the first trainer has shared in the step just applied. Empty if none was."""
        return self._native.shared()

    @property
    def unmatched(self) -> list[str]:
        """What `start_from` has left out or lacks, a sentence each."""
        return self._native.unmatched()

    @property
    def checkpoints(self) -> list[SavedCheckpoint]:
        """On the first trainer, the saves that the last call of `next` has learnt of."""
        return [
            SavedCheckpoint(step, Path(os.fsdecode(text)), None)
            if is_whole
            else SavedCheckpoint(step, None, os.fsdecode(text))
            for step, is_whole, text in self._native.checkpoints()
        ]

    def close(self) -> None:
        """Ends the run. Views of the weights stay readable."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def host_shard(node: Node) -> None:
    """Takes part in a run with a shard and no trainer, and returns when the run is over."""
    _native.host_shard(node._native)
