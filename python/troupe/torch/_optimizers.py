"""A `torch.optim` optimizer as settings for the shards. Its own `step` is never called."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import optim

from .._error import Error
from .._options import Argument, Optimizer
from .._slices import Step
from ._stored_run import StoredRun

_TYPES: dict[type[optim.Optimizer], str] = {
    optim.SGD: "sgd",
    optim.Adagrad: "adagrad",
    optim.Adadelta: "adadelta",
    optim.RMSprop: "rmsprop",
    optim.Adam: "adam",
    optim.AdamW: "adamw",
}
_NAMES = {"weight_decay": "weight_decay", "eps": "epsilon", "rho": "rho", "alpha": "alpha"}
_ADVICE = "; give the Trainer shard_optimizer=False"
_LACKING = (
    "amsgrad",
    "centered",
    "dampening",
    "differentiable",
    "initial_accumulator_value",
    "lr_decay",
    "maximize",
)


def _lacks_a_setting(kind: type[optim.Optimizer], group: Mapping[str, Any]) -> bool:
    return any(
        group.get(setting) for setting in (*_LACKING, *(["momentum"] if kind is optim.RMSprop else []))
    )


def shards_have(optimizer: optim.Optimizer) -> bool:
    """Whether they can stand in for all that its `step` would do."""
    kind = type(optimizer)
    return (
        kind in _TYPES
        and not any(state.get("step", 1) for state in optimizer.state.values() if state)
        and not optimizer._optimizer_step_pre_hooks
        and not optimizer._optimizer_step_post_hooks
        and not any(_lacks_a_setting(kind, group) for group in optimizer.param_groups)
    )


def _translate(kind: type[optim.Optimizer], group: Mapping[str, Any], name: str) -> Optimizer:
    if _lacks_a_setting(kind, group):
        raise Error(f"{name} has got a setting that the shards lack{_ADVICE}")
    type_name = _TYPES[kind]
    settings: dict[str, Argument] = {
        ours: float(group[theirs]) for theirs, ours in _NAMES.items() if theirs in group
    }
    if kind is optim.SGD and group["momentum"]:
        type_name = "momentum"
        settings |= {"momentum": float(group["momentum"]), "nesterov": bool(group["nesterov"])}
    if "betas" in group:
        type_name = "adamw" if group["decoupled_weight_decay"] else "adam"
        settings |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
    return Optimizer(type_name, float(group["lr"]), settings=settings, group=name)


class Rules:
    def __init__(self, optimizer: optim.Optimizer, stored: StoredRun) -> None:
        self._optimizer = optimizer
        # A checkpoint insists on the rates that its shards started with. Any other comes as an adjustment.
        self._first = [
            dataclasses.replace(rule, rate=stored.rates.get(rule.group, rule.rate))
            for rule in self._current()
        ]

    def _current(self) -> list[Optimizer]:
        groups = enumerate(self._optimizer.param_groups)
        return [_translate(type(self._optimizer), group, f"group {number}") for number, group in groups]

    def by_parameter(self) -> dict[torch.Tensor, Optimizer]:
        groups = zip(self._optimizer.param_groups, self._first, strict=True)
        return {parameter: rule for group, rule in groups for parameter in group["params"]}

    def apply_to(self, step: Step, used: set[str]) -> None:
        """Passes on what the scheduler or the user has changed in the groups that are `used`."""
        current = self._current()
        if len(current) != len(self._first):
            raise Error(f"the optimizer has got another group of parameters during the run{_ADVICE}")
        for now, first, group in zip(current, self._first, self._optimizer.param_groups, strict=True):
            if now.type != first.type:
                raise Error(
                    f"{now.group} has changed from {first.type} to {now.type} during the run{_ADVICE}"
                )
            if now != first and now.group in used:
                step.adjust(now.group, rate=float(group["lr"]), **now.settings)
