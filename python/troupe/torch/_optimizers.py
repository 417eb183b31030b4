"""A `torch.optim` optimizer and its scheduler, as settings for the shards. Its own `step` is never called."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import optim
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._error import Error
from .._options import Argument, Optimizer
from .._slices import Step

_TYPES: dict[type[optim.Optimizer], str] = {
    optim.SGD: "sgd",
    optim.Adagrad: "adagrad",
    optim.Adadelta: "adadelta",
    optim.RMSprop: "rmsprop",
    optim.Adam: "adam",
    optim.AdamW: "adamw",
}
_NAMES = {"weight_decay": "weight_decay", "eps": "epsilon", "rho": "rho", "alpha": "alpha"}
_MEMBERS = ("params", "param_names")  # A group's other keys are settings.
_LACKING = (
    "amsgrad",
    "centered",
    "dampening",
    "differentiable",
    "initial_accumulator_value",
    "lr_decay",
    "maximize",
)


def _translate(kind: type[optim.Optimizer], group: Mapping[str, Any], name: str) -> Optimizer:
    for setting in (*_LACKING, *(["momentum"] if kind is optim.RMSprop else [])):
        if group.get(setting):
            raise Error(f"Troupe's {kind.__name__} lacks '{setting}', which is {group[setting]} in {name}")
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
    def __init__(self, optimizer: optim.Optimizer, scheduler: LRScheduler | None) -> None:
        kind = type(optimizer)
        if kind not in _TYPES:
            known = ", ".join(known.__name__ for known in _TYPES)
            raise Error(f"Troupe lacks the optimizer {kind.__name__}; it has {known}")
        if any(state.get("step", 1) for state in optimizer.state.values() if state):
            raise Error("the optimizer has state from earlier steps, which Troupe cannot take over")
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise Error("the optimizer has step hooks, which would never be called")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise Error(
                "Troupe lacks ReduceLROnPlateau, which needs a metric; set the groups' 'lr' in your loop"
            )
        if scheduler is not None and scheduler.optimizer is not optimizer:
            raise Error("the scheduler belongs to another optimizer")
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._first = self._current()
        self._position = self._scheduler_position()

    def _scheduler_position(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)

    def _current(self) -> list[Optimizer]:
        groups = enumerate(self._optimizer.param_groups)
        return [_translate(type(self._optimizer), group, f"group {number}") for number, group in groups]

    def parameters(self) -> list[tuple[torch.Tensor, Optimizer]]:
        groups = zip(self._optimizer.param_groups, self._first, strict=True)
        return [(parameter, rule) for group, rule in groups for parameter in group["params"]]

    def apply_to(self, step: Step, used: set[str]) -> None:
        """Passes on what the scheduler or the user has changed in the groups that are `used`."""
        if self._scheduler_position() != self._position:
            raise Error("the loop has stepped the scheduler, which the Trainer does itself")
        current = self._current()
        if len(current) != len(self._first):
            raise Error("the optimizer has got another group of parameters during the run")
        for now, first, group in zip(current, self._first, self._optimizer.param_groups, strict=True):
            if now.type != first.type:
                raise Error(f"{now.group} has changed from {first.type} to {now.type} during the run")
            if now != first and now.group in used:
                step.adjust(now.group, rate=float(group["lr"]), **now.settings)

    def advance(self) -> None:
        if self._scheduler is not None:
            self._optimizer._opt_called = True  # type: ignore[attr-defined]  # Else the scheduler warns.
            self._scheduler.step()
            self._position = self._scheduler_position()

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {key: value for key, value in group.items() if key not in _MEMBERS}
            for group in self._optimizer.param_groups
        ]
        return {"groups": groups, "scheduler": self._scheduler and self._scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["scheduler"] is None) != (self._scheduler is None):
            raise Error("only one of the checkpoint and this run has a scheduler")
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
            self._position = self._scheduler_position()
        for group, stored in zip(self._optimizer.param_groups, state["groups"], strict=True):
            group.update((key, value) for key, value in stored.items() if key not in _MEMBERS)
