"""A model's buffers through a step: every slice starts from the same, and what the first leaves counts."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._error import Error
from ._tensors import raw


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept: dict[str, Tensor] = {}
        self._first: dict[str, Tensor] = {}  # The first values of those that have changed since.
        for name, buffer in model.named_buffers():
            if buffer.layout != torch.strided:
                raise Error(
                    f"the buffer '{name}' has the layout {buffer.layout}, and Troupe needs dense ones"
                )
            self._kept[name] = buffer.detach().clone()

    def changes(self) -> dict[str, Tensor]:
        """The buffers that differ from those that the step started with."""
        current = dict(self._model.named_buffers())
        for name in current.keys() | self._kept.keys():
            now, kept = current.get(name), self._kept.get(name)
            if now is None or kept is None or (now.shape, now.dtype) != (kept.shape, kept.dtype):
                raise Error(
                    f"the buffer '{name}' has come, gone, or changed its shape or type during the run"
                )
        return {
            name: now for name, now in current.items() if not torch.equal(raw(now), raw(self._kept[name]))
        }

    def take_changes(self) -> bytes:
        """Undoes them, and gives them for `adopt`: a line of names, and then the values."""
        changes = self.changes()
        data = b"".join(raw(buffer).cpu().numpy().tobytes() for buffer in changes.values())
        for name, buffer in changes.items():
            buffer.detach().copy_(self._kept[name])
        return f"{json.dumps(list(changes))}\n".encode() + data if changes else b""

    def adopt(self, changes: bytes) -> None:
        if changes:
            names, _, data = changes.partition(b"\n")
            values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            kept = {name: self._kept[name] for name in json.loads(names)}
            parts = values.split([like.nbytes for like in kept.values()])
            for (name, like), part in zip(kept.items(), parts, strict=True):
                self._set(name, part.clone().view(like.dtype).view(like.shape))

    def _set(self, name: str, values: Tensor) -> None:
        if name not in self._first:
            self._first[name] = self._kept[name].clone()
        self._kept[name].copy_(values)
        self._model.get_buffer(name).detach().copy_(values)

    def state_dict(self) -> dict[str, Tensor]:
        """Only those that have ever changed, since masks and the like can be large."""
        return {name: self._kept[name] for name in self._first}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, values in {**self._first, **state}.items():
            self._set(name, values)
