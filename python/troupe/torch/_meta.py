"""First values for a model that was built on the meta device, one tensor at a time.

To make a tensor, `reset_parameters` and then the initialiser run on the modules that hold it, children first.
Meanwhile every other tensor is on the meta device, and draws no random numbers. So each has a seed of its
own, and any can be made at any time.
"""

import contextlib
import itertools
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


def _lineage(module: nn.Module, holder: nn.Module) -> list[nn.Module]:
    """Those that are or contain the holder, in the order of `Module.apply`."""
    below = [one for child in module.children() for one in _lineage(child, holder)]
    return [*below, module] if below or module is holder else []


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _check_attributes(model: nn.Module) -> None:
    """PyTorch computes with some of those, and gives whatever was in memory."""
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            # The older forms of the spectral and the weight norm compute theirs in each pass.
            is_derived = f"{key}_orig" in module._parameters or f"{key}_v" in module._parameters
            for one in value if isinstance(value, list | tuple) else [value]:
                if type(one) is Tensor and one.is_meta and not is_derived:
                    name = plain_name(f"{prefix}.{key}").removeprefix(".")
                    raise Error(f"'{name}' is on the meta device, and is no parameter or buffer; register it")


def _slots(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    for module in model.modules():
        yield module, module._parameters
        yield module, module._buffers


class MetaModel:
    def __init__(
        self, model: nn.Module, initialise: Initialiser | None, seed: int, device: torch.device
    ) -> None:
        self._model = model
        self._initialisers = [_reset, *filter(None, [initialise])]
        self._seed = seed
        self.device = device
        tensors = {one: plain_name(name) for name, one in (*model.named_parameters(), *model.named_buffers())}
        self._names = {one: name for one, name in tensors.items() if one.is_meta}
        self._blanks = {one: _like(one, torch.empty_like(one, device="meta")) for one in tensors}
        self._unset: dict[Tensor, Error] = {}
        _check_attributes(model)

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
        values = _like(tensor, torch.full_like(tensor, filling, device=_HOST))
        with self._alone(tensor, values) as places, generators_kept(_HOST), torch.no_grad():
            seed_generators(seed_for(self._seed, self._names[tensor]))
            holder, slots, key = places[0]  # Of a tied tensor, the others have mostly been given the first's.
            for initialise, module in itertools.product(self._initialisers, _lineage(self._model, holder)):
                initialise(module)
            made: Tensor = slots[key].detach()
            return made.to(_HOST, tensor.dtype) if not made.is_meta else values.detach()

    def make(self, tensor: Tensor) -> Tensor:
        try:
            made = self._initialised(tensor, torch.nan if tensor.is_floating_point() else 0)
            if (
                not made.isnan().any()
                if tensor.is_floating_point()
                else made.equal(self._initialised(tensor, 1))
            ):
                return made
            cause = "nothing gives it values"
        except RuntimeError as failure:
            cause = f"it cannot be made by itself ({failure})"
        raise Error(
            f"'{self._names[tensor]}' is on the meta device, and {cause}; they must come from its module's "
            "reset_parameters, from 'initialise', or from a tensor of that name in 'start_from'"
        )

    def _make_or_note(self, tensor: Tensor) -> Tensor:
        try:
            return self.make(tensor)
        except Error as failure:
            self._unset[tensor] = failure
            return torch.zeros_like(tensor, device=_HOST)

    def fill(self, left_out: Container[Tensor]) -> None:
        """Gives memory to all the others, and values to those that can be made."""
        made = {one: self._make_or_note(one).to(self.device) for one in self._names if one not in left_out}
        for tensor, values in made.items():
            if isinstance(tensor, nn.Parameter):
                replace_tensor(tensor, values)
                continue
            self._blanks[values] = self._blanks[tensor]
            if tensor in self._unset:
                self._unset[values] = self._unset.pop(tensor)
        for module in self._model.modules():
            module._buffers.update({key: made[one] for key, one in module._buffers.items() if one in made})

    def check_filled(self, loaded: Container[Tensor]) -> None:
        for tensor, failure in self._unset.items():
            if tensor not in loaded:
                raise failure
