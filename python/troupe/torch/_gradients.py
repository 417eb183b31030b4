"""From a slice's mean loss to the sum of its gradients, and from the step's sums to `grad`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arrays import Array
from .._error import Error
from .._slices import Slice, Step

# From this many elements on, a gradient moves as soon as it is ready. It is then still in the cache, and the
# next one gets its memory, where new memory would cost a fault for every page.
_LARGE = 1 << 16


def _nodes(loss: Tensor) -> Iterator[Any]:
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            yield node
            seen.add(node)
            nodes.extend(source for source, _ in node.next_functions)


def _has_inner_passes(loss: Tensor) -> bool:
    """Whether reentrant checkpointing runs backward passes of its own, so a gradient may come twice."""
    return any("Checkpoint" in node.name() for node in _nodes(loss))


def has_float16(loss: Tensor) -> bool:
    return any(given.dtype == torch.float16 for node in _nodes(loss) for given in node._input_metadata)


def _laid_out_like(parameter: Tensor, memory: Array) -> Tensor:
    """Fused optimizers need a gradient in its parameter's order, such as channels last."""
    values = torch.from_dlpack(memory)
    if parameter.is_contiguous():
        return values
    return values.view(-1).as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


class SliceGradients:
    """Takes one slice's gradients from PyTorch to the run, over any number of attempts at the slice.

    With `is_streamed` the run has no room for all of them, and each leaves as soon as it is ready.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], part: Slice, dtype: torch.dtype, *, is_streamed: bool
    ) -> None:
        self._parameters = parameters
        self._part = part
        self._dtype = dtype
        self._is_streamed = is_streamed
        self.final: set[str] = set()
        """Later attempts leave these alone."""

    def _target(self, name: str) -> Tensor:
        return _laid_out_like(self._parameters[name], self._part.gradient(name))

    def differentiate(self, mean: Tensor, factor: float, *, may_overflow: bool) -> bool:
        """Writes the gradients times `factor`. With `may_overflow` those that are finite become final, and it
        returns whether all are."""
        part, final = self._part, frozenset(self.final)
        part.skip_zeroing()
        leaves_early = self._is_streamed or (
            not may_overflow and part.leaves_early and not _has_inner_passes(mean)
        )
        unwritten = self._parameters.keys() - final

        def move(name: str, parameter: Tensor) -> None:
            gradient, parameter.grad = parameter.grad, None
            if gradient is None or name in final:
                return
            if gradient.is_sparse:
                gradient = gradient.coalesce().to_dense()
            if name not in unwritten and leaves_early:
                raise Error(
                    f"'{name}' has got a second gradient after the first had left for its shard; give "
                    "torch.utils.checkpoint use_reentrant=False"
                )
            if name not in unwritten:  # Reentrant checkpointing runs several passes.
                self._target(name).add_(gradient, alpha=factor)
                return
            unwritten.remove(name)
            values = None
            if self._is_streamed:
                values = gradient.float().mul_(factor).to(self._dtype).contiguous()
            else:
                torch.mul(gradient.float(), factor, out=self._target(name))
            if leaves_early and not (may_overflow and values is not None and not is_finite(values)):
                self.final.add(name)
                part.done(name, values)

        if factor > 0:  # A mean of nothing is NaN.
            if not mean.requires_grad:
                raise Error("the loss has no gradient; it is detached, or all its parameters are frozen")
            with contextlib.ExitStack() as hooks:
                for name, parameter in self._parameters.items():
                    if parameter.requires_grad and (leaves_early or parameter.numel() >= _LARGE):
                        hooks.enter_context(
                            parameter.register_post_accumulate_grad_hook(functools.partial(move, name))
                        )
                mean.backward()
        with torch.no_grad():
            for name, parameter in self._parameters.items():
                move(name, parameter)
        for name in unwritten:
            if not self._is_streamed:
                self._target(name).zero_()
            part.omit(name)
        return not may_overflow or self._keep_finite(self._parameters.keys() - unwritten)

    def _keep_finite(self, written: set[str]) -> bool:
        if not self._is_streamed:
            if is_finite(torch.from_dlpack(self._part.gradients())):
                return True
            self.final.update(name for name in written if is_finite(self._target(name)))
        return written <= self.final


def is_finite(values: Tensor) -> bool:
    """The sum is the fastest pass, and rarely overflows."""
    return bool(values.sum().isfinite() or values.isfinite().all())


def hand_over_sums(
    step: Step, parameters: Mapping[str, Tensor], omitted: list[int], sparse: set[Tensor]
) -> None:
    """Each `grad` becomes a view of the sums, or None if no slice has had one. Those that are to be `sparse`
    have the rows that are not zero."""
    without = set(omitted)
    for number, (name, parameter) in enumerate(parameters.items()):
        if number not in without:
            gradient = _laid_out_like(parameter, step.sum(name)).to(parameter.dtype)
            parameter.grad = gradient.to_sparse(1) if parameter in sparse else gradient
