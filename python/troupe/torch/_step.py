"""One trainer's part in one step of a run."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch
from torch import Tensor

from .. import _slices
from .._error import Error
from . import _audit
from ._cards import finish_kernels
from ._embeddings import TableModule
from ._generators import generators_kept, seed_generators
from ._gradients import SliceGradients, hand_over_sums
from ._loss_scale import is_scaled, scale_for, update_scale
from ._notes import Notes, read_notes, write_notes

if TYPE_CHECKING:
    from ._run import Run


def split_shared(shared: bytes) -> tuple[bytes, bytes]:
    """What the first slice tells all trainers: the audit's checksums, and its changes to the buffers."""
    described, _, changes = shared.partition(b"\n")
    return described, changes


@dataclass
class _Attempt:
    """At one slice."""

    part: _slices.Slice
    notes: Notes
    gradients: SliceGradients
    outcome: tuple[float, float] | None = None  # The sum of the losses, and the weight.
    must_repeat: bool = False


class Step:
    """Iterating over it gives the batches of this trainer's slices, and of any that a loss has left.

    Give each batch's loss to `backward`. When they end, each parameter's `grad` is that of the whole batch's
    mean loss, with the same bits on every trainer. It is valid until the next step's batches start.
    """

    def __init__(self, run: "Run", native: _slices.Step) -> None:
        self._run = run
        self._native = native
        progress = run._training.progress
        self.index = native.index
        """From 0, over the whole run."""
        self.epoch = native.index // progress.steps_per_epoch
        self.ends_epoch = (native.index + 1) % progress.steps_per_epoch == 0
        self.is_replay = native.is_replay
        """The run has been here before: it has lost all copies of a table, and gone back to a checkpoint."""
        self.skipped = False
        """After the batches: whether `non_finite="skip"`, or such a loss, has left every `grad` as None."""
        self._samples = run._samples_in(native.index)
        self._slices = min(progress.slices, self._samples)
        self._is_audited = _audit.is_audited(native.index, progress.total_steps)
        self._attempt: _Attempt | None = None
        self._totals: tuple[float, float] | None = None
        self._is_repeat = False  # It has only slices that came after the step had ended here.
        self._has_begun = False
        self._has_ended = False

    @property
    def loss(self) -> float:
        """After the batches: the mean over all trainers' slices, or 0 if they had no weight."""
        if self._totals is None:
            raise Error("a step has a loss only when its batches have ended", "invalid_state")
        loss_sum, weight = self._totals
        return loss_sum / weight if weight else 0.0

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            raise Error("a step gives its batches only once", "invalid_state")
        self._has_begun = True
        run = self._run
        if run._views:
            run._views.take_back_moved()
        run._parameters.check_still_frozen()
        if self._is_repeat:
            run._buffers.undo(describe=False)
        else:
            run._buffers.start_step()
        audit = _audit.Audit(run._guarded, in_full=self._is_audited)
        described = (
            audit.describe(run._buffers.followed, run._modules)
            if self._is_audited and not run._rules
            else b""
        )
        with generators_kept(run._parameters.device), run._pulling(is_audited=self._is_audited):
            for part in self._native.slices:
                yield from self._compute(part, described)
        audit.check_untouched(module.weight for module in run._renormed.modules.values())
        first_described, changes = split_shared(self._native.shared)
        _audit.compare(described, first_described or described, self.index, run.trainer)
        run._buffers.adopt(changes)
        if not run._rules:
            self._take_sums()
        self._has_ended = True
        run._place.ended = self.index + 1

    def _compute(self, part: _slices.Slice, described: bytes) -> Iterator[Any]:
        run = self._run
        gradients = SliceGradients(
            run._parameters.trained, part, run._gradient_type, is_streamed=run._pulled is not None
        )
        attempt = _Attempt(part, read_notes(self._native, part.index), gradients, must_repeat=True)
        changes = b""
        while attempt.must_repeat:
            attempt.must_repeat, attempt.outcome = False, None
            batch = run._batch_of(self._native, part, attempt.notes)
            seed_generators(part.seed, run._parameters.device)
            run._parameters.forget_gradients()
            self._attempt = attempt
            with run._renormed.taken_back(attempt.notes):
                yield batch
            if attempt.outcome is None and not attempt.must_repeat:
                self._leave_out()
            self._attempt = None
            changes = run._buffers.undo(describe=part.index == 0)
        run._parameters.forget_gradients()
        if part.index == 0 and (described or changes):
            self._native.share(described + b"\n" + changes)
        write_notes(part, attempt.notes)
        if run._tables:
            run._tables.close_slice(part)
        finish_kernels(run._parameters.device)
        assert attempt.outcome is not None
        part.report(*attempt.outcome)

    def _leave_out(self) -> None:
        if any(parameter.grad is not None for parameter in self._run._parameters.trained.values()):
            raise Error("the loop has called loss.backward(); call step.backward(loss) in its place")
        self.backward(torch.zeros(()), weight=0)

    def backward(self, loss: Tensor, *, weight: SupportsFloat | None = None) -> None:
        """Takes the batch's mean loss, once. If that is a mean over something other than samples, such as
        tokens, `weight` is their number."""
        attempt = self._attempt
        if attempt is None or attempt.outcome is not None or attempt.must_repeat:
            raise Error("call step.backward once for each batch, with the sum of its losses", "invalid_state")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise Error("the loss must be a mean, as a tensor of one element")
        count = float(len(attempt.part.samples) if weight is None else weight)
        if self.index == self._run._first_step and not self._run._scalers and is_scaled(loss):
            raise Error("the GradScaler is not in the run's 'state'; add it there")
        # Only now, so that it takes the forward pass's writes too.
        if self._run._views and not attempt.gradients.final:
            self._run._views.send_changes(attempt.part, self._slices)
        users_scale = math.prod(scaler.get_scale() for scaler in self._run._scalers[:1])
        self._try(lambda: self._differentiate(attempt, loss, count, users_scale))
        attempt.outcome = (loss.item() / users_scale * count if count else 0.0, count)

    def load_rows(self, module: TableModule, ids: Tensor, values: Tensor) -> None:
        """With a batch. After this step's update the ids have these rows, with new optimizer state."""
        self._edit(module, ids, values)

    def remove_rows(self, module: TableModule, ids: Tensor) -> None:
        """With a batch. After this step's update the ids have no rows."""
        self._edit(module, ids, None)

    def _edit(self, module: TableModule, ids: Tensor, values: Tensor | None) -> None:
        if self._attempt is None or not self._run._tables:
            raise Error(
                "rows change only in the loop over a step's batches, in a run that has tables",
                "invalid_state",
            )
        self._run._tables.edit(module, ids, values)

    def _try(self, work: Callable[[], object]) -> None:
        """If an operation has no deterministic algorithm, the batch comes again."""
        if not self._run._determinism.attempt(work) and self._attempt:
            self._attempt.must_repeat = True

    def _differentiate(self, attempt: _Attempt, loss: Tensor, count: float, users_scale: float) -> None:
        run = self._run
        # The shards divide by the step's weight. For a loop's own optimizer, that is mostly its samples.
        factor = count if run._rules else count / self._samples
        scale = (
            None if run._scalers or not count else scale_for(loss, attempt.notes, may_look=self._is_audited)
        )
        tables = run._tables
        may_overflow = scale is not None and scale > 1 and bool(loss.isfinite())
        with (
            tables.collecting(count / users_scale / (scale or 1)) if tables else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            is_whole = attempt.gradients.differentiate(
                loss.float() * scale if scale else loss, factor / (scale or 1), may_overflow=may_overflow
            )
        if scale and loss.isfinite():
            attempt.must_repeat = may_overflow and not (is_whole and (not tables or tables.are_finite()))
            update_scale(attempt.notes, is_finite=not attempt.must_repeat)

    def _take_sums(self) -> None:
        run = self._run
        sums = self._native.sums
        self._totals = (sums.loss_sum, sums.weight)
        run._renormed.shrink(read_notes(self._native, index) for index in range(self._slices))
        if sums.weight not in (0, self._samples):
            torch.from_dlpack(sums.gradients).mul_(self._samples / sums.weight)
        hand_over_sums(self._native, run._parameters.trained, sums.omitted, run._parameters.takes_sparse)
        self.skipped = bool(run._tables) and run._training.interrupted
        if run._scalers and sums.has_non_finite_rows:  # A scaler sees only these, and must back off.
            for parameter in run._parameters.trained.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(math.nan)
        if fault := None if run._scalers else self._find_fault(sums):
            if run._non_finite != "skip":
                advice = (
                    "try a lower learning rate, and look for infinities, NaNs or unscaled values in the data"
                )
                raise Error(f"step {self.index}: {fault} is not finite; {advice}", "not_finite")
            self.skipped = True
            run._parameters.forget_gradients()

    def _find_fault(self, sums: _slices.Sums) -> str | None:
        if not math.isfinite(sums.loss_sum):
            return "the loss"
        if sums.non_finite is None:
            return "the gradient of a table" if sums.has_non_finite_rows else None
        return f"the gradient of '{list(self._run._parameters.trained)[sums.non_finite]}'"
