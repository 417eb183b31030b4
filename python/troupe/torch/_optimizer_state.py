"""An optimizer's state by the names of its parameters, and its rates when a run resumes with others."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._error import Error
from ._tensors import parameters_of

_MEMBERS = ("params", "param_names")  # A group's other keys are settings.
# The rates that a scheduler is made with, in a group and in its own state.
_GIVEN_TO_GROUP = ("initial_lr", "max_lr", "min_lr", "swa_lr")
_GIVEN_TO_SCHEDULER = ("base_lrs", "max_lrs")


def _rescaled(rate: Any, before: float, now: float) -> Any:
    return rate * 0 + now if rate == before else rate * (now / before if before else 1)


class OptimizerState:
    def __init__(self, optimizer: Optimizer, names: Mapping[Tensor, str], *, is_sharded: bool) -> None:
        self._optimizer = optimizer
        self._names = names
        self._is_sharded = is_sharded
        self._first_rates = [
            float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups
        ]
        self._stored_rates: list[float] = []

    def _listed(self) -> list[str]:
        try:
            return [self._names[one] for one in parameters_of(self._optimizer)]
        except KeyError:
            raise Error("an optimizer has got a parameter that the run did not start with") from None

    def state_dict(self) -> dict[str, Any]:
        whole = dict(self._optimizer.state_dict())
        listed = self._listed()
        by_number = whole.pop("state", {})
        return {
            "groups": [
                {**group, "params": [listed[number] for number in group["params"]]}
                for group in whole.pop("param_groups")
            ],
            "state": None
            if self._is_sharded
            else {listed[key] if isinstance(key, int) else key: value for key, value in by_number.items()},
            "others": whole,
            "kind": type(self._optimizer).__name__,
            "first rates": self._first_rates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Where this run's first rate differs from the stored run's, that group takes this run's schedule."""
        self._stored_rates = state["first rates"]
        stored = [dict(group) for group in state["groups"]]
        groups = self._optimizer.param_groups
        for number, before, now in self._new_rates():
            stored[number]["lr"] = _rescaled(stored[number]["lr"], before, now)
            stored[number].update(
                (key, groups[number][key]) for key in _GIVEN_TO_GROUP if key in groups[number]
            )
        if self._is_sharded:
            for group, settings in zip(groups, stored, strict=True):
                group.update((key, value) for key, value in settings.items() if key not in _MEMBERS)
            return
        if (kind := type(self._optimizer).__name__) != state["kind"]:
            raise Error(
                f"the optimizer was {state['kind']} and is now {kind}; use 'start_from' and another folder"
            )
        by_name = {name: parameter for parameter, name in self._names.items()}
        for added in stored[len(groups) :]:  # During the run.
            self._optimizer.add_param_group({"params": [by_name[name] for name in added["params"]]})
        if [sorted(group["params"]) for group in stored] != [
            sorted(self._names[parameter] for parameter in group["params"]) for group in groups
        ]:
            raise Error("the optimizer's groups have other parameters than in the stored state")
        self._load(stored, state["state"], state["others"])

    def take_over(self, by_name: Mapping[str, Any]) -> None:
        """Some parameters' state from another run. The groups' settings stay."""
        own = self.state_dict()
        self._load(own["groups"], {**own["state"], **by_name}, own["others"])

    def _load(
        self, settings: Iterable[Mapping[str, Any]], by_name: Mapping[str, Any], others: Mapping[str, Any]
    ) -> None:
        numbers = {name: number for number, name in enumerate(self._listed())}
        present = self._optimizer.state_dict()["param_groups"]
        groups = [
            {**stored, **{key: own[key] for key in _MEMBERS if key in own}}
            for stored, own in zip(settings, present, strict=True)
        ]
        state = {numbers.get(name, name): value for name, value in by_name.items()}
        self._optimizer.load_state_dict({**others, "state": state, "param_groups": groups})

    def _new_rates(self) -> list[tuple[int, float, float]]:
        pairs = enumerate(zip(self._stored_rates, self._first_rates, strict=False))
        return [(number, before, now) for number, (before, now) in pairs if before != now]

    def with_new_rates(self, stored: Any, present: Any) -> Any:
        """After loading: the stored state of one of its schedulers, with the rates of those groups."""
        changed = dict(stored)
        if "_schedulers" in stored:
            inner = zip(stored["_schedulers"], present["_schedulers"], strict=True)
            changed["_schedulers"] = [self.with_new_rates(*pair) for pair in inner]
        for number, before, now in self._new_rates():
            for key in filter(stored.get, _GIVEN_TO_SCHEDULER):
                changed[key][number] = present[key][number]
            if last := stored.get("_last_lr"):
                last[number] = _rescaled(last[number], before, now)
        return changed
