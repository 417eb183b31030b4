"""The loss scale of float16 in a loop that has no GradScaler.

Each slice has its own, which travels with it. A slice whose gradients overflow is computed again with a lower
one, so no step is skipped. Each parameter keeps its first gradient that is finite, since that may have left.
"""

import gc

import torch
from torch import Tensor

from ._gradients import has_float16
from ._notes import Notes

_FIRST = 2.0**16
_MOST = 2.0**40
_STEPS_TO_GROW = 2000


def is_scaled(loss: Tensor) -> bool:
    """Whether a GradScaler has made it."""
    factor = (
        getattr(loss.grad_fn, "_saved_other", None) if type(loss.grad_fn).__name__ == "MulBackward0" else None
    )
    if factor is None or factor.numel() != 1 or factor.item() < 256:
        return False
    scalers = (one for one in gc.get_objects() if issubclass(type(one), torch.amp.GradScaler))
    return any(one._scale is not None and one._scale.data_ptr() == factor.data_ptr() for one in scalers)


def scale_for(mean: Tensor, notes: Notes, *, may_look: bool) -> float | None:
    """Looking for float16 takes a walk through the graph."""
    if "scale" not in notes and may_look and has_float16(mean):
        notes["scale"] = (_FIRST, 0)
    return notes["scale"][0] if "scale" in notes else None


def update_scale(notes: Notes, *, is_finite: bool) -> None:
    scale, steps = notes["scale"]
    if not is_finite:
        notes["scale"] = (max(scale / 4, 1.0), 0)
    else:
        notes["scale"] = (min(scale * 2, _MOST), 0) if steps + 1 == _STEPS_TO_GROW else (scale, steps + 1)
