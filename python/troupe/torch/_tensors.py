"""A tensor's memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native


def raw(tensor: Tensor) -> Tensor:
    """Its bytes."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def host_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """`Tensor.numpy` would forbid resizing it for good, which quantization's observers do."""
    return np.from_dlpack(raw(tensor).cpu())


def checksum(tensor: Tensor) -> int:
    values = tensor if tensor.is_cpu and tensor.is_contiguous() else raw(tensor).cpu()
    return _native.checksum(values.data_ptr(), values.nbytes)


def usable(tensor: Tensor) -> Tensor:
    """Itself, or a copy if it is strided on a GPU, or misaligned, as in a mapped safetensors file."""
    if tensor.data_ptr() % tensor.itemsize or (tensor.is_cuda and not tensor.is_contiguous()):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor
