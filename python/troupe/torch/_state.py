"""The trainer's own state as bytes. Reading them runs no code, whoever has written the checkpoint."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from .._error import Error

# A rate that has been through `np.cos` is one of NumPy's scalars.
_SCALARS: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "?ilefd")]


def pack(state: object) -> bytes:
    """Refuses what `unpack` could not read."""
    stream = io.BytesIO()
    try:
        torch.save(state, stream)
        unpack(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as cause:
        raise Error(
            "the scheduler's state_dict or the optimizer's groups hold more than plain data"
        ) from cause
    return stream.getvalue()


def unpack(data: bytes) -> Any:
    with torch.serialization.safe_globals(_SCALARS):
        return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
