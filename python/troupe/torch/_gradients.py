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


def differentiate(
    mean: Tensor, factor: float, parameters: Mapping[str, Tensor], part: Slice, sent: set[str] | None
) -> None:
    """Writes the gradients times `factor`. `sent` has those that have left for their shards, also in an
    earlier attempt at this slice. If it is None, none leaves before the slice is reported."""
    part.skip_zeroing()
    targets = {name: _laid_out_like(parameter, part.gradient(name)) for name, parameter in parameters.items()}
    leaves_early = sent is not None and part.leaves_early and not _has_inner_passes(mean)
    gone = set() if sent is None else sent
    final = frozenset(gone)
    unwritten = parameters.keys() - final

    def move(name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None or name in final:
            return
        if gradient.is_sparse:
            gradient = gradient.coalesce().to_dense()
        if name in unwritten:
            unwritten.remove(name)
            torch.mul(gradient.float(), factor, out=targets[name])
        elif name in gone:
            raise Error(f"'{name}' has got a second gradient after the first had left for its shard")
        else:  # Reentrant checkpointing runs several passes.
            targets[name].add_(gradient, alpha=factor)
        if leaves_early:
            gone.add(name)
            part.done(name)

    if factor > 0:  # A mean of nothing is NaN.
        if not mean.requires_grad:
            raise Error("the loss has no gradient; it is detached, or all its parameters are frozen")
        with contextlib.ExitStack() as hooks:
            for name, parameter in parameters.items():
                if parameter.requires_grad and (leaves_early or parameter.numel() >= _LARGE):
                    hooks.enter_context(
                        parameter.register_post_accumulate_grad_hook(functools.partial(move, name))
                    )
            mean.backward()
    with torch.no_grad():
        for name, parameter in parameters.items():
            move(name, parameter)
    for name in unwritten:
        targets[name].zero_()
        part.omit(name)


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
