"""Plain data and tensors as bytes. Reading them runs no code, whoever has written them.

The bytes are a safetensors file (docs/checkpoints.md). All but the tensors is one more of its entries.
"""

import collections
import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array
from .._error import Error
from ._tensors import host_bytes, raw

DTYPES = {
    "BOOL": torch.bool,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict)
_REFERENCE = "troupe.tensor"

# A rate that has been through `np.cos` is one of NumPy's scalars.
_SCALARS: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "?ilefd")]


def is_storable(value: object) -> bool:
    """As an entry of a safetensors file."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.dtype in _CODES
    )


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative


def from_bytes(data: Array, code: str, shape: list[int]) -> Tensor:
    """In memory of its own."""
    tensor = torch.empty(shape, dtype=DTYPES[code], device="cpu")
    raw(tensor).numpy()[:] = data
    return tensor


def write_tensors(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Array]:
    """A file's parts, in order. They share the memory of contiguous tensors on the host."""
    header: dict[str, Any] = {"__metadata__": metadata}
    parts, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].itemsize):
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        parts.append(host_bytes(tensor))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *parts]


def read_tensors(data: Array) -> tuple[dict[str, Tensor], dict[str, str]]:
    whole = np.frombuffer(data, np.uint8)
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    header = json.loads(whole[8:start].tobytes())
    metadata = header.pop("__metadata__")
    return {
        name: from_bytes(whole[start:][slice(*entry["data_offsets"])], entry["dtype"], entry["shape"])
        for name, entry in header.items()
    }, metadata


def read_plain(data: bytes) -> Any:
    """What `torch.save` has written."""
    try:
        with torch.serialization.safe_globals(_SCALARS):
            return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
    except pickle.PickleError as cause:
        raise Error("the stored state holds more than plain data and tensors") from cause


def _write_plain(tree: object) -> bytes:
    stream = io.BytesIO()
    torch.save(tree, stream)
    return stream.getvalue()


def _replace(tree: Any, change: Any) -> Any:
    """A copy in which `change` has had the chance to replace each node."""
    if (changed := change(tree)) is not tree:
        return changed
    if type(tree) in _CONTAINERS:
        return {key: _replace(value, change) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_replace(value, change) for value in tree)
    return tree


def pack(tree: object, model: Mapping[str, Tensor | str] | None = None) -> list[Array]:
    """`model` is what an export gets: by name, a tensor of the tree, or the name of a shards' parameter."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}

    def store(tensor: Tensor, name: str) -> str:
        name = names.setdefault(id(tensor), name)
        tensors[name] = tensor
        return name

    def refer(value: object) -> object:
        if isinstance(value, np.ndarray) and _is_numeric(value):
            return {
                _REFERENCE: (store(torch.from_numpy(value.copy()), f"state/{len(tensors)}"), "numpy", None)
            }
        if isinstance(value, Tensor) and is_storable(value):
            strides = None if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
            return {_REFERENCE: (store(value, f"state/{len(tensors)}"), value.device.type, strides)}
        return value

    metadata = {"troupe": "model"}
    for key, entry in (model or {}).items():
        source = entry if isinstance(entry, str) else store(entry, f"model/{key}")
        if isinstance(entry, str) or source != f"model/{key}":
            metadata[f"model/{key}"] = source
    rest = _write_plain(_replace(tree, refer))
    return write_tensors({**tensors, "rest": from_bytes(memoryview(rest), "U8", [len(rest)])}, metadata)


def unpack(data: Array, device: torch.device) -> Any:
    """Tensors that were on a card go to `device`."""
    tensors, _ = read_tensors(data)

    def resolve(value: object) -> object:
        if not isinstance(value, dict) or _REFERENCE not in value:
            return value
        name, place, strides = value[_REFERENCE]
        tensor = tensors[name]
        if strides:
            tensor = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
        return tensor.numpy() if place == "numpy" else tensor if place == "cpu" else tensor.to(device)

    return _replace(read_plain(tensors["rest"].numpy().tobytes()), resolve)


def is_plain(tree: object) -> bool:
    """Whether `unpack` could read what `pack` makes of it."""
    try:
        read_plain(
            _write_plain(_replace(tree, lambda one: 0 if is_storable(one) or _is_numeric(one) else one))
        )
    except (Error, pickle.PickleError, AttributeError, TypeError):
        return False
    return True
