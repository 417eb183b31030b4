"""Names for the parameters that an optimizer has and its model lacks, such as learned weights of a loss."""

import hashlib
from collections.abc import Container, Iterable, Mapping, Set

import torch
from torch import Tensor, nn

from .._error import Error
from ._tensors import host_bytes


class OutsideParameters:
    """Each goes by the name that the optimizer was given for it, or else by its position there.

    A checkpoint that has them by position goes on that way. Its state then says which was where.
    """

    def __init__(
        self, inside: Container[Tensor], optimizers: Iterable[torch.optim.Optimizer], stored_names: Set[str]
    ) -> None:
        listed = [
            entry
            for optimizer in optimizers
            for group in optimizer.param_groups
            for entry in zip(
                group["params"], group.get("param_names") or [""] * len(group["params"]), strict=True
            )
        ]
        self.names: dict[Tensor, str] = {
            parameter: f"optimizer.{number}"
            for number, (parameter, _) in enumerate(listed)
            if parameter not in inside
        }
        given = {
            parameter: name
            for parameter, name in listed
            if parameter in self.names and parameter.requires_grad
        }
        positions = {parameter: self.names[parameter] for parameter in given}
        has_names = all(given.values()) and len(set(given.values())) == len(given) > 0
        by_name = has_names and stored_names.isdisjoint(positions.values())
        if by_name:
            self.names |= {parameter: f"optimizer/{name}" for parameter, name in given.items()}
        # Without a name, a parameter is known by its first values.
        self._marks = {
            position: given[parameter] or hashlib.sha256(host_bytes(parameter).data).hexdigest()[:16]
            for parameter, position in positions.items()
            if not by_name and not nn.parameter.is_lazy(parameter)
        }

    def state_dict(self) -> dict[str, str]:
        return self._marks

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        if state != self._marks and sorted(state.values()) == sorted(self._marks.values()):
            raise Error(
                "the optimizer lists the parameters that are not the model's in another order than the "
                "checkpoint, which has them by position; restore the order"
            )
