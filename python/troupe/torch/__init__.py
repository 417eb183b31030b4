"""Troupe for PyTorch. Importing it adds the backend "troupe" to `torch.distributed`."""

from . import _backend
from ._run import Run
from ._step import Step
from ._trainer import Trainer

__all__ = ["Run", "Step", "Trainer"]

_backend.register()
