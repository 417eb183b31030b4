"""What a forward pass may change: every slice starts from the step's values, and those of the first count."""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._error import Error
from ._module_state import numbers_of, set_buffer
from ._packing import is_storable, pack, read_tensors, unpack, write_tensors
from ._tensors import raw

# Frozen parameters follow the rule if they are no larger in all. A copy of more would cost too much.
FOLLOWED_BYTES = 32 << 20


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(raw(one), raw(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return type(one) is type(other) and bool(torch.as_tensor(one == other).all())


class Buffers:
    """With them go modules' extra state, and small frozen parameters. Each has a key such as
    "3 running_mean": its module's number and its name there, or the kind and the name of another thing."""

    def __init__(self, roots: Iterable[nn.Module], fixed: Mapping[str, Tensor], device: torch.device) -> None:
        self._device = device
        self._modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._with_extra = [
            number
            for number, module in enumerate(self._modules)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]
        is_small = sum(parameter.nbytes for parameter in fixed.values()) <= FOLLOWED_BYTES
        self.followed = fixed if is_small else {}
        self._kept: dict[str, Any] = {}
        self._numbers: list[dict[str, int | float]] = []  # These two by module, at the start of the step.
        self._slots: list[set[str]] = []
        for root in roots:
            for name, buffer in root.named_buffers():
                if not is_storable(buffer):
                    raise Error(
                        f"the buffer '{name}' is {buffer.layout} of {buffer.dtype}, which Troupe cannot keep"
                    )

    def _current(self) -> dict[str, Any]:
        current: dict[str, Any] = {
            f"{number} {key}": buffer
            for number, module in enumerate(self._modules)
            for key, buffer in module._buffers.items()
            if buffer is not None
        }
        current.update((f"frozen {name}", parameter) for name, parameter in self.followed.items())
        current.update(
            (f"extra {number}", self._modules[number].get_extra_state()) for number in self._with_extra
        )
        return current

    def _changes(self) -> dict[str, Any]:
        """None for one that has gone."""
        current = self._current()
        return dict.fromkeys(self._kept.keys() - current.keys()) | {
            key: now
            for key, now in current.items()
            if key not in self._kept or not _same(now, self._kept[key])
        }

    def _set(self, key: str, value: Any) -> None:
        kind, _, name = key.partition(" ")
        if kind == "extra":
            self._modules[int(name)].set_extra_state(copy.deepcopy(value))
        elif kind == "numbers":
            vars(self._modules[int(name)]).update(value)
        elif kind == "frozen":
            self.followed[name].data.copy_(value)
        else:
            set_buffer(self._modules[int(kind)], name, value)

    def start_step(self) -> None:
        """The loop may have changed any of them since the last."""
        if self._kept or not self._slots or any(module._buffers for module in self._modules):
            self._numbers = [numbers_of(module) for module in self._modules]
            self._slots = [set(module._buffers) for module in self._modules]
        for key, now in self._changes().items():
            self._kept[key] = now.detach().clone() if isinstance(now, Tensor) else copy.deepcopy(now)
            if now is None and not key.startswith("extra"):
                del self._kept[key]

    def undo(self, *, describe: bool) -> bytes:
        """Takes back a slice's changes. With `describe` it gives them for `adopt`."""
        changes = self._changes()
        grown = {
            int(key.partition(" ")[0])
            for key, now in changes.items()
            if key[0].isdigit() and getattr(now, "shape", None) != getattr(self._kept.get(key), "shape", None)
        }
        numbers = {f"numbers {number}": numbers_of(self._modules[number]) for number in grown}
        data = self._encode(changes | numbers) if describe and changes else b""
        for key in changes:
            self._set(key, self._kept.get(key))
        for number in grown:
            module = self._modules[number]
            vars(module).update(self._numbers[number])
            for name in module._buffers.keys() - self._slots[number]:
                delattr(module, name)
        return data

    def _encode(self, changes: Mapping[str, Any]) -> bytes:
        tensors = {key: value for key, value in changes.items() if key[0] not in "en" and value is not None}
        if others := {key: value for key, value in changes.items() if key not in tensors}:
            tensors["others"] = torch.frombuffer(bytearray(b"".join(pack(others))), dtype=torch.uint8)
        # Another trainer may never have seen a buffer that has come.
        transient = [
            key
            for key in changes.keys() - self._kept.keys()
            if key[0].isdigit() and key.partition(" ")[2] in self._owner(key)._non_persistent_buffers_set
        ]
        on_card = [key for key, value in tensors.items() if value.is_cuda and key not in self._kept]
        return b"".join(write_tensors(tensors, {"new": json.dumps([transient, on_card])}))

    def _owner(self, key: str) -> nn.Module:
        return self._modules[int(key.partition(" ")[0])]

    def adopt(self, data: bytes) -> None:
        if not data:
            return
        changes: dict[str, Any]
        changes, metadata = read_tensors(data)
        if "others" in changes:
            changes |= unpack(changes.pop("others").numpy(), self._device)
        transient, on_card = json.loads(metadata["new"])
        for key in transient:
            self._owner(key)._non_persistent_buffers_set.add(key.partition(" ")[2])
        for key, value in changes.items():
            self._set(key, value.to(self._device) if key in on_card else value)
