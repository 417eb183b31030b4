"""One trainer's part in one step."""

from collections.abc import Iterator
from dataclasses import dataclass

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array, as_keys
from ._error import Error
from ._options import Argument


@dataclass(frozen=True)
class SlicePlan:
    """Which samples a slice has. That does not depend on the number of trainers."""

    index: int
    epoch: int
    seed: int
    """For anything random about these samples, such as dropout."""
    samples: list[int]


@dataclass(frozen=True)
class Sums:
    """Over all slices of a step, for a loop that has its own optimizer. Every trainer gets the same bits."""

    gradients: Array
    """All of them in a row. Divide them by `weight` for the mean."""
    loss_sum: float
    weight: float
    omitted: list[int]
    """The numbers of the parameters that every slice has omitted."""
    non_finite: int | None
    """The first parameter whose sum has an infinity or a NaN, unless the run's `non_finite` is "ignore"."""
    has_non_finite_rows: bool
    """Under "skip": the gradient of a table's row was not finite, so the tables have skipped the step."""


class _Lease:
    """The way to the run, for as long as a step is open."""

    def __init__(self, native: _native.Training) -> None:
        self._native = native
        self.is_over = False

    def __call__(self) -> _native.Training:
        if self.is_over:
            raise Error("this step is over", "invalid_state")
        return self._native


class Slice:
    """One share of a step's batch. Write the *sum* of its samples' gradients, and then `report`."""

    def __init__(self, run: _Lease, position: int, plan: SlicePlan) -> None:
        self._run = run
        self._position = position
        self.index = plan.index
        self.epoch = plan.epoch
        self.seed = plan.seed
        """For anything random about these samples, such as dropout."""
        self.samples = plan.samples

    def gradient(self, name: str) -> Array:
        """A parameter's gradient, to write to until `report`. It starts as zeros."""
        return self._run().gradient(self._position, name)

    def gradients(self) -> Array:
        """All of them in a row."""
        return self._run().gradient(self._position, None)

    @property
    def position(self) -> bytes:
        """Where this slice's stream is: what `move_to` was last given for this index, on any trainer."""
        return self._run().position(self.index)

    def move_to(self, position: bytes) -> None:
        """Says where the stream is after these samples. That commits with the step."""
        self._run().move_to(self._position, position)

    def overwrite(self, name: str, values: Array) -> None:
        """Replaces a parameter's weights on the shards, before this step's update. Call it before `done`."""
        self._run().overwrite(self._position, name, values)

    def skip_zeroing(self) -> None:
        """Call it first, if every gradient will be overwritten."""
        self._run().skip_zeroing(self._position)

    def omit(self, name: str) -> None:
        """This slice has no gradient for it. If all say so, the step leaves that parameter out."""
        self._run().omit(self._position, name)

    def done(self, name: str, gradient: Array | None = None) -> None:
        """That gradient is final, and may leave for its shard while the backward pass goes on. It is the
        slice's own memory, unless another is given."""
        self._run().done(self._position, name, gradient)

    @property
    def leaves_early(self) -> bool:
        """Whether `done` is of any use."""
        return self._run().leaves_early(self._position)

    def add_rows(self, table: str, keys: ArrayLike, gradients: Array) -> None:
        self._run().add_rows(self._position, table, as_keys(keys), gradients)

    def load_rows(self, table: str, keys: ArrayLike, values: Array) -> None:
        """After this step's update the keys have these rows, with new optimizer state."""
        self._run().load_rows(self._position, table, as_keys(keys), values)

    def remove_rows(self, table: str, keys: ArrayLike) -> None:
        """After this step's update the keys have no rows."""
        self._run().remove_rows(self._position, table, as_keys(keys))

    def report(self, loss_sum: float, weight: float | None = None) -> None:
        """The step divides by its slices' total `weight`, which is by default their number of samples."""
        self._run().report(self._position, loss_sum, weight)


class _Slices(list[Slice]):
    """A loop that reports each slice before it takes the next also gets those that a lost trainer left."""

    def __init__(self, run: _Lease, plans: list[SlicePlan]) -> None:
        self._run = run
        self._add(plans)

    def _add(self, plans: list[SlicePlan]) -> bool:
        self.extend([Slice(self._run, position, plan) for position, plan in enumerate(plans, len(self))])
        return bool(plans)

    def __iter__(self) -> Iterator[Slice]:
        position = 0
        while position < len(self) or (
            not self._run.is_over and self._add([SlicePlan(*plan) for plan in self._run().more_slices()])
        ):
            yield self[position]
            position += 1


class Step:
    """It is valid until the run's next call of `next`."""

    def __init__(self, native: _native.Training, index: int, is_replay: bool, plans: list[SlicePlan]) -> None:
        self._run = _Lease(native)
        self.index = index
        self.is_replay = is_replay
        """This step has come before, as after a return to a checkpoint. Compute it, but do not log again."""
        self.slices: list[Slice] = _Slices(self._run, plans)

    @property
    def sums(self) -> Sums:
        """With `own_optimizer`, once a loop over the slices has reached their end."""
        return Sums(self._run().sum(None), *self._run().sums())

    def sum(self, name: str) -> Array:
        """One parameter's part of the summed gradients."""
        return self._run().sum(name)

    def position(self, index: int) -> bytes:
        """That of any slice's stream. With the sums, it is that after this step."""
        return self._run().position(index)

    def adjust(self, group: str = "", /, **settings: Argument) -> None:
        """Changes a group of optimizers for this step, as in `step.adjust(rate=0.3)`."""
        self._run().adjust(group, settings)

    def share(self, data: bytes) -> None:
        """Once the step is applied, `Training.shared` has the first trainer's bytes on every trainer."""
        self._run().share(data)

    @property
    def shared(self) -> bytes:
        """After the slices: the first trainer's bytes so far, if this one may have to stand in for it."""
        return self._run().sharing()
