"""What the parameter client and the training loop have in common."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

Argument: TypeAlias = bool | int | float | str | Sequence[int] | Sequence[float] | Sequence[str]
NonFinite: TypeAlias = Literal["error", "skip", "ignore"]


@dataclass(frozen=True)
class Optimizer:
    """How shards update a parameter: sgd, momentum, adagrad, adadelta, rmsprop, adam or adamw.

    A table may also have rowwise_adagrad.
    """

    type: str = "sgd"
    rate: float | None = None
    """By default 0.001 for adam and adamw, 1 for adadelta, and else 0.01."""
    _: KW_ONLY
    settings: Mapping[str, Argument] = field(default_factory=dict)
    """The operator's other attributes, such as `weight_decay`."""
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    warm_up: int = 0
    period: int = 0
    factor: float = 0.1
    group: str = ""
    """What a step's or a push's settings call it."""


@dataclass(frozen=True)
class Table:
    """Rows of float32 by 64-bit key. Their first values are uniform within `bound` of 0."""

    name: str
    width: int
    _: KW_ONLY
    seed: int = 0
    bound: float = 0.05
    optimizer: Optimizer | None = None
    memory_limit: int = 0
    """In bytes on one shard. 0 means none."""
    admit_after: int = 1
    """A key gets its row in the update that is its n-th. Its earlier gradients are dropped."""
    evict_after: int = 0
    """A row goes once this many updates in a row have had no gradient for it. 0 means never."""
    max_rows: int = 0
    """From 64 up. Those that were updated last stay. 0 means no limit."""


@dataclass(frozen=True)
class Checkpoints:
    """Where checkpoints go, and where a start looks for one."""

    folder: str | os.PathLike[str]
    _: KW_ONLY
    keep: int = 3
    settings: Mapping[str, str] = field(default_factory=dict)
    """Whatever else the result depends on. Trainers or a checkpoint with other values are refused."""
