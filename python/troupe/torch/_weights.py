"""A model's parameters in a run: those that are trained become views of its weights."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from .._error import Error
from .._options import Optimizer
from .._training import Training
from ._tensors import raw


def _mark(parameter: Tensor) -> tuple[int, int]:
    return parameter._version, parameter.data_ptr()


class Weights:
    def __init__(
        self, model: nn.Module, outside: Mapping[Tensor, str], given: Iterable[tuple[Tensor, Optimizer]]
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise Error("the model is a DistributedDataParallel; give the Trainer its `module`")
        self._model = model
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.trained: dict[str, Tensor] = {}
        self.rules: dict[str, Optimizer] = {}
        self._frozen: dict[str, Tensor] = {}  # In the optimizer.
        names |= outside
        for parameter, rule in given:
            name = names[parameter]
            (self.trained if parameter.requires_grad else self._frozen)[name] = parameter
            if parameter.requires_grad:
                self.rules[name] = rule
        self._fixed = {name: parameter for parameter, name in names.items() if name not in self.trained}
        if not self.trained.keys() & dict(model.named_parameters()).keys():
            raise Error("the optimizer has no parameter of this model that requires a gradient")
        self.device = next(iter(self.trained.values())).device
        self._check(names)
        self._marks: list[tuple[int, int]] = []

    def _check(self, names: dict[Tensor, str]) -> None:
        starts: dict[int, str] = {}
        for parameter, name in names.items():
            if nn.parameter.is_lazy(parameter):
                raise Error(f"the parameter '{name}' is lazy; call the model once before the run")
            if name in self.trained and (parameter.dtype, parameter.device) != (torch.float32, self.device):
                raise Error(
                    f"the parameter '{name}' is {parameter.dtype} on {parameter.device}, and Troupe trains "
                    "float32 on one device; use autocast for 16 bits"
                )
            twin = starts.setdefault(parameter.data_ptr(), name) if parameter.numel() else name
            if twin != name and self.trained.keys() & {twin, name}:
                raise Error(f"'{twin}' and '{name}' share memory; tie them by making them one Parameter")

    def digest(self) -> str:
        """Of the values that the shards do not hold, and that all trainers must therefore have alike."""
        digest = hashlib.sha256()
        for name, values in (*self._fixed.items(), *self._model.named_buffers()):
            digest.update(name.encode())
            digest.update(raw(values).cpu().numpy().data)
        return digest.hexdigest()[:16]

    def attach(self, run: Training) -> None:
        for name, parameter in self.trained.items():
            parameter.data = torch.from_dlpack(run._native.weight(name, True))
        self._marks = [_mark(parameter) for parameter in self.trained.values()]

    def detach(self) -> None:
        """Gives the parameters memory of their own again."""
        for parameter in self.trained.values() if self._marks else ():
            parameter.data = parameter.data.clone()
        self._marks = []

    def check_untouched(self) -> None:
        for (name, parameter), mark in zip(self.trained.items(), self._marks, strict=True):
            if _mark(parameter) != mark:
                raise Error(f"the parameter '{name}' was changed in place or moved, unknown to the shards")
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise Error(
                    f"the parameter '{name}' was frozen at the start, and cannot be trained in this run"
                )

    def state_dict(self) -> dict[str, dict[str, bool]]:
        """The switches that a loop may flip on its way."""
        return {
            "training": {name: module.training for name, module in self._model.named_modules()},
            "requires_grad": {name: parameter.requires_grad for name, parameter in self.trained.items()},
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, bool]]) -> None:
        for name, module in self._model.named_modules():
            module.training = state["training"].get(name, module.training)
        for name, parameter in self.trained.items():
            parameter.requires_grad = state["requires_grad"][name]

    def forget_gradients(self) -> None:
        for parameter in (*self.trained.values(), *self._fixed.values()):
            parameter.grad = None
