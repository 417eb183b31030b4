"""A tensor's memory."""

import torch
from torch import Tensor


def raw(tensor: Tensor) -> Tensor:
    """Its bytes."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def usable(tensor: Tensor) -> Tensor:
    """Itself, or a copy if it is strided on a GPU, or misaligned, as in a mapped safetensors file."""
    if tensor.data_ptr() % tensor.itemsize or (tensor.is_cuda and not tensor.is_contiguous()):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor
