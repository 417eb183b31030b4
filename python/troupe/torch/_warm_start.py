"""A model, and perhaps its optimizers' state, from another run's checkpoint or a safetensors file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._error import Error
from .._node import Node
from ._embeddings import tables_in
from ._optimizer_state import OptimizerState
from ._packing import from_bytes, unpack
from ._stored_run import plain_name
from ._tensors import parameters_of

# By the shards' optimizer: PyTorch's classes, and their names for the slots.
_ADAM = (("Adam", "AdamW"), {"Mean": "exp_avg", "MeanSquare": "exp_avg_sq"})
_SLOTS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "momentum": (("SGD",), {"Velocity": "momentum_buffer"}),
    "adagrad": (("Adagrad",), {"SquareSum": "sum"}),
    "adadelta": (("Adadelta",), {"MeanSquare": "square_avg", "MeanSquareStep": "acc_delta"}),
    "rmsprop": (("RMSprop",), {"MeanSquare": "square_avg"}),
    "adam": _ADAM,
    "adamw": _ADAM,
}


def _family(kind: str) -> str:
    return "Adam" if kind == "AdamW" else kind


class StoredWeights:
    def __init__(self, *files: _native.StoredModel) -> None:
        self._stored = files[0]
        self.entries = {
            plain_name(name): (name, *entry) for one in files for name, entry in one.weights().items()
        }
        self._files = {name: one for one in files for name in one.weights()}

    def read(self, name: str, slot: str = "Weights") -> Tensor:
        stored_name, code, shape, _, _ = self.entries[name]
        return from_bytes(self._files[stored_name].read(slot, stored_name), code, shape)

    def optimizer_state(self, kind: str) -> dict[str, Any]:
        """By parameter, for an optimizer of that class."""
        found: dict[str, Any] = {}
        for name, (_, _, _, optimizer, version) in self.entries.items():
            kinds, slots = _SLOTS.get(optimizer, ((), {}))
            if kind in kinds:
                found[name] = {key: self.read(name, slot) for slot, key in slots.items()}
                found[name] |= {} if kind == "SGD" else {"step": torch.tensor(float(version))}
        data = self._stored.user_state()
        if bytes(data[8:34]) == b'{"__metadata__":{"troupe":':
            for name, part in unpack(data, torch.device("cpu"))["parts"].items():
                if name.startswith("optimizer") and _family(part["kind"]) == _family(kind):
                    found |= part["state"] or {}
        return found

    def match(self, model: nn.Module) -> tuple[dict[Tensor, str], list[str]]:
        """The names there of the model's tensors that fit, and a sentence for each of the others."""
        entries = model.state_dict(keep_vars=True)
        own = {plain_name(key): value for key, value in entries.items() if isinstance(value, Tensor)}
        # A file often has a tied tensor under one name only.
        taken = {
            value: name
            for name, value in own.items()
            if name in self.entries and self.entries[name][2] == list(value.shape)
        }
        lacking = [
            f"'{name}' is {self.entries[name][2]} there, which does not fit"
            if name in self.entries
            else f"'{name}' is not there"
            for name, value in own.items()
            if value not in taken
        ]
        return taken, lacking

    def read_for(self, model: nn.Module, taken: Mapping[Tensor, str]) -> dict[str, Any]:
        """Its state_dict, with the stored values of those tensors."""
        entries = model.state_dict(keep_vars=True)
        values = {tensor: self.read(name) for tensor, name in taken.items()}
        entries.update(
            [(key, values[one]) for key, one in entries.items() if isinstance(one, Tensor) and one in values]
        )
        return entries


class WarmStart:
    """It keeps the source open until it is closed."""

    def __init__(self, node: Node, path: str | os.PathLike[str], model: nn.Module) -> None:
        self._model = model
        # As Hugging Face's `save_pretrained` writes them.
        parts = sorted(Path(path).glob("model*.safetensors")) if Path(path, "config.json").exists() else []
        self._files = [_native.open_model(node._native, os.fsencode(one)) for one in parts or [Path(path)]]
        self._stored = self._files[0]
        self.source = StoredWeights(*self._files)
        self.place = os.fsdecode(self._stored.place())
        """The checkpoint or the file, for the shards to take the tables from."""
        self.taken, self.unmatched = self.source.match(model)
        own = set(map(plain_name, model.state_dict(keep_vars=True)))
        self.unmatched += [f"'{name}' is only there" for name in self.source.entries if name not in own]
        widths = self._stored.widths()
        own_widths = {name: one.embedding_dim for one, name in tables_in(model).items()}
        # The shards name what is wrong with a table whose keys are there.
        if not self.taken and not any(
            widths.get(name) == width or f"{name}.keys" in self.source.entries
            for name, width in own_widths.items()
        ):
            causes = [
                f"table '{name}' has width {widths[name]} there" for name in own_widths if name in widths
            ]
            cause = next(iter(causes + self.unmatched), "it has none of the tables")
            raise Error(f"'start_from': nothing in {os.fspath(path)} fits this run: {cause}")

    def load_model(self) -> None:
        """All but what is on the meta device."""
        real = {tensor: name for tensor, name in self.taken.items() if not tensor.is_meta}
        self._model.load_state_dict(self.source.read_for(self._model, real))

    def load_optimizer(self, optimizer: Optimizer) -> None:
        names: Mapping[Tensor, str] = {one: plain_name(name) for name, one in self._model.named_parameters()}
        kind = type(optimizer).__name__
        listed = parameters_of(optimizer)
        wanted = [names[one] for one in listed if one in self.taken and one.requires_grad]
        found = self.source.optimizer_state(kind)
        self.unmatched += [f"'{name}' has no state of {kind} there" for name in wanted if name not in found]
        all_names = {one: names.get(one, f"optimizer.{number}") for number, one in enumerate(listed)}
        OptimizerState(optimizer, all_names, is_sharded=False).take_over(
            {name: found[name] for name in wanted if name in found}
        )

    def close(self) -> None:
        for one in self._files:
            one.close()
