"""A training run around any `nn.Module`."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import IterableDataset, default_collate

from .._arrays import as_sums
from .._error import Error
from .._node import Node
from .._options import Checkpoints, NonFinite
from .._slices import Slice, Step
from .._training import Progress, SavedCheckpoint, Training
from ._buffers import Buffers
from ._cards import finish_kernels
from ._determinism import Determinism
from ._feed import Batches, Collate, Feed
from ._generators import evaluation_seed, generators_kept, seed_generators
from ._gradients import differentiate
from ._optimizers import Rules
from ._outside import OutsideParameters
from ._state import pack, unpack
from ._tensors import usable
from ._weights import Weights

# In bytes. PyTorch takes a tensor that starts its storage to be aligned as its allocators align, and compiled
# kernels and cuBLAS rely on that.
_ALIGNMENT = 256

Loss = Callable[[Any], Tensor | tuple[Tensor, SupportsFloat]]


class Trainer:
    """Trains a model on every member of the job, with the optimizer's state on the shards.

        trainer = troupe.torch.Trainer(node, model, optimizer, dataset, loss, batch=128, slices=4)
        for progress in trainer:
            print(progress.steps, progress.loss)

    The weights end with the same bits on any number of processes, whichever are lost on the way.
    """

    def __init__(
        self,
        node: Node,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        loss: Loss,
        *,
        batch: int,
        epochs: int = 1,
        slices: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        scheduler: LRScheduler | None = None,
        schedule_every: Literal["step", "epoch"] = "step",
        clip_norm: float | None = None,
        non_finite: NonFinite = "error",
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int = 0,
        min_trainers: int = 0,
        copies: int = 2,
        deterministic: bool = True,
    ) -> None:
        """Returns when all members have come.

        `loss` gets a slice's collated samples, and gives their mean loss. If that is a mean over something
        else, such as tokens, it gives their number too. `batch` counts the samples of a step on all members.
        With `deterministic`, PyTorch uses its deterministic algorithms while the loop runs.
        """
        if isinstance(dataset, IterableDataset) or not (
            isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        ):
            raise Error(
                f"a {type(dataset).__name__} cannot be replayed; give a dataset with indices and a length"
            )
        if schedule_every not in ("step", "epoch"):
            raise Error(f"'schedule_every' is {schedule_every!r}, and must be 'step' or 'epoch'")
        if not isinstance(checkpoints, Checkpoints | None):
            raise Error(f"{checkpoints!r} is given where a troupe.Checkpoints belongs")
        if num_workers < 0:
            raise Error("'num_workers' cannot be negative")
        self._model = model
        self._loss = loss
        self._seed = seed
        self._collate = collate_fn or default_collate
        self._schedule_every = schedule_every
        self._rules = Rules(optimizer, scheduler)
        kept = checkpoints or Checkpoints("")
        outside = OutsideParameters(model, optimizer, kept.folder)
        self._weights = Weights(model, outside.names, self._rules.parameters())
        self._groups = {rule.group for rule in self._weights.rules.values()}
        self._buffers = Buffers(model)
        self._stateful: dict[str, OutsideParameters | Rules | Buffers | Weights] = {
            "outside": outside,
            "rules": self._rules,
            "buffers": self._buffers,
            "switches": self._weights,
        }
        self._has_left = False
        self._was_loaded = False
        self._determinism = Determinism(deterministic)

        device = self._weights.device
        settings = {**kept.settings, "frozen parameters and buffers (seed the model)": self._weights.digest()}
        self._run = Training(
            node,
            {name: usable(parameter) for name, parameter in self._weights.trained.items()},
            samples=len(dataset),
            batch=batch,
            epochs=epochs,
            slices=slices,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            optimizers=self._weights.rules,
            clip_norm=clip_norm,
            non_finite=non_finite,
            shard_device=device.type,
            arrays_on=str(device) if device.type == "cuda" else "",
            alignment=_ALIGNMENT,
            checkpoints=dataclasses.replace(kept, settings=settings),
            checkpoint_every=checkpoint_every,
            save_state=self._save_state,
            load_state=self._load_state,
            min_trainers=min_trainers,
            copies=copies,
        )
        self._weights.attach(self._run)
        self._feed: Feed | None = Feed(self._run, Batches(dataset, self._collate), num_workers)
        node._adopt(self)

    def __iter__(self) -> Iterator[Progress]:
        """Takes the steps, and pauses after each. Leaving the loop early ends the run for all."""
        feed, self._feed = self._feed, None
        if feed is None:
            raise Error("a Trainer runs only once", "invalid_state")
        try:
            self._determinism.turn_on()
            while True:
                step = self._next(feed)
                self._buffers.adopt(self._run.shared)
                progress = self._run.progress
                if progress.steps > 0 or progress.is_replay:
                    yield progress
                if step is None:
                    break
                self._take(step, feed, ends_epoch=(step.index + 1) % progress.steps_per_epoch == 0)
        except BaseException:
            self.close()
            raise
        finally:
            del feed  # Its workers end.
            self._determinism.restore()
            self._weights.detach()

    def _next(self, feed: Feed) -> Step | None:
        """The slices of a trainer that leaves at once may come after this one's have ended."""
        steps, self._was_loaded = self._run.progress.steps, False
        while True:
            finish_kernels(self._weights.device)  # The shards are about to write the weights.
            step = self._run.next()
            if not step or not step.is_replay or step.index != steps or self._was_loaded:
                return step
            self._compute_slices(step, feed)

    def _take(self, step: Step, feed: Feed, *, ends_epoch: bool) -> None:
        if changed := self._buffers.changes():
            raise Error(
                f"the buffer '{min(changed)}' has changed between two steps, which could not be replayed"
            )
        self._rules.apply_to(step, self._groups)
        self._compute_slices(step, feed)
        if ends_epoch or self._schedule_every == "step":
            self._rules.advance()

    def _compute_slices(self, step: Step, feed: Feed) -> None:
        with generators_kept(self._weights.device):
            for part in step.slices:
                self._report(step, part, feed)
                changes = self._buffers.take_changes()
                if part.index == 0:
                    step.share(changes)
        self._weights.check_untouched()
        # The state that is kept is that after the step, and is taken before `next` returns.
        self._buffers.adopt(step.shared)

    def _report(self, step: Step, part: Slice, feed: Feed) -> None:
        sent: set[str] = set()

        def compute_again() -> tuple[float, float]:
            self._buffers.take_changes()
            return self._compute(part, feed.batch_of(step, part), sent)

        batch = feed.batch_of(step, part)
        loss_sum, weight = self._determinism.run(lambda: self._compute(part, batch, sent), compute_again)
        finish_kernels(self._weights.device)
        part.report(loss_sum, weight)

    def _compute(self, part: Slice, batch: Any, sent: set[str]) -> tuple[float, float]:
        """Writes the slice's gradients, and gives the sum of its losses and its weight."""
        seed_generators(part.seed, self._weights.device)
        self._weights.forget_gradients()
        with torch.enable_grad():
            given = self._loss(batch)
        mean, count = given if isinstance(given, tuple) and len(given) == 2 else (given, len(part.samples))
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise Error("the loss function must give a mean as a tensor of one element, or that and a count")
        weight = float(count)
        differentiate(mean, weight, self._weights.trained, part, sent)
        self._weights.forget_gradients()
        return mean.item() * weight if weight else 0, weight

    def evaluate(
        self, dataset: Any, metrics: Callable[[Any], Iterable[SupportsFloat]], *, batch: int
    ) -> list[float]:
        """The sums of `metrics` over a dataset's collated batches, in eval mode and without gradients.

        The trainers share the work, so all call it at the same point of the loop, or after it. If the loop
        was left early, each does all the work.
        """
        batches = Batches(dataset, self._collate)

        def measure(part: range) -> list[float]:
            seed = evaluation_seed(self._seed, part.start)
            collated = batches[seed, list(part)]
            seed_generators(seed, self._weights.device)
            return as_sums(metrics(collated))

        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            with torch.no_grad(), generators_kept(self._weights.device):
                if not self._has_left:
                    return self._run.evaluate(len(dataset), measure, batch=batch)
                samples = range(len(dataset))
                sums = [measure(samples[first : first + batch]) for first in samples[::batch]]
                return [sum(column) for column in zip(*sums, strict=True)]
        finally:
            for module, mode in modes.items():
                module.training = mode

    @property
    def step(self) -> int:
        """The step that `loss` is called for, from 0. For whatever depends on it, such as a loss weight."""
        return self._run.progress.steps

    @property
    def trainer(self) -> int:
        """This one's number, from 0. It changes when members come or go, so let number 0 log, not rank 0."""
        return self._run.trainer

    @property
    def checkpoints(self) -> list[SavedCheckpoint]:
        """On the first trainer, the saves that have just ended."""
        return self._run.checkpoints

    def close(self) -> None:
        """Ends the run. The model keeps the weights that it has reached."""
        self._has_left = True
        self._determinism.restore()
        self._run.close()
        self._weights.detach()

    def _save_state(self) -> bytes:
        return pack({name: part.state_dict() for name, part in self._stateful.items()})

    def _load_state(self, data: bytes) -> None:
        self._was_loaded = True
        state = unpack(data)
        for name, part in self._stateful.items():
            part.load_state_dict(state.get(name, {}))
