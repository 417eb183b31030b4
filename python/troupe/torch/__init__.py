"""Troupe for PyTorch. Importing it adds the backend "troupe" to `torch.distributed`."""

from . import _backend
from ._embeddings import Embedding, EmbeddingBag, prefetch
from ._run import Run
from ._serving import Served
from ._step import Step
from ._trainer import Trainer

__all__ = ["Embedding", "EmbeddingBag", "Run", "Served", "Step", "Trainer", "prefetch"]

_backend.register()
