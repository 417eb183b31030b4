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

    def skip_zeroing(self) -> None:
        """Call it first, if every gradient will be overwritten."""
        self._run().skip_zeroing(self._position)

    def omit(self, name: str) -> None:
        """This slice has no gradient for it. If all say so, the step leaves that parameter out."""
        self._run().omit(self._position, name)

    def done(self, name: str) -> None:
        """That gradient is final, and may leave for its shard while the backward pass goes on."""
        self._run().done(self._position, name)

    @property
    def leaves_early(self) -> bool:
        """Whether `done` is of any use."""
        return self._run().leaves_early(self._position)

    def add_rows(self, table: str, keys: ArrayLike, gradients: Array) -> None:
        self._run().add_rows(self._position, table, as_keys(keys), gradients)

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
