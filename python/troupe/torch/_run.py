"""A training run around a PyTorch user's own loop."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import default_collate

from .. import _native, _slices
from .._arrays import as_sums
from .._error import Error
from .._node import Node
from .._options import Checkpoints, NonFinite
from .._training import Progress, SavedCheckpoint, Training
from ._buffers import Buffers
from ._cards import finish_kernels
from ._determinism import Determinism
from ._embeddings import tables_in
from ._feed import Batches, Collate, Feed
from ._first_values import FirstValues, Placing, type_name
from ._generators import generators_kept, seed_for, seed_generators
from ._notes import Notes
from ._optimizers import Rules
from ._parameters import Parameters
from ._peers import Place
from ._pulled import PulledWeights
from ._renormed import RenormedRows
from ._state import State, name_objects
from ._step import Step
from ._stored_run import StoredRun
from ._streams import Streams, is_stream
from ._tables import Tables
from ._tensors import parameters_of
from ._views import WeightViews

# In bytes. PyTorch takes a tensor that starts its storage to be aligned as its allocators align, and compiled
# kernels and cuBLAS rely on that.
_ALIGNMENT = 256

Metrics = Callable[[Any], Iterable[SupportsFloat]]


class Run:
    """Gives your own loop the whole batch's gradient, on every member of the job.

        run = troupe.torch.Run(node, model, dataset, batch=128, slices=8, state=[optimizer])
        for step in run:
            for batch in step:
                step.backward(loss(batch))
            optimizer.step()

    The weights end with the same bits on any number of processes, whichever are lost on the way.
    """

    _placing = Placing()

    def __init__(
        self,
        node: Node,
        model: nn.Module,
        dataset: Any,
        *,
        batch: int,
        epochs: int = 1,
        steps: int = 0,
        slices: int = 0,
        state: Sequence[object] = (),
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        non_finite: NonFinite = "error",
        checkpoints: Checkpoints | None = None,
        checkpoint_every: int = 0,
        start_from: str | os.PathLike[str] | None = None,
        with_optimizer_state: bool = False,
        min_trainers: int = 0,
        copies: int = 2,
        deterministic: bool = True,
        gradient_type: torch.dtype = torch.float32,
    ) -> None:
        """Returns when all members have come.

        `dataset` has indices and a length, or is a stream: an IterableDataset, or a function that makes one
        from a slice's number and the number of slices. `batch` counts the samples of a step on all members.
        `state` has all that the loop changes besides the model, such as the optimizer and the scheduler.
        """
        kept = _checked(checkpoints, start_from)
        if not isinstance(state, list | tuple):
            raise Error(f"'state' must be a list of objects, not a {type(state).__name__}")
        self._is_stream = is_stream(dataset)
        if self._is_stream and steps <= 0:
            raise Error("a stream has no length, so give the run its number of 'steps'")
        if num_workers < 0:
            raise Error("'num_workers' cannot be negative")
        if num_workers and self._is_stream:
            warnings.warn(
                "a stream is read in the trainer's own process, whatever 'num_workers' is", stacklevel=2
            )
        self._model = model
        self._batch = batch
        self._seed = seed
        self._samples = 0 if self._is_stream else len(dataset)
        self._collate = collate_fn or default_collate
        self._non_finite = non_finite
        if gradient_type not in (torch.float32, torch.bfloat16):
            raise Error(f"'gradient_type' must be torch.float32 or torch.bfloat16, not {gradient_type!r}")
        self._gradient_type = gradient_type
        self._objects = name_objects(one for one in state if one is not model and one is not None)
        optimizers = [one for one in self._objects.values() if isinstance(one, Optimizer)]
        self._modules = {"": model} | {
            f"{name}.": one for name, one in self._objects.items() if isinstance(one, nn.Module)
        }

        stored = StoredRun(kept.folder)
        tables = tables_in(model)
        if not (start_from or stored.exists) and (
            used := [tables[one] for one in tables if one._was_trained]
        ):
            raise Error(
                f"the rows of '{used[0]}' belong to an earlier run, and this one would start without "
                "them; give it that run's folder of checkpoints as 'start_from'"
            )
        self.unmatched: list[str] = []
        """What `start_from` has left out or lacks, a sentence each."""
        source = ""
        first = FirstValues(model, optimizers, self._placing, seed)
        if start_from and not stored.exists:
            warm = first.start_from(node, start_from, with_optimizer_state=with_optimizer_state)
            source, self.unmatched = warm.place, warm.unmatched
        if not stored.exists:
            first.check_whole()
        self._rules = self._rules_for_shards(stored)
        is_sharded = self._rules is not None
        if stored.names and not stored.has_own_optimizer and not is_sharded:
            raise Error(
                f"the shards have run the optimizer in {kept.folder}, and this run steps its own; go on from "
                "there with 'start_from', 'with_optimizer_state' and another folder"
            )
        self._place = Place(kept.folder, stored)
        self._parameters = Parameters(
            self._modules,
            optimizers,
            stored,
            is_sharded=is_sharded,
            has_tables=bool(tables),
            meta_device=first.device,
        )
        device = self._parameters.device
        self._buffers = Buffers(list(self._modules.values()), self._parameters.fixed, device)
        self._renormed = RenormedRows(self._modules.values())
        pulls = self._placing.shard_weights
        self._guarded = {
            name: one
            for one, name in self._parameters.names.items()
            if name not in self._buffers.followed and not (pulls and one in self._parameters.sharded)
        }
        self._scalers = self._users_scalers(state)
        for scaler in self._scalers:
            # It starts at its first use, which a trainer with no slices never makes.
            scaler.scale(torch.zeros((), device=device))
        self._state = State(model, self._objects, self._parameters, stored, self._place.describe_peers)
        self._determinism = Determinism(deterministic)

        shards_take_all = pulls and with_optimizer_state
        self._training = Training(
            node,
            first.for_run(self._parameters.trained, is_sharded=is_sharded),
            samples=self._samples,
            batch=batch,
            epochs=epochs,
            steps=steps,
            slices=slices,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
            tables=[module._definition(name) for module, name in tables.items()],
            start_from=(source or start_from or "") if tables or shards_take_all else "",
            with_optimizer_state=with_optimizer_state,
            only_tables=not shards_take_all,
            non_finite=("skip" if tables else "ignore") if self._scalers else non_finite,
            shard_device=self._placing.shard_device or device.type,
            arrays_on=str(device) if device.type == "cuda" else "",
            alignment=_ALIGNMENT * 4 // min((one.itemsize for one in self._parameters.sharded), default=4),
            checkpoint_every=checkpoint_every,
            save_state=self._state.save,
            load_state=self._state.load,
            min_trainers=min_trainers,
            copies=copies,
            shard_weights=pulls,
            gradient_type=type_name(gradient_type),
            **self._optimizer_options(kept, stored),
        )
        first.close()
        trained = self._parameters.trained
        self._views = WeightViews(trained, self._training) if is_sharded and not pulls else None
        self._pulled = PulledWeights(trained, self._training, device) if pulls else None
        self._tables = Tables(tables, self._training) if tables else None
        progress = self._training.progress
        self._first_step = progress.steps
        self._length = progress.total_steps - progress.steps
        self._source: Feed | Streams | None = (
            Streams(dataset, self._collate, batch, progress.slices, seed)
            if self._is_stream
            else Feed(self._training, Batches(dataset, self._collate), num_workers)
        )
        self._step: Step | None = None
        self._has_started = False
        self._has_left = False
        for sentence in self.unmatched if self.trainer == 0 else ():
            warnings.warn(f"starting from {start_from}: {sentence}", stacklevel=2)
        self.unmatched += self._training.unmatched  # Of the tables. The director has warned of those.
        node._adopt(self)

    def _users_scalers(self, state: Sequence[object]) -> list[torch.amp.GradScaler]:
        return [one for one in state if isinstance(one, torch.amp.GradScaler) and one.is_enabled()]

    def _rules_for_shards(self, stored: StoredRun) -> Rules | None:
        """None if the loop steps its optimizer itself."""
        return None

    def _optimizer_options(self, kept: Checkpoints, stored: StoredRun) -> dict[str, Any]:
        return {"own_optimizer": True, "checkpoints": kept}

    def __len__(self) -> int:
        """The steps that were left at the start, for a progress bar."""
        return self._length

    def __iter__(self) -> Iterator[Step]:
        """Leaving the loop early ends the run for all."""
        with self._running(), register_optimizer_step_pre_hook(self._check_is_state):
            while step := self._next():
                yield step

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self._has_started:
            raise Error("a run goes through its steps only once", "invalid_state")
        self._has_started = True
        self._place.start()
        try:
            self._determinism.turn_on()
            _keep_freed_memory(keeps=True)
            yield
        except BaseException:
            self.close()
            raise
        finally:
            _keep_freed_memory(keeps=False)
            self._end_loop()

    def _next(self) -> Step | None:
        if self._step and not self._step._has_ended:
            raise Error(
                f"step {self._step.index}: the loop has not gone through all its batches", "invalid_state"
            )
        finish_kernels(self._parameters.device)  # Others are about to read or write the run's memory.
        is_first = self._step is None
        if self._tables:
            self._tables.forget_rows()
        if self._pulled:
            self._pulled.forget()
        native = self._training.next()
        self._place.opened = self._place.ended = self._training.progress.steps
        if is_first and self._first_step:
            self._place.check_peers(self._state.stored_peers, self._first_step)
        self._step = None if native is None else Step(self, native)
        if self._tables and native is None:
            self._tables.outlive_loop(self._training)
        elif self._tables and is_first:
            self._tables.note_training()
        return self._step

    def _check_is_state(self, optimizer: Optimizer, *_: object) -> None:
        """A newcomer or a checkpoint would lack its state, and nothing else would show that."""
        objects = self._objects.values()
        if optimizer not in self._state.optimizers:
            is_wrapped = any(getattr(one, "param_groups", None) is optimizer.param_groups for one in objects)
            if not is_wrapped and not set(self._parameters.trained.values()).isdisjoint(
                parameters_of(optimizer)
            ):
                raise Error(f"the {type(optimizer).__name__} is not in the run's 'state'; add it there")
        elif hasattr(optimizer.step, "_wrapped_by_lr_sched") and not any(
            getattr(getattr(one, "scheduler", one), "optimizer", None) is optimizer for one in objects
        ):
            raise Error("the optimizer's scheduler is not in the run's 'state'; add it there")

    def _pulling(self, *, is_audited: bool) -> contextlib.AbstractContextManager[None]:
        return self._pulled.computing(is_audited=is_audited) if self._pulled else contextlib.nullcontext()

    def _samples_in(self, step: int) -> int:
        if self._is_stream:
            return self._batch
        return min(self._batch, self._samples - step % self._training.progress.steps_per_epoch * self._batch)

    def _batch_of(self, step: _slices.Step, part: _slices.Slice, notes: Notes) -> Any:
        if (source := self._source) is None:
            raise Error("the run is over", "invalid_state")
        if not self._tables:
            return source.batch_of(step, part, notes)
        # A stream's position goes into its own slice's notes, so it is not read ahead.
        later = [] if self._is_stream else step.slices[part._position + 1 : part._position + 2]
        return self._tables.open_slice(
            part, next(iter(later), None), lambda one: source.batch_of(step, one, notes)
        )

    def evaluate(self, dataset: Any, metrics: Metrics, *, batch: int) -> list[float]:
        """The sums of `metrics` over a dataset's collated batches, in eval mode and without gradients.

        The trainers share the work, so all call it at the same point of the loop, or after it. If the loop
        was left early, each does all the work.
        """
        if is_stream(dataset):
            raise Error("an evaluation needs a dataset with indices and a length")
        if self._step and self._step._has_begun and not self._step._has_ended and not self._has_left:
            raise Error("evaluate before or after a step's batches, not among them", "invalid_state")
        batches = Batches(dataset, self._collate)
        device = self._parameters.device

        def measure(part: range) -> list[float]:
            seed = seed_for(self._seed, part.start)
            collated = batches[seed, list(part)]
            seed_generators(seed, device)
            if self._tables:
                self._tables.fetch_for(collated)
            # Whatever the forward pass writes would depend on this trainer's share.
            with self._renormed.taken_back({}):
                sums = as_sums(metrics(collated))
            self._buffers.undo(describe=False)
            return sums

        modes = {module: module.training for root in self._modules.values() for module in root.modules()}
        self._buffers.start_step()
        for root in self._modules.values():
            root.eval()
        try:
            with torch.no_grad(), generators_kept(device), self._pulling(is_audited=True):
                if not self._has_left:
                    return self._training.evaluate(len(dataset), measure, batch=batch)
                samples = range(len(dataset))
                sums = [measure(samples[first : first + batch]) for first in samples[::batch]]
                return [sum(column) for column in zip(*sums, strict=True)]
        finally:
            if self._tables:
                self._tables.forget_rows()
            for module, mode in modes.items():
                module.training = mode

    @property
    def progress(self) -> Progress:
        """It counts the steps before the one that the loop is in."""
        return self._training.progress

    @property
    def trainer(self) -> int:
        """This one's number, from 0. It changes when members come or go, so let number 0 log, not rank 0."""
        return self._training.trainer

    @property
    def trainers(self) -> int:
        return self._training.trainers

    @property
    def checkpoints(self) -> list[SavedCheckpoint]:
        """On the first trainer, the saves that have just ended."""
        return self._training.checkpoints

    def _end_loop(self) -> None:
        self._source = None  # Its workers end.
        self._determinism.restore()
        self._parameters.forget_gradients()
        if self._views:
            self._views.detach()

    def close(self) -> None:
        """Ends the run. The model keeps the weights that it has reached, but its tables and sharded weights
        end with the run."""
        self._has_left = True
        if self._tables:
            self._tables.detach()
        if self._pulled:
            self._pulled.close()
        self._place.end()
        self._training.close()
        self._end_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _keep_freed_memory(*, keeps: bool) -> None:
    if not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        _native.keep_freed_memory(keeps)


def _checked(checkpoints: Checkpoints | None, start_from: str | os.PathLike[str] | None) -> Checkpoints:
    if not isinstance(checkpoints, Checkpoints | None):
        raise Error(f"{checkpoints!r} is given where a troupe.Checkpoints belongs")
    if (
        start_from
        and checkpoints
        and checkpoints.folder
        and Path(start_from).resolve() == Path(checkpoints.folder).resolve()
    ):
        raise Error("'start_from' is this run's own folder for checkpoints; give the new run another")
    return checkpoints or Checkpoints("")
