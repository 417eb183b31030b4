"""From a slice's mean loss to the sum of its gradients, in the slice's memory."""

import contextlib
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from .._error import Error
from .._slices import Slice

# From this many elements on, a gradient moves as soon as it is ready. It is then still in the cache, and the
# next one gets its memory, where new memory would cost a fault for every page.
_LARGE = 1 << 16


def _has_inner_passes(loss: Tensor) -> bool:
    """Whether reentrant checkpointing runs backward passes of its own, so a gradient may come twice."""
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            nodes.extend(source for source, _ in node.next_functions)
    return False


def differentiate(
    mean: Tensor, weight: float, parameters: Mapping[str, Tensor], part: Slice, sent: set[str]
) -> None:
    """`sent` has the gradients that have left for their shards, also in an earlier attempt at this slice."""
    part.skip_zeroing()
    targets = {name: torch.from_dlpack(part.gradient(name)) for name in parameters}
    final = frozenset(sent)
    unwritten = parameters.keys() - final
    leaves_early = part.leaves_early and not _has_inner_passes(mean)

    def move(name: str, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None or name in final:
            return
        if gradient.is_sparse:
            raise Error(f"the gradient of '{name}' is sparse; make it dense, or use a troupe.Table")
        if name in unwritten:
            unwritten.remove(name)
            torch.mul(gradient, weight, out=targets[name])
        elif name in sent:
            raise Error(f"'{name}' has got a second gradient after the first had left for its shard")
        else:  # Reentrant checkpointing runs several passes.
            targets[name].add_(gradient, alpha=weight)
        if leaves_early:
            sent.add(name)
            part.done(name)

    if weight > 0:  # A mean of nothing is NaN.
        if not mean.requires_grad:
            raise Error("the loss has no gradient; it is detached, or all its parameters are frozen")
        with contextlib.ExitStack() as hooks:
            for name, parameter in parameters.items():
                if parameter.requires_grad and (leaves_early or parameter.numel() >= _LARGE):
                    hooks.enter_context(
                        parameter.register_post_accumulate_grad_hook(functools.partial(move, name))
                    )
            mean.backward()
    for name, parameter in parameters.items():
        move(name, parameter)
    for name in unwritten:
        targets[name].zero_()
        part.omit(name)
