"""What a slice carries from step to step, to whichever trainer takes it. It is the slice's position."""

from typing import Any, TypedDict

import torch

from .._slices import Slice, Step
from ._packing import pack, unpack


class Notes(TypedDict, total=False):
    stream: dict[str, Any]
    scale: tuple[float, int]
    """Of a float16 loss, and the steps since that last changed."""
    rows: dict[str, list[int]]
    """That embeddings with a `max_norm` have looked up in the last step."""


def read_notes(step: Step, index: int) -> Notes:
    position = step.position(index)
    notes: Notes = unpack(position, torch.device("cpu")) if position else {}
    return notes


def write_notes(part: Slice, notes: Notes) -> None:
    if notes:
        part.move_to(b"".join(pack(notes)))
