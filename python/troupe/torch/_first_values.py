"""What a run's model starts from: its own values, a warm start, or an initialiser on the meta device."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._arrays import Array
from .._error import Error
from .._node import Node
from .._training import Deferred
from ._meta import Initialiser, MetaModel
from ._tensors import parameters_of, usable
from ._warm_start import WarmStart


@dataclass(frozen=True)
class Placing:
    """The options of a `Trainer` that say where its weights are."""

    shard_weights: bool = False
    shard_device: str | None = None
    device: torch.device | str | None = None
    initialise: Initialiser | None = None


def type_name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")


class FirstValues:
    """Gives values to all of the model but the sharded weights of the meta device, which are made later."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], placing: Placing, seed: int
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._placing = placing
        self._warm: WarmStart | None = None
        self.device = torch.empty(0, device=placing.device or "cpu").device
        """For what is on the meta device."""
        own = {*model.parameters(), *model.buffers()}
        self._meta = None
        if any(one.is_meta for one in own):
            self._meta = MetaModel(model, placing.initialise, seed, self.device)
            sharded = parameters_of(optimizers[0]) if placing.shard_weights else []
            self._meta.fill({one for one in sharded if one.requires_grad})
        elif placing.device or placing.initialise:
            raise Error("'device' and 'initialise' are for a model on the meta device, and this one is not")
        if any(one.is_meta and one not in own for each in optimizers for one in parameters_of(each)):
            raise Error("an optimizer has a parameter on the meta device that is not the model's")

    def start_from(
        self, node: Node, path: str | os.PathLike[str], *, with_optimizer_state: bool
    ) -> WarmStart:
        self._warm = WarmStart(node, path, self._model)
        self._warm.load_model()
        # Else the shards take it.
        for optimizer in self._optimizers if with_optimizer_state and not self._placing.shard_weights else ():
            self._warm.load_optimizer(optimizer)
        return self._warm

    def check_whole(self) -> None:
        if self._meta:
            self._meta.check_filled(self._warm.taken if self._warm else ())

    def _make(self, parameter: Tensor) -> Tensor:
        if self._warm and parameter in self._warm.taken:
            return self._warm.source.read(self._warm.taken[parameter]).to(parameter.dtype)
        assert self._meta is not None
        return self._meta.make(parameter)

    def for_run(self, trained: Mapping[str, Tensor], *, is_sharded: bool) -> dict[str, Array | Deferred]:
        return {
            name: Deferred(tuple(one.shape), functools.partial(self._make, one), type_name(one.dtype))
            if one.is_meta
            else usable(one).to(one.dtype if is_sharded else torch.float32)
            for name, one in trained.items()
        }

    def close(self) -> None:
        if self._warm:
            self._warm.close()
