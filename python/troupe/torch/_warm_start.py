"""A model, and perhaps its optimizers' state, from another run's checkpoint or a safetensors file."""

import contextlib
import os
from collections.abc import Mapping, Sequence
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
    def __init__(self, stored: _native.StoredModel) -> None:
        self._stored = stored
        self.entries = {plain_name(name): (name, *entry) for name, entry in stored.weights().items()}

    def read(self, name: str, slot: str = "Weights") -> Tensor:
        stored_name, code, shape, _, _ = self.entries[name]
        return from_bytes(self._stored.read(slot, stored_name), code, shape)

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

    def read_for(self, model: nn.Module) -> tuple[dict[str, Any], list[str], set[str]]:
        """A state_dict with the entries that fit, a sentence for each of the others, and the names taken."""
        entries = model.state_dict(keep_vars=True)
        own = {plain_name(key): key for key, value in entries.items() if isinstance(value, Tensor)}
        taken = {
            name
            for name, key in own.items()
            if name in self.entries and self.entries[name][2] == list(entries[key].shape)
        }
        tied = {
            id(entries[own[name]]) for name in taken
        }  # A file often has such a tensor under one name only.
        lacking = [
            f"'{name}' is {self.entries[name][2]} there, which does not fit"
            if name in self.entries
            else f"'{name}' is not there"
            for name, key in own.items()
            if id(entries[key]) not in tied
        ]
        entries.update((own[name], self.read(name)) for name in taken)
        return entries, lacking, taken


def warm_start(
    node: Node, path: str | os.PathLike[str], model: nn.Module, optimizers: Sequence[Optimizer]
) -> tuple[str, list[str]]:
    """Gives the checkpoint or the file, for the shards to take the tables from, and what did not match."""
    with contextlib.closing(_native.open_model(node._native, os.fsencode(path))) as stored:
        source = StoredWeights(stored)
        weights, unmatched, taken = source.read_for(model)
        own = set(map(plain_name, weights))
        unmatched += [f"'{name}' is only there" for name in source.entries if name not in own]
        widths, own_widths = (
            stored.widths(),
            {name: one.embedding_dim for one, name in tables_in(model).items()},
        )
        # The shards name what is wrong with a table whose keys are there.
        if not taken and not any(
            widths.get(name) == width or f"{name}.keys" in source.entries
            for name, width in own_widths.items()
        ):
            causes = [
                f"table '{name}' has width {widths[name]} there" for name in own_widths if name in widths
            ]
            cause = next(iter(causes + unmatched), "it has none of the tables")
            raise Error(f"'start_from': nothing in {os.fspath(path)} fits this run: {cause}")
        model.load_state_dict(weights)
        names: Mapping[Tensor, str] = {one: plain_name(name) for name, one in model.named_parameters()}
        for optimizer in optimizers:
            kind = type(optimizer).__name__
            listed = parameters_of(optimizer)
            wanted = [names[one] for one in listed if names.get(one) in taken and one.requires_grad]
            found = source.optimizer_state(kind)
            unmatched += [f"'{name}' has no state of {kind} there" for name in wanted if name not in found]
            all_names = {one: names.get(one, f"optimizer.{number}") for number, one in enumerate(listed)}
            OptimizerState(optimizer, all_names, is_sharded=False).take_over(
                {name: found[name] for name in wanted if name in found}
            )
        return os.fsdecode(stored.place()), unmatched
