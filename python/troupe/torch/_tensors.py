"""A tensor's memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native

TRAINABLE = (torch.float32, torch.float16, torch.bfloat16)


def raw(tensor: Tensor) -> Tensor:
    """Its bytes."""
    # One with a single element counts as contiguous, whatever its stride.
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """`Tensor.numpy` would forbid resizing it for good, which quantization's observers do."""
    return np.from_dlpack(raw(tensor).cpu()).view(np.uint8)


def checksum(tensor: Tensor) -> int:
    values = tensor if tensor.is_cpu and tensor.is_contiguous() else raw(tensor).cpu()
    return _native.checksum(values.data_ptr(), values.nbytes)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replace_tensor(parameter: Tensor, values: Tensor) -> None:
    """Sets its `data`, also if it is on the meta device."""
    if parameter.is_meta:
        # `torch.utils.swap_tensors` refuses a parameter with weak references, such as an LSTM has.
        torch._C._swap_tensor_impl(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    else:
        parameter.data = values


def usable(tensor: Tensor) -> Tensor:
    """Itself, or a copy if it is strided on a GPU, or misaligned, as in a mapped safetensors file."""
    if tensor.data_ptr() % tensor.itemsize or (tensor.is_cuda and not tensor.is_contiguous()):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor
