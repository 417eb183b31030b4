"""Parameters whose optimizer runs on the shards. They become views of the run's weights."""

import bisect
import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._error import Error
from .._slices import Slice
from .._training import Training
from ._tensors import TRAINABLE, checksum, raw


def can_be_views(parameters: Iterable[Tensor]) -> bool:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    starts = [parameter.data_ptr() for parameter in trained if parameter.numel() and not parameter.is_meta]
    return len(set(starts)) == len(starts) and all(parameter.dtype in TRAINABLE for parameter in trained)


def _fingerprints(tensors: list[Tensor]) -> list[int] | Tensor:
    """On a card a copy is cheaper than a checksum."""
    if tensors and tensors[0].is_cuda:
        return torch.cat([raw(tensor).view(torch.int16) for tensor in tensors])
    return [checksum(tensor) for tensor in tensors]


def _find_changed(tensors: list[Tensor], before: list[int] | Tensor) -> list[bool]:
    now = _fingerprints(tensors)
    if not isinstance(now, Tensor):
        return [one != other for one, other in zip(now, before, strict=True)]
    differs = torch.as_tensor(now != before)
    if not differs.any():
        return [False] * len(tensors)
    return [bool(part.any()) for part in differs.split([tensor.nbytes // 2 for tensor in tensors])]


class WeightViews:
    """The loop may write to them in ways that PyTorch does not record, as through `data`. All trainers do
    that alike, so each slice looks for changes in its own share, and takes them to the shards."""

    def __init__(self, trained: Mapping[str, Tensor], run: Training) -> None:
        self._trained = trained
        self._views = {name: torch.from_dlpack(run._native.weight(name, True)) for name in trained}
        for name, parameter in trained.items():
            parameter.data = self._views[name]
        self._shares: dict[int, list[list[str]]] = {}  # By the number of slices in a step.
        self._before: dict[int, list[int] | Tensor] = {}

    def _share(self, index: int, slices: int) -> list[str]:
        if slices not in self._shares:
            ends = list(itertools.accumulate(view.numel() for view in self._views.values()))
            cuts = [bisect.bisect_right(ends, ends[-1] * part / slices) for part in range(1, slices)]
            names = list(self._views)
            self._shares[slices] = [
                names[first:end] for first, end in itertools.pairwise([0, *cuts, len(names)])
            ]
        return self._shares[slices][index]

    def note_values(self, parts: Iterable[Slice], slices: int) -> None:
        """When the shards have written them. To send 16-bit weights that have not changed would round their
        masters, so there each trainer looks at every share."""
        has_masters = any(view.itemsize == 2 for view in self._views.values())
        self._before = {
            index: _fingerprints([self._views[name] for name in self._share(index, slices)])
            for index in (range(slices) if has_masters else [part.index for part in parts])
        }

    def take_back_moved(self) -> None:
        """Those that the loop has given other memory."""
        for (name, parameter), view in zip(self._trained.items(), self._views.values(), strict=True):
            if parameter.data_ptr() != view.data_ptr():
                if (parameter.shape, parameter.dtype, parameter.device) != (
                    view.shape,
                    view.dtype,
                    view.device,
                ):
                    raise Error(
                        f"the parameter '{name}' has changed its shape, type or device during the run"
                    )
                parameter.data = view.copy_(parameter.detach())

    def send_changes(self, part: Slice, slices: int) -> None:
        """The share of a lost trainer's slice goes whole, since nobody here has looked at it."""
        names = self._share(part.index, slices)
        views = [self._views[name] for name in names]
        before = self._before.get(part.index)
        changed = [True] * len(names) if before is None else _find_changed(views, before)
        for name, view in itertools.compress(zip(names, views, strict=True), changed):
            part.overwrite(name, view)

    def detach(self) -> None:
        """Gives the parameters memory of their own again."""
        for parameter in self._trained.values() if self._views else ():
            parameter.data = parameter.data.clone()
        self._views = {}
