"""All that a module holds, for a checkpoint or a newcomer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._error import Error
from ._packing import is_storable
from ._pulled import PulledParameter
from ._stored_run import plain_name


def set_buffer(owner: nn.Module, key: str, values: Tensor | None) -> None:
    """In place if they fit, since compiled code and other modules may refer to the buffer."""
    present = owner._buffers.get(key)
    if present is None or values is None:
        owner._buffers[key] = None if values is None else values.clone()
    elif (present.shape, present.dtype) == (values.shape, values.dtype):
        present.detach().copy_(values)
    else:
        owner._buffers[key] = values.to(present.device, copy=True)


def numbers_of(module: nn.Module) -> dict[str, int | float]:
    """Its plain attributes that are numbers. One may say how long a buffer has grown."""
    return {key: value for key, value in vars(module).items() if type(value) in (int, float)}


def _shapes_of(module: nn.Module) -> dict[str, object]:
    return {key: values.shape for key, values in module._buffers.items() if values is not None}


class ModuleState:
    def __init__(self, module: nn.Module, sharded: Mapping[Tensor, str]) -> None:
        """`sharded` has the parameters whose values the shards keep, with their names there."""
        self._module = module
        self._sharded = sharded
        self._first = {one: (_shapes_of(one), numbers_of(one)) for one in module.modules()}

    def _modules(self) -> dict[str, nn.Module]:
        """A compiled module and what it wraps have one name, which means the latter."""
        return {plain_name(f"{name}.").removesuffix("."): one for name, one in self._module.named_modules()}

    def _is_sharded(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._sharded

    def exported(self) -> dict[str, Tensor | str]:
        return {
            plain_name(key): self._sharded.get(value, value)
            for key, value in self._module.state_dict(keep_vars=True).items()
            if is_storable(value) or self._is_sharded(value)
        }

    def state_dict(self) -> dict[str, Any]:
        entries = self._module.state_dict(keep_vars=True)
        modules = self._modules()
        return {
            "entries": {plain_name(key): one for key, one in entries.items() if not self._is_sharded(one)},
            "buffers": {
                (name, key): (values, key not in module._non_persistent_buffers_set)
                for name, module in modules.items()
                for key, values in module._buffers.items()
            },
            "numbers": {
                name: dict(sorted(numbers_of(module).items() - self._first[module][1].items()))
                for name, module in modules.items()
                if module in self._first and _shapes_of(module) != self._first[module][0]
            },
            "training": {name: module.training for name, module in modules.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        modules = self._modules()
        for name, module in modules.items():
            module.training = state["training"].get(name, module.training)
            vars(module).update(state["numbers"].get(name, {}))
        for (name, key), (values, is_persistent) in state["buffers"].items():
            if name in modules:
                if key not in modules[name]._buffers:  # It has come during the run.
                    modules[name].register_buffer(key, None, persistent=is_persistent)
                set_buffer(modules[name], key, values)
        if state["entries"] is not None:
            self._load_entries(state["entries"])

    def _load_entries(self, stored: Mapping[str, Any]) -> None:
        entries = self._module.state_dict(keep_vars=True)  # It has the modules' versions too.
        keys = {plain_name(key): key for key, value in entries.items() if not self._is_sharded(value)}
        if odd := keys.keys() ^ stored.keys():
            raise Error(f"only one of the stored state and this run has '{min(odd)}'")
        entries.update((keys[name], value) for name, value in stored.items())
        pulled = [key for key, value in entries.items() if isinstance(value, PulledParameter)]
        for key in pulled:
            del entries[key]
        try:
            self._module.load_state_dict(entries, strict=not pulled)
        except RuntimeError as cause:
            raise Error(f"the stored state does not fit: {cause}") from cause
