"""cloudpickle, with arrays and tensors beside the pickle."""

import inspect
import sys
from typing import IO, Any

import numpy as np

from ._arrays import Array
from ._classes import SourcePickler, definition_of, is_by_value, load_class
from ._values import arrival


class Pickler(SourcePickler):
    def __init__(self, file: IO[bytes], arrays: list[Array]) -> None:
        super().__init__(file, 5)
        self._arrays = arrays

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.nbytes > 0 and not value.dtype.hasobject:
            dtype = value.dtype.str if value.dtype.isbuiltin == 1 else value.dtype
            return take_array, (self._put_beside(value), dtype, value.shape)
        if (torch := sys.modules.get("torch")) and kind is torch.Tensor and is_dense_on_host(value):
            return self._reduce_tensor(torch, value)
        if isinstance(value, BaseException) and has_own_arguments(kind):
            return rebuild_exception, (kind, value.args), value.__dict__
        reduced = super().reducer_override(value)
        return (load_class, definition_of(value)) if is_by_value(value, reduced) else reduced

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
