"""First values for a model that was built on the meta device, one tensor at a time.

To make a tensor, the initialiser runs on the modules that hold it, children first, while every other tensor
is on the meta device and draws no random numbers. So each has a seed of its own, and any can be made at any
time.
"""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._error import Error
from ._generators import generators_kept, seed_for, seed_generators
from ._stored_run import plain_name
from ._tensors import replace_tensor

Initialiser = Callable[[nn.Module], object]

_HOST = torch.device("cpu")


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()


def _lineage(module: nn.Module, holders: Container[nn.Module]) -> list[nn.Module]:
    """Those that are or contain one of the holders, in the order of `Module.apply`."""
    below = [one for child in module.children() for one in _lineage(child, holders)]
    return [*below, module] if below or module in holders else []


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _slots(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    for module in model.modules():
        yield module, module._parameters
        yield module, module._buffers


class MetaModel:
    def __init__(
        self, model: nn.Module, initialise: Initialiser | None, seed: int, device: torch.device
    ) -> None:
        self._model = model
        self._initialise = initialise or _reset
        self._seed = seed
        self.device = device
        tensors = {one: plain_name(name) for name, one in (*model.named_parameters(), *model.named_buffers())}
        self._names = {one: name for one, name in tensors.items() if one.is_meta}
        self._blanks = {one: _like(one, torch.empty_like(one, device="meta")) for one in tensors}
        self._unset: dict[Tensor, str] = {}

    @contextlib.contextmanager
    def _alone(self, tensor: Tensor, values: Tensor) -> Iterator[list[tuple[nn.Module, dict[str, Any], str]]]:
        """Gives the places where the model has that tensor."""
        before = [(module, slots, dict(slots)) for module, slots in _slots(self._model)]
        try:
            for _, slots, own in before:
                slots.update(
                    (key, values if one is tensor else self._blanks.get(one)) for key, one in own.items()
                )
            yield [(module, slots, key) for module, slots, own in before for key in own if own[key] is tensor]
        finally:
            for _, slots, own in before:
                slots.clear()
                slots.update(own)

    def _initialised(self, tensor: Tensor, filling: float) -> Tensor:
        values = _like(tensor, torch.full(tensor.shape, filling, dtype=tensor.dtype, device=_HOST))
        with self._alone(tensor, values) as places, generators_kept(_HOST), torch.no_grad():
            seed_generators(seed_for(self._seed, self._names[tensor]))
            for module in _lineage(self._model, {holder for holder, _, _ in places}):
                self._initialise(module)
            _, slots, key = places[0]
            made: Tensor = slots[key].detach()
            return made.to(_HOST, tensor.dtype) if not made.is_meta else values.detach()

    def _try_to_make(self, tensor: Tensor) -> Tensor | None:
        if tensor.is_floating_point():
            made = self._initialised(tensor, torch.nan)
            return None if made.isnan().any() else made
        made = self._initialised(tensor, 0)
        return made if made.equal(self._initialised(tensor, 1)) else None

    def make(self, tensor: Tensor) -> Tensor:
        if (made := self._try_to_make(tensor)) is None:
            raise _unset(self._names[tensor])
        return made

    def fill(self, left_out: Container[Tensor]) -> None:
        """Gives memory and values to all the others."""
        made = {one: self._try_to_make(one) for one in self._names if one not in left_out}
        for tensor, given in made.items():
            values = torch.zeros_like(tensor, device=_HOST) if given is None else given
            present = tensor if isinstance(tensor, nn.Parameter) else values.to(self.device)
            if present is tensor:
                replace_tensor(tensor, values.to(self.device))
            for _, slots in _slots(self._model) if present is not tensor else ():
                slots.update({key: present for key, one in slots.items() if one is tensor})
            self._blanks[present] = self._blanks[tensor]
            if given is None:
                self._unset[present] = self._names[tensor]

    def check_filled(self, loaded: Container[Tensor]) -> None:
        for tensor, name in self._unset.items():
            if tensor not in loaded:
                raise _unset(name)


def _unset(name: str) -> Error:
    return Error(
        f"'{name}' is on the meta device, and nothing gives it values; set them in its module's "
        "reset_parameters, or give the Trainer 'initialise' or 'start_from'"
    )
