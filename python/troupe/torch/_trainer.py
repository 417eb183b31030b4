"""The usual loop, written for you. It also lets the shards run the optimizers that they have."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._error import Error
from .._node import Node
from .._options import Checkpoints, NonFinite
from .._training import Progress
from ._feed import Collate
from ._first_values import Placing
from ._meta import Initialiser
from ._optimizers import Rules, shards_have
from ._pulled import PulledParameter
from ._renormed import renorming
from ._run import Run
from ._step import Step, split_shared
from ._stored_run import StoredRun
from ._tensors import parameters_of
from ._views import can_be_views

Loss = Callable[[Any], Tensor | tuple[Tensor, SupportsFloat]]


class Trainer(Run):
    """Trains a model on every member of the job, and pauses after each step.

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
        steps: int = 0,
        slices: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        scheduler: LRScheduler | None = None,
        schedule_every: Literal["step", "epoch"] = "step",
        state: Sequence[object] = (),
        clip_norm: float | None = None,
        non_finite: NonFinite = "error",
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int = 0,
        start_from: str | os.PathLike[str] | None = None,
        with_optimizer_state: bool = False,
        min_trainers: int = 0,
        copies: int = 2,
        shard_optimizer: bool = True,
        shard_weights: bool = False,
        shard_device: str | None = None,
        device: torch.device | str | None = None,
        initialise: Initialiser | None = None,
        deterministic: bool = True,
        gradient_type: torch.dtype = torch.float32,
    ) -> None:
        """`loss` gets a slice's collated samples, and gives their mean loss. If that is a mean over something
        else, such as tokens, it gives their number too.

        With `shard_weights` no process holds the whole model. A model on the meta device goes to `device`.
        `initialise` sets its values, and is called as by `model.apply`. The rest is as for `Run`.
        """
        if schedule_every not in ("step", "epoch"):
            raise Error(f"'schedule_every' is {schedule_every!r}, and must be 'step' or 'epoch'")
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise Error("the scheduler belongs to another optimizer")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise Error("LBFGS computes the loss again within its step, which a run cannot do")
        if clip_norm is not None and not clip_norm > 0:
            raise Error(f"'clip_norm' must be above 0, not {clip_norm}")
        self._optimizer = optimizer
        self._loss = loss
        # That one needs a metric, so the loop's body steps it.
        self._scheduler = None if isinstance(scheduler, ReduceLROnPlateau) else scheduler
        self._schedule_every = schedule_every
        self._clip_norm = clip_norm
        self._may_shard = shard_optimizer
        self._placing = Placing(shard_weights, shard_device, device, initialise)
        super().__init__(
            node,
            model,
            dataset,
            batch=batch,
            epochs=epochs,
            steps=steps,
            slices=slices,
            state=[
                optimizer,
                scheduler,
                *(one for one in state if one is not optimizer and one is not scheduler),
            ],
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            num_workers=num_workers,
            collate_fn=collate_fn,
            non_finite=non_finite,
            checkpoints=checkpoints,
            checkpoint_every=checkpoint_every,
            start_from=start_from,
            with_optimizer_state=with_optimizer_state,
            min_trainers=min_trainers,
            copies=copies,
            deterministic=deterministic,
            gradient_type=gradient_type,
        )

    def _users_scalers(self, state: Sequence[object]) -> list[torch.amp.GradScaler]:
        """It scales float16 itself."""
        return []

    def _bar_to_sharding(self, stored: StoredRun) -> str | None:
        listed = parameters_of(self._optimizer)
        if not self._may_shard:
            return "'shard_optimizer' is false"
        if stored.has_own_optimizer:
            return "the trainers have run it in these checkpoints"
        if not shards_have(self._optimizer):
            return f"they lack this {type(self._optimizer).__name__}, or one of its settings, hooks or state"
        if any(map(nn.parameter.is_lazy, listed)) or not can_be_views(listed):
            return "a parameter is lazy, shares memory with another, or is no float of 32 or 16 bits"
        return "an embedding has a max_norm" if any(map(renorming, self._modules.values())) else None

    def _rules_for_shards(self, stored: StoredRun) -> Rules | None:
        bar = self._bar_to_sharding(stored)
        if self._placing.shard_weights:
            trained = [one for one in parameters_of(self._optimizer) if one.requires_grad]
            if odd := next(
                (type(one) for one in trained if type(one) not in (nn.Parameter, PulledParameter)), None
            ):
                raise Error(f"'shard_weights' needs plain parameters, and one is a {odd.__name__}")
            if bar:
                raise Error(f"'shard_weights' needs the shards to run the optimizer, and {bar}")
        return None if bar else Rules(self._optimizer, stored)

    def _optimizer_options(self, kept: Checkpoints, stored: StoredRun) -> dict[str, Any]:
        if self._rules is None:
            return super()._optimizer_options(kept, stored)
        rules = self._rules.by_parameter()
        optimizers = {name: rules[parameter] for name, parameter in self._parameters.trained.items()}
        self._groups = {rule.group for rule in optimizers.values()}
        return {
            "optimizers": optimizers,
            "clip_norm": self._clip_norm,
            "checkpoints": dataclasses.replace(
                kept, settings={**kept.settings, **self._parameters.digest_setting(stored)}
            ),
            "state_on_demand": bool(self._parameters.fixed) and not self._buffers.followed,
        }

    def __len__(self) -> int:
        """A trainer that resumes starts with the body of the checkpoint's step."""
        return super().__len__() + (self._first_step > 0)

    def __iter__(self) -> Iterator[Progress]:  # type: ignore[override]
        """Takes the steps, and pauses after each. Leaving the loop early ends the run for all."""
        with self._running():
            while True:
                step = self._advance()
                position = getattr(self._scheduler, "last_epoch", None)
                if (progress := self.progress).steps > 0 or progress.is_replay:
                    yield progress
                if step is None:
                    break
                if getattr(self._scheduler, "last_epoch", None) != position:
                    raise Error("the loop has stepped the scheduler, which the Trainer does itself")
                if self._pulled and self._pulled.is_gathered:
                    raise Error("the weights have been gathered, so the loop cannot go on", "invalid_state")
                self._take(step)

    def _advance(self) -> Step | None:
        """The slices of a trainer that leaves at once may come after this one's have ended."""
        steps, loads = self.progress.steps, self._state.loads
        while True:
            step = self._next()
            if not step or not step._native.is_replay or step.index != steps or self._state.loads != loads:
                break
            step._is_repeat = True
            self._compute(step)
        # Without commits, only now do the others hear of the first slice.
        if self._rules and self._state.loads == loads:
            self._buffers.adopt(split_shared(self._training.shared)[1])
        if self._views:
            self._views.note_values(step._native.slices[:] if step else [], step._slices if step else 0)
        return step

    def _compute(self, step: Step) -> None:
        for batch in step:
            step._try(functools.partial(self._compute_batch, step, batch))

    def _compute_batch(self, step: Step, batch: Any) -> None:
        with torch.enable_grad():
            given = self._loss(batch)
        mean, count = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise Error("the loss function must give a mean as a tensor of one element, or that and a count")
        step.backward(mean, weight=count)

    def _take(self, step: Step) -> None:
        if self._rules:
            self._rules.apply_to(step._native, self._groups)
        self._compute(step)
        if not self._rules:
            norm = None
            if self._clip_norm is not None:
                norm = nn.utils.clip_grad_norm_(parameters_of(self._optimizer), self._clip_norm).item()
            self._optimizer.step()
            self._parameters.forget_gradients()
            self._state.own = {"norm": norm, "skipped": step.skipped}
        if self._scheduler is not None and (step.ends_epoch or self._schedule_every == "step"):
            self._optimizer._opt_called = True  # type: ignore[attr-defined]  # Else the scheduler warns.
            self._scheduler.step()

    def gather_weights(self) -> None:
        """Gives sharded parameters values of their own, which outlast the trainer. Call it after the loop, or
        just before a `break`."""
        if self._pulled:
            self._pulled.gather()

    @property
    def progress(self) -> Progress:
        return dataclasses.replace(self._training.progress, **self._state.own)

    @property
    def step(self) -> int:
        """The step that `loss` is called for, from 0. For whatever depends on it, such as a loss weight."""
        return self._training.progress.steps
