"""cloudpickle, with arrays and tensors beside the pickle."""

import functools
import hashlib
import inspect
import io
import marshal
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import IO, Any

import cloudpickle
import numpy as np

from ._arrays import Array
from ._values import arrival

versions: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
"""Of the classes that travel by value. One comes with every message that has an instance, and cloudpickle
would then reset its attributes and its methods' globals. That is right only if the process that defined it
has changed them."""

own_digests: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
"""Of those that this process has defined, as they were when they last left."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], arrays: list[Array], *, has_versions: bool = True) -> None:
        super().__init__(file, 5)
        self._has_versions = has_versions
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.nbytes > 0 and not value.dtype.hasobject:
            dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
            return take_array, (self._put_beside(value), dtype, value.shape)
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor and is_dense_on_host(value):
            return self._reduce_tensor(torch, value)
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value, 2),)
        if isinstance(value, BaseException) and has_own_arguments(kind):
            return rebuild_exception, (kind, value.args), value.__dict__
        reduced = super().reducer_override(value)
        if (
            self._has_versions
            and isinstance(value, type)
            and isinstance(reduced, tuple)
            and len(reduced) == 6
        ):
            return *reduced[:5], functools.partial(fill_class, reduced[5], version_of(value))
        return reduced

    def _put_beside(self, values: Array) -> int:
        """As words of any type, in their place if they can be read there."""
        if not values.flags.c_contiguous and values.itemsize in (1, 2, 4, 8):
            words = values.view(f"u{values.itemsize}")
            if words.flags.aligned:
                self._arrays.append(words)
                return len(self._arrays) - 1
        self._arrays.append(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        return len(self._arrays) - 1

    def _reduce_tensor(self, torch: Any, tensor: Any) -> Any:
        values = tensor.detach().resolve_conj().resolve_neg()
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(values.element_size())
        index = self._put_beside((values.view(words) if words else values).numpy())
        arguments = index, tensor.dtype, tuple(tensor.shape), tensor.requires_grad
        if not tensor.__dict__:
            return take_tensor, arguments
        return take_tensor, arguments, tensor.__dict__, None, None, set_attributes


def is_dense_on_host(tensor: Any) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or str(tensor.layout) != "torch.strided"
    return bool(tensor.is_cpu and not is_special and tensor.numel() > 0)


def take_array(index: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, arrival.arrays[index])


def take_tensor(index: int, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    values = torch.frombuffer(arrival.arrays[index], dtype=dtype).view(shape)
    return values.detach().requires_grad_(requires_grad)


def set_attributes(tensor: object, attributes: dict[str, object]) -> None:
    tensor.__dict__.update(attributes)


def has_own_arguments(kind: type[BaseException]) -> bool:
    """Whether `pickle` would call a constructor with `args`, which that constructor may not take."""
    return inspect.isfunction(kind.__init__) and kind.__reduce__ is BaseException.__reduce__


def rebuild_exception(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def version_of(kind: type) -> int:
    if kind in own_digests or kind not in versions:
        file = io.BytesIO()
        arrays: list[Array] = []
        Pickler(file, arrays, has_versions=False).dump(kind)
        digest = hashlib.sha256(file.getvalue())
        for values in arrays:
            digest.update(np.ascontiguousarray(values).data)
        if own_digests.get(kind) != digest.digest():
            own_digests[kind] = digest.digest()
            versions[kind] = versions.get(kind, 0) + 1
    return versions[kind]


def fill_class(fill: Callable[[type, object], object], version: int, kind: type, state: object) -> None:
    if version > versions.get(kind, 0):
        fill(kind, state)
        versions[kind] = version
