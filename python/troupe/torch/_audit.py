"""Checks that the bits can be kept: slices leave the parameters alone, and all trainers have the same."""

import json
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .._error import Error
from ._stored_run import plain_name
from ._tensors import checksum

_INTERVAL = 100  # Steps. An audit reads all weights twice.


def is_audited(step: int, total_steps: int) -> bool:
    return step % _INTERVAL == 0 or step in (1, total_steps - 1)


class Audit:
    """Of one step. It is made before the slices."""

    def __init__(self, guarded: Mapping[str, Tensor], *, in_full: bool) -> None:
        self._guarded = guarded
        self._checksums = {name: checksum(values) for name, values in guarded.items()} if in_full else {}
        self._marks = [(values._version, values.data_ptr()) for values in self._guarded.values()]

    def check_untouched(self, exempt: Iterable[Tensor]) -> None:
        """After the slices. Those that are `exempt` have been written and restored."""
        restored = set(exempt)
        for (name, values), mark in zip(self._guarded.items(), self._marks, strict=True):
            is_marked = (values._version, values.data_ptr()) != mark and values not in restored
            if is_marked or (self._checksums and checksum(values) != self._checksums[name]):
                raise Error(
                    f"the parameter '{name}' was changed or moved while a slice was computed, which would "
                    "make the result depend on the number of trainers; change it after the optimizer's step"
                )

    def describe(self, others: Mapping[str, Tensor], modules: Mapping[str, nn.Module]) -> bytes:
        """The checksums of all tensors as they were before the slices, for `compare`."""
        buffers = {
            prefix + plain_name(name): buffer
            for prefix, module in modules.items()
            for name, buffer in module.named_buffers()
        }
        rest = {name: checksum(values) for name, values in {**others, **buffers}.items()}
        return json.dumps(self._checksums | rest).encode()


def compare(own: bytes, first: bytes, step: int, trainer: int) -> None:
    if own != first:
        ours, theirs = json.loads(own), json.loads(first)
        if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
            cause = (
                "seed the model alike on all, and list in a run's 'state' every module that its batches go "
                "through"
                if step == 0
                else "the loop has done something on only some trainers, or their processors compute "
                "differently"
            )
            raise Error(f"step {step}: '{name}' differs between trainer {trainer} and the first; {cause}")
