"""Troupe for PyTorch. Importing it adds the backend "troupe" to `torch.distributed`."""

from . import _backend
from ._trainer import Trainer

__all__ = ["Trainer"]

_backend.register()
