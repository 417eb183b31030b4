"""The parameters of a run's modules and optimizers: their names, and which of them are trained."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from .._error import Error
from ._outside import OutsideParameters
from ._pulled import PulledParameter
from ._stored_run import COMPILED, StoredRun, plain_name
from ._tensors import TRAINABLE, host_bytes, parameters_of

_DIGEST = "first frozen parameters and buffers (seed the model)"
_DIGEST_OF_0_1 = "frozen parameters and buffers (seed the model)"  # Its checkpoints lack their values.


class Parameters:
    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        stored: StoredRun,
        *,
        is_sharded: bool,
        has_tables: bool,
        meta_device: torch.device,
    ) -> None:
        """`modules` are by the prefix of their names, which is empty for the model. What is still on the
        meta device is meant for `meta_device`."""
        self._model = modules[""]
        if isinstance(self._model, nn.parallel.DistributedDataParallel):
            raise Error("the model is a DistributedDataParallel; give the run its `module`")
        self.names: dict[Tensor, str] = {}
        for prefix, module in modules.items():
            for name, parameter in module.named_parameters():
                self.names.setdefault(parameter, prefix + plain_name(name))
        if pulled := next(
            (name for one, name in self.names.items() if isinstance(one, PulledParameter)), None
        ):
            raise Error(f"'{pulled}' is sharded by another trainer; call its gather_weights() first")
        self._outside = OutsideParameters(self.names, optimizers, set(stored.names))
        self.names |= self._outside.names

        own = dict.fromkeys(self._model.parameters())
        optimized = dict.fromkeys(parameter for one in optimizers for parameter in parameters_of(one))
        self.trained: dict[str, Tensor] = {
            stored.names.get(self.names[parameter], self.names[parameter]): parameter
            for parameter in (optimized if is_sharded else own | optimized)
            if parameter.requires_grad
        }
        """By the names that the shards know."""
        if not has_tables and not any(
            one.requires_grad and (one in optimized or not optimizers) for one in own
        ):
            raise Error("the optimizer has no parameter of this model that requires a gradient")
        trained = set(self.trained.values())
        self.sharded = {parameter: name for name, parameter in self.trained.items() if is_sharded}
        """Those whose values the shards keep."""
        self.fixed = {name: parameter for parameter, name in self.names.items() if parameter not in trained}
        self._frozen = [one for one in (optimized if is_sharded else own | optimized) if one not in trained]
        devices = {one: meta_device if one.is_meta else one.device for one in self.trained.values()}
        self.device = next(iter(devices.values()), torch.device("cpu"))
        self.takes_sparse = {
            parameter for one in optimizers if isinstance(one, SparseAdam) for parameter in parameters_of(one)
        }
        """Those whose optimizer refuses a dense gradient."""
        for one, name in self.names.items():
            self._check(name, one, devices.get(one))

    def _check(self, name: str, parameter: Tensor, trained_on: torch.device | None) -> None:
        if nn.parameter.is_lazy(parameter):
            raise Error(f"the parameter '{name}' is lazy; call the model once before the run")
        if trained_on and (parameter.dtype not in TRAINABLE or trained_on != self.device):
            raise Error(
                f"the parameter '{name}' is {parameter.dtype} on {trained_on}, and Troupe trains "
                "float32, float16 and bfloat16 on one device"
            )

    def check_still_frozen(self) -> None:
        for parameter in self._frozen:
            if parameter.requires_grad:
                raise Error(
                    f"the parameter '{self.names[parameter]}' was frozen at the start, so the run has no "
                    "room for its gradient; freeze it only once the run is made"
                )

    def forget_gradients(self) -> None:
        for parameter in self.names:
            parameter.grad = None

    def digest_setting(self, stored: StoredRun) -> dict[str, str]:
        """Of the values that the shards do not hold, and that all trainers must therefore start with."""
        if _DIGEST in stored.settings:  # The checkpoint has them.
            return {_DIGEST: stored.settings[_DIGEST]}
        is_old = _DIGEST_OF_0_1 in stored.settings
        was_compiled = any(name != plain for plain, name in stored.names.items())
        inside = {plain_name(name): name for name, _ in self._model.named_parameters()}
        digest = hashlib.sha256()
        for name, values in (
            *((inside.get(name, name), values) for name, values in self.fixed.items()),
            *self._model.named_buffers(),
        ):
            if not was_compiled:
                digest.update(plain_name(name).encode())
            elif COMPILED in name or values in self._outside.names or COMPILED in "".join(inside.values()):
                digest.update(name.encode())
            else:
                digest.update((COMPILED + name).encode())
            digest.update(host_bytes(values).data)
        return {_DIGEST_OF_0_1 if is_old else _DIGEST: digest.hexdigest()[:16]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "order": self._outside.state_dict(),
            "outside": {
                name: parameter
                for parameter, name in self._outside.names.items()
                if parameter not in self.sharded
            },
            "requires_grad": {name: parameter.requires_grad for parameter, name in self.names.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._outside.load_state_dict(state["order"])
        for parameter, name in self.names.items():
            parameter.requires_grad = state["requires_grad"].get(name, parameter.requires_grad)
            if name in state["outside"]:
                parameter.detach().copy_(state["outside"][name])
