"""The state of a run: what a checkpoint holds, and what a newcomer gets from a survivor."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._arrays import Array
from .._error import Error
from ._generators import Generators
from ._module_state import ModuleState
from ._optimizer_state import OptimizerState
from ._packing import is_plain, pack, read_plain, unpack
from ._parameters import Parameters
from ._peers import Peers
from ._stored_run import StoredRun, plain_name


def name_objects(objects: Iterable[object]) -> dict[str, Any]:
    """By their kind, and their number among those of that kind."""
    named: dict[str, Any] = {}
    counts: collections.Counter[str] = collections.Counter()
    for one in objects:
        kind = type(one).__name__
        if isinstance(one, Optimizer | nn.Module):
            kind = "optimizer" if isinstance(one, Optimizer) else "module"
        elif isinstance(one, torch.optim.lr_scheduler.LRScheduler):
            kind = "scheduler"
        elif not isinstance(one, dict | list | Tensor | torch.Generator) and not (
            hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
        ):
            raise Error(
                f"'state' has a {kind}, which lacks state_dict and load_state_dict; keep it in a dict"
            )
        named[f"{kind} {counts[kind]}"] = one
        counts[kind] += 1
    return named


class _InPlace:
    """Gives those two methods to a dict, a list, a tensor or a generator. What lies in it keeps its identity
    and its class where it can, since the loop may refer to it."""

    def __init__(self, value: Any, parameters: Mapping[Tensor, str]) -> None:
        self._value = value
        self._parameters = parameters

    def state_dict(self) -> Any:
        return self._value.get_state() if isinstance(self._value, torch.Generator) else self._value

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._value, torch.Generator):
            self._value.set_state(state)
        elif self._load(self._value, state, {one.data_ptr() for one in self._parameters}) is not self._value:
            raise Error(f"a {type(self._value).__name__} in 'state' does not fit the stored one")

    def _load(self, present: Any, stored: Any, taken: set[int]) -> Any:
        """`taken` has the addresses of tensors that must not be written, or not again."""
        if isinstance(present, Tensor) and isinstance(stored, Tensor):
            if present in self._parameters:  # They are restored with the run's.
                return present
            if (present.shape, present.dtype) == (
                stored.shape,
                stored.dtype,
            ) and present.data_ptr() not in taken:
                taken.add(present.data_ptr() or -1)
                present.detach().copy_(stored)
                return present
        elif isinstance(present, dict) and isinstance(stored, dict):
            loaded = {key: self._load(present.get(key), value, taken) for key, value in stored.items()}
            present.clear()
            for key, value in loaded.items():
                present[key] = value
            return present
        elif isinstance(present, list) and isinstance(stored, list):
            pairs = zip(itertools.chain(present, itertools.repeat(None)), stored, strict=False)
            present[:] = [self._load(one, other, taken) for one, other in pairs]
            return present
        return stored


class State:
    def __init__(
        self,
        model: nn.Module,
        objects: Mapping[str, Any],
        parameters: Parameters,
        stored: StoredRun,
        describe_peers: Callable[[], Peers],
    ) -> None:
        self._device = parameters.device
        self._objects = objects
        self._stored = stored
        sharded = parameters.sharded
        self._model = ModuleState(model, sharded)
        self.optimizers = {
            one: OptimizerState(one, parameters.names, is_sharded=bool(sharded) and name == "optimizer 0")
            for name, one in objects.items()
            if isinstance(one, Optimizer)
        }
        # A scheduler comes after its optimizer.
        self._parts: dict[str, Any] = {"parameters": parameters, "model": self._model}
        for name, one in sorted(objects.items(), key=lambda entry: not isinstance(entry[1], Optimizer)):
            if isinstance(one, Optimizer):
                self._parts[name] = self.optimizers[one]
            elif isinstance(one, nn.Module):
                self._parts[name] = ModuleState(one, sharded)
            else:
                self._parts[name] = one if hasattr(one, "state_dict") else _InPlace(one, parameters.names)
        self._parts["generators"] = Generators(self._device)
        self.own: dict[str, Any] = {}
        """The run's, apart from the user's objects."""
        self.loads = 0
        self._describe_peers = describe_peers
        self.stored_peers: Peers = {}
        self._gather()

    def _gather(self) -> dict[str, Any]:
        tree = {name: part.state_dict() for name, part in self._parts.items()}
        if not is_plain(tree):
            name = next(name for name, state in tree.items() if not is_plain(state))
            raise Error(f"the state of the {name.removesuffix(' 0')} holds more than plain data and tensors")
        return tree

    def save(self) -> list[Array]:
        return pack(
            {"parts": self._gather(), "own": self.own, "peers": self._describe_peers()},
            self._model.exported(),
        )

    def load(self, data: bytes) -> None:
        if data.startswith(b"PK\3\4"):
            parts, own = _from_release_0_1(read_plain(data), self._stored), {}
            parts["generators"] = self._parts["generators"].state_dict()
        else:
            tree = unpack(data, self._device)
            parts, own, self.stored_peers = tree["parts"], tree["own"], tree["peers"]
        if odd := parts.keys() ^ self._parts.keys():
            raise Error(
                f"only one of the checkpoint and this run has a {min(odd).removesuffix(' 0')} in its state"
            )
        for name, part in self._parts.items():
            optimizer = getattr(self._objects.get(name), "optimizer", None)
            state = parts[name]
            if name.startswith("scheduler") and optimizer is not None and optimizer in self.optimizers:
                state = self.optimizers[optimizer].with_new_rates(state, part.state_dict())
            part.load_state_dict(state)
        self.own = own
        self.loads += 1


def _from_release_0_1(old: Mapping[str, Any], stored: StoredRun) -> dict[str, Any]:
    """Its Trainer kept only the settings, the switches and the buffers that had changed."""
    groups, scheduler, switches = old["rules"]["groups"], old["rules"]["scheduler"], old["switches"]
    first_rates = [
        float(group.get("initial_lr", stored.rates.get(f"group {number}", group["lr"])))
        for number, group in enumerate(groups)
    ]
    parts = {
        "parameters": {
            "order": old.get("outside", {}),
            "outside": {},
            "requires_grad": {plain_name(name): is_on for name, is_on in switches["requires_grad"].items()},
        },
        "model": {
            "entries": None,
            "numbers": {},
            "buffers": {
                plain_name(name).rpartition(".")[::2]: (one, True) for name, one in old["buffers"].items()
            },
            "training": {
                plain_name(f"{name}.").removesuffix("."): is_on
                for name, is_on in switches["training"].items()
            },
        },
        "optimizer 0": {"groups": groups, "first rates": first_rates},
    }
    return parts if scheduler is None else {**parts, "scheduler 0": scheduler}
