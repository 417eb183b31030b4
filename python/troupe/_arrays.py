"""What counts as an array."""

import contextlib
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._error import Error

# Going in: anything with the buffer protocol, DLPack, `__array_interface__` or `__cuda_array_interface__`.
# Coming out: a NumPy array, or for bfloat16 and for a GPU's memory an object with `__dlpack__`.
Array: TypeAlias = Any


_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's numbers.


def capsule_of(array: Array, stream: int) -> object:
    """Its DLPack capsule. For an array on a card, the producer makes `stream` wait for its current stream."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(array, torch.Tensor)
    if torch and is_tensor:
        if array.is_neg():
            raise BufferError("its memory holds the negated values; call resolve_neg() first")
        if array.requires_grad:
            array = array.detach()
        # `__dlpack__` and `__dlpack_device__` would take longer than a small allreduce.
        if type(array) is torch.Tensor and array.is_cpu and array.layout is torch.strided:
            return torch.to_dlpack(array)
    if array.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
        return array.__dlpack__()
    # Both libraries look at the thread's current card, and PyTorch refuses a tensor on any other.
    if torch and is_tensor:
        card = torch.cuda.device(array.device)
    elif (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        card = array.device
    else:
        card = contextlib.nullcontext()
    with card:
        return array.__dlpack__(stream=stream)


def as_keys(keys: ArrayLike) -> NDArray[np.int64 | np.uint64]:
    """A table's keys, in a row. They are signed if one is negative and all fit."""
    try:
        if isinstance(keys, list | tuple | range):  # NumPy would round a mix of small and large ones.
            numbers = [operator.index(key) for key in keys]
            bits = np.array([number % 2**64 for number in numbers], np.uint64)
            return bits.view(np.int64) if numbers and min(numbers) < 0 and max(numbers) < 2**63 else bits
        given = np.asarray(keys)
    except TypeError as cause:
        raise Error(f"keys must be integers in host memory: {cause}") from None
    if given.dtype.kind not in "iu":
        raise Error(f"keys must be integers, not {given.dtype}")
    signed = np.ascontiguousarray(given, np.int64).reshape(-1)
    return signed if given.dtype.kind == "i" and signed.min(initial=0) < 0 else signed.view(np.uint64)


def as_requests(keys: Mapping[str, ArrayLike]) -> list[tuple[str, Array]]:
    return [(table, as_keys(own)) for table, own in keys.items()]


def as_spec(shape: int | Iterable[int], dtype: DTypeLike) -> tuple[str, list[int]]:
    name = "bfloat16" if str(dtype) == "bfloat16" else np.dtype(dtype).name
    return name, list(shape) if isinstance(shape, Iterable) else [shape]


def as_sums(metrics: Iterable[SupportsFloat]) -> list[float]:
    try:
        return [float(total) for total in metrics]
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"'metrics' must give a list of numbers, not {metrics!r}") from None
